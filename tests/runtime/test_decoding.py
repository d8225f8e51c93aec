"""The one decoding loop, against transformers."""

import pytest
import torch

from qexport.runtime.conversation import ModelRunner
from qexport.runtime.decoding import decode
from qexport.runtime.models import FloatModel
from tests.helpers import open_checkpoint, random_ids, reference_model


@pytest.mark.parametrize("max_tokens", [0, 1, 6])
@torch.inference_mode()
def test_each_conversation_ends_at_its_stop_token_or_at_the_limit(checkpoint, max_tokens):
    folder, prompts = checkpoint(), [random_ids(5 + n, n) for n in range(3)]
    reference, unstopped = reference_model(folder), []
    for prompt in prompts:
        ids = list(prompt)
        for _ in range(6):
            ids.append(int(reference(torch.tensor([ids])).logits[0, -1].argmax()))
        unstopped.append(ids[len(prompt) :])
    stop = unstopped[1][2]
    wanted = [ids[: [*ids, stop].index(stop)][:max_tokens] for ids in unstopped]

    runner = ModelRunner(FloatModel(open_checkpoint(folder)))
    conversations = runner.copy(runner.start(), len(prompts))
    logits = runner.step(list(zip(conversations, prompts, strict=True)))
    answers, fed = [[], [], []], [[], [], []]
    for step in decode(runner, conversations, logits, max_tokens, [stop]):
        answers[step.index] += step.output
        fed[step.index] += step.next_input
    assert answers == wanted
    assert fed == [ids[: max(max_tokens - 1, 0)] for ids in wanted]  # no pass is wasted
