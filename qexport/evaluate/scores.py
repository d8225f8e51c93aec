"""Turns the token-by-token comparison of two models into the report's figures."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import torch

from qexport.data.prepared import Texts
from qexport.evaluate.divergence import Comparison, compare, run_float
from qexport.quantize.weights.rotation import Rotation
from qexport.report.results import Quality
from qexport.runtime.models import FloatModel, SimulatedModel

_SAMPLE_TOKENS = 96  # shown in the report
# The text is dealt into two halves in runs of this length, short enough to make them similar.
_RUN_TOKENS = 48


def held_out(scores: Comparison, texts: Texts) -> Quality:
    spans = zip(texts.evaluation_starts, texts.evaluation, strict=True)
    windows = [range(start, start + len(ids)) for start, ids in spans]
    kl = scores.kl[[row for window in windows for row in window]]
    runs = kl.split(min(_RUN_TOKENS, len(kl) // 2))
    halves = tuple(float(torch.cat(runs[first::2]).mean()) for first in (0, 1))
    return replace(_quality(scores, windows), halves=halves)


def full_context(scores: Comparison, texts: Texts) -> Quality:
    return _quality(scores, [range(len(texts.full_context))])


def assistant(scores: Comparison, texts: Texts) -> Quality | None:
    """Score the predictions of the assistant's tokens; None if the text has no chats."""
    spans = zip(texts.evaluation_starts, texts.assistant, strict=True)
    rows = [start + at - 1 for start, positions in spans for at in positions if at]
    return _measure(scores, rows, rows) if rows else None


def on_answers(
    sides: tuple[FloatModel, SimulatedModel],
    rotation: Rotation,
    prompts: Sequence[Sequence[int]],
    answers: Sequence[Sequence[int]],
    folder: Path,
) -> Quality:
    """Run both models on these answers, and score their predictions of each token and the end."""
    windows = [[*asked, *answer] for asked, answer in zip(prompts, answers, strict=True)]
    with tempfile.TemporaryDirectory(dir=folder) as name:
        run_float(sides[0], windows, Path(name), lambda: None)
        scores = compare(*sides, rotation, windows, Path(name), Path(name), lambda: None)
    ends = accumulate(map(len, windows))
    spans = zip(ends, prompts, windows, strict=True)
    return _quality(
        scores, [range(end - len(ids) + len(asked) - 1, end) for end, asked, ids in spans]
    )


def predictions(scores: Comparison, texts: Texts) -> list[tuple[int, int, int, float]]:
    """List the text's first tokens, each with both models' likeliest next one and their KL."""
    shown = texts.evaluation[0][:_SAMPLE_TOKENS]
    floats, quantized = scores.choices[:, : len(shown)].tolist()
    return list(zip(shown, floats, quantized, scores.kl[: len(shown)].tolist(), strict=True))


def _quality(scores: Comparison, windows: Sequence[range]) -> Quality:
    rows = [row for window in windows for row in window]
    return _measure(scores, rows, [row for window in windows for row in window[:-1]])


def _measure(scores: Comparison, rows: list[int], with_next: list[int]) -> Quality:
    part = torch.tensor(rows)
    kl = float(scores.kl[part].mean())
    if not math.isfinite(kl):
        raise FloatingPointError("its logits are NaN or infinite")
    losses = -scores.log_probs[:, with_next or rows].mean(1)
    float_ppl, quantized_ppl = losses.clamp(max=700).exp().tolist()
    top1 = float((scores.choices[0, part] == scores.choices[1, part]).double().mean())
    return Quality(float_ppl, quantized_ppl, kl, top1, len(rows))
