"""The decoding loop of the float and the simulated model: sampler, grammar and stop tokens."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qexport.config.schema import Sampler
from qexport.runtime.constraints import Constraint
from qexport.runtime.conversation import ConversationState, ModelRunner

GREEDY = Sampler(temperature=0)


@dataclass(frozen=True)
class DecodeStep:
    """One token that was chosen for one conversation."""

    index: int  # of the conversation
    token: int
    logits: Tensor  # [vocabulary], as the model gave them
    allowed_logits: Tensor  # [vocabulary], at minus infinity where the grammar forbids a token
    output: list[int]  # the token and any that the grammar forces after it; empty for a stop token
    next_input: list[int]  # what the model is fed next; empty if the answer has ended


def decode(
    runner: ModelRunner,
    conversations: Sequence[ConversationState],
    logits: Tensor,
    max_tokens: int,
    stop_tokens: Collection[int],
    constraint: Constraint | None = None,
    sampler: Sampler = GREEDY,
) -> Iterator[DecodeStep]:
    """Continue a batch of conversations until each reaches a stop token or `max_tokens`.

    The caller has run the prompts, and `logits`, [conversations, vocabulary], are those of their
    last tokens. Each forward pass serves all conversations that have not ended.
    """
    random = torch.Generator().manual_seed(sampler.seed)
    matchers = [constraint.start() if constraint else None for _ in conversations]
    remaining = [max_tokens] * len(conversations)
    active = list(range(len(conversations))) if max_tokens > 0 else []
    while active:
        inputs: dict[int, list[int]] = {}
        for index, row in zip(active, logits, strict=True):
            matcher = matchers[index]
            allowed = matcher.allowed(row) if matcher else row
            token, output = sample(allowed, sampler, random), []
            if token not in stop_tokens:
                forced = matcher.accept(token) if matcher else []
                output = [token, *forced][: remaining[index]]
                remaining[index] -= len(output)
                if remaining[index]:
                    inputs[index] = forced or [token]  # as Genie does; see `Matcher.accept`
            yield DecodeStep(index, token, row, allowed, output, inputs.get(index, []))
        if active := list(inputs):
            logits = runner.step([(conversations[index], ids) for index, ids in inputs.items()])


def sample(logits: Tensor, sampler: Sampler, random: torch.Generator) -> int:
    """Draw a token from softmax(logits / temperature), where `logits` is [vocabulary].

    The draw is limited to the `top_k` likeliest tokens, and of those to the fewest whose
    probabilities reach `top_p` (nucleus sampling; Holtzman et al., 2020).
    """
    if not sampler.temperature:
        return int(logits.argmax())
    best = logits.cpu().topk(min(sampler.top_k or len(logits), len(logits)))
    probabilities = ((best.values - best.values[0]) / max(sampler.temperature, 1e-30)).softmax(0)
    probabilities[probabilities.cumsum(0) - probabilities >= sampler.top_p] = 0
    return int(best.indices[torch.multinomial(probabilities, 1, generator=random)])
