"""Turns the comparison of two models into the report's figures."""

import math
from itertools import accumulate
from pathlib import Path
from typing import Any

import tokenizers
import torch

from qexport.config.schema import Recipe
from qexport.data.prepared import Texts
from qexport.evaluate.divergence import Comparison, compare
from qexport.evaluate.models import FloatModel, SimulatedModel, generate
from qexport.execution.events import Meter
from qexport.quantize.weights.rotation import Rotation

_SAMPLE_TOKENS = 96  # shown in the report


@torch.no_grad()
def evaluate(
    meter: Meter,
    exact: FloatModel,
    quantized: SimulatedModel,
    recipe: Recipe,
    texts: Texts,
    tokenizer_file: Path,
    answer_tokens: int,
    scratch: Path,
) -> dict[str, Any]:
    tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_file))
    result: dict[str, Any] = {}

    def text(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=False))

    if windows := texts.evaluation:
        step = meter.progress("evaluate", exact.spec.num_hidden_layers + 1)
        rotation = Rotation(exact.spec, recipe)
        # The first window and the full context start at the same token, so one run serves both.
        longer = max(windows[0], texts.full_context, key=len)
        scores = compare(exact, quantized, rotation, [longer, *windows[1:]], scratch, step)
        step()
        starts = [0, *accumulate(map(len, [longer, *windows[1:-1]]))][: len(windows)]
        shown = windows[0][:_SAMPLE_TOKENS]
        result |= {
            "quality": _quality(scores, starts, windows),
            "full_context": _quality(scores, [0], [texts.full_context]),
            "seconds": scores.seconds,
            "layers": [
                {"layer": layer, "error": alone, "running_error": running}
                for layer, (alone, running) in enumerate(
                    zip(scores.layer_errors, scores.running_errors, strict=True)
                )
            ],
            "predictions": [
                {
                    "token": text([token]),
                    "float": text([ours]),
                    "quantized": text([theirs]),
                    "kl": kl,
                }
                for token, ours, theirs, kl in zip(
                    shown,
                    *scores.choices[:, : len(shown)].tolist(),
                    scores.kl.tolist(),
                    strict=False,
                )
            ],
        }
    if texts.prompts:
        asked = [ids for _, ids in texts.prompts]
        answers = [
            generate(
                model, asked, answer_tokens, texts.stop_tokens, meter.progress(label, answer_tokens)
            )
            for model, label in ((exact, "float answers"), (quantized, "quantized answers"))
        ]
        result["answers"] = [
            {"prompt": prompt, "float": text(first), "quantized": text(second)}
            for (prompt, _), first, second in zip(texts.prompts, *answers, strict=True)
        ]
    return result


def _quality(scores: Comparison, starts: list[int], windows: list[list[int]]) -> dict[str, float]:
    has_next = torch.tensor([at < len(ids) for ids in windows for at in range(1, len(ids) + 1)])
    part = torch.cat([at + torch.arange(len(ids)) for at, ids in zip(starts, windows, strict=True)])
    losses = -scores.log_chances[:, part][:, has_next].mean(1)
    kl = float(scores.kl[part].mean())
    if not math.isfinite(kl):
        raise FloatingPointError("its logits are NaN or infinite")
    float_ppl, quantized_ppl = losses.clamp(max=700).exp().tolist()
    return {
        "float_ppl": float_ppl,
        "quantized_ppl": quantized_ppl,
        "kl": kl,
        "top1": float((scores.choices[0, part] == scores.choices[1, part]).double().mean()),
        "tokens": len(has_next),
    }
