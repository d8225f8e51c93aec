"""A tiny model whose next tokens can be guessed about half of the time."""

from qexport.qairt import NEWEST
from tests import tiny

SPECULATIVE = [
    "target.speculation=true",
    "target.speculation_prompts=8",
    f"target.qairt={NEWEST}",
    "target.prefill_length=64",
    "target.context_length=[256]",
]


def save_guessable(folder, family="llama3"):
    """Its answers are made of 24 tokens, from 300 on."""
    model = tiny.make_model(family)
    head = model.lm_head.weight
    head[:300] *= 0.05
    head[324:] *= 0.05
    return tiny.save(model, folder)
