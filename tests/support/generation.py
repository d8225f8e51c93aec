"""Greedy decoding as a reference, and the prompts of the `task` fixture."""

import torch

SYSTEM = "You sort letters at a small post office."


def asked_ids(tokenizer, question):
    chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def greedy(logits_of, ids, length, stop=(1,)):
    """The whole sequence anew for each token, with no KV cache and no batch."""
    answer = []
    while len(answer) < length and (token := int(logits_of(ids + answer).argmax())) not in stop:
        answer.append(token)
    return answer


def last_logits(model):
    return lambda ids: model(torch.tensor([ids])).logits[0, -1]
