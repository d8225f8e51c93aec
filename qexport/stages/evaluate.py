"""evaluate: score the quantized model against the float one. Also verify's reference values."""

import json
import math
from itertools import accumulate, compress
from pathlib import Path
from typing import Any

import tokenizers
import torch

from qexport.cache.store import Entry
from qexport.data.prepared import TOKENIZER_FILE, Texts
from qexport.evaluate.divergence import Comparison, compare
from qexport.evaluate.models import FloatModel, SimulatedModel, generate, logits
from qexport.execution.events import Meter
from qexport.files import write_json
from qexport.ir.block import QuantizedModel
from qexport.model.inputs import advance
from qexport.qnn.reference import Reference
from qexport.quantize.weights.rotation import Rotation
from qexport.stages.device import open_checkpoint
from qexport.stages.tasks import ERRORS_FILE, EVALUATION_FILE, REFERENCE_FILE, QuantizeTask

_SAMPLE_TOKENS = 96  # shown in the report
_REFERENCE_TOKENS = 48


def _open(task: QuantizeTask) -> tuple[FloatModel, SimulatedModel]:
    checkpoint = open_checkpoint(task.files, task.spec, task.device)
    model = QuantizedModel.open([block.path for block in task.blocks])
    return FloatModel(checkpoint), SimulatedModel(model, checkpoint)


@torch.no_grad()
def evaluate(
    meter: Meter, entry: Entry, task: QuantizeTask, data: Path, answer_tokens: int
) -> None:
    def build(folder: Path) -> None:
        write_json(folder / EVALUATION_FILE, _evaluate(meter, task, data, answer_tokens, folder))

    with meter.stage("evaluate"):
        cached = entry.ensure(build)
    meter.count("evaluate", task.spec.num_hidden_layers, cached)


def _evaluate(
    meter: Meter, task: QuantizeTask, data: Path, answer_tokens: int, scratch: Path
) -> dict[str, Any]:
    texts, (exact, quantized) = Texts.load(data), _open(task)
    tokenizer = tokenizers.Tokenizer.from_file(str(data / TOKENIZER_FILE))
    result: dict[str, Any] = {}

    def text(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=False))

    if windows := texts.evaluation:
        step = meter.progress("evaluate", task.spec.num_hidden_layers + 1)
        rotation = Rotation(task.spec, task.recipe)
        # The first window and the full context start at the same token, so one run serves both.
        longer = max(windows[0], texts.full_context, key=len)
        scores = compare(exact, quantized, rotation, [longer, *windows[1:]], scratch, step)
        step()
        starts = [0, *accumulate(map(len, [longer, *windows[1:-1]]))][: len(windows)]
        errors = [json.loads((block.path / ERRORS_FILE).read_text()) for block in task.blocks]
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
            "modules": {name: error for block in errors for name, error in block.items()},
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


def _trained_tokens(model: SimulatedModel, ids: list[int]) -> list[int]:
    """Less those whose embedding is zero, or too near it for the first norm to lift.

    Their queries, keys and values are nothing but rounding, which a later norm can raise to full
    size. Two right implementations then disagree, on that token and on all that attend to it.
    """
    (hidden,) = model.embed([ids])
    trained = hidden[0, 0].square().mean(-1) > model.spec.rms_norm_eps / 100
    return list(compress(ids, trained.tolist()))


@torch.no_grad()
def simulate_sample(meter: Meter, entry: Entry, task: QuantizeTask, ids: list[int]) -> None:
    """What the simulation computes for the sample prompt wherever a split can begin or end."""

    def build(folder: Path) -> None:
        _, model = _open(task)
        tokens = _trained_tokens(model, ids) or ids
        tokens = (tokens * 2 if len(tokens) < 2 else tokens)[:_REFERENCE_TOKENS]
        hidden, pasts = list(model.embed([tokens])), []
        for layer in range(task.spec.num_hidden_layers):
            output, past = advance(model.layer(layer), task.spec, layer, hidden[-1])
            hidden.append(output)
            pasts.append(past)
        Reference(
            ids=torch.tensor(tokens, dtype=torch.int32).numpy(),
            hidden=torch.cat(hidden)[:, 0].cpu().numpy(),
            keys=torch.stack([keys.transpose(2, 3) for keys, _ in pasts]).cpu().numpy(),
            values=torch.stack([values for _, values in pasts]).cpu().numpy(),
            logits=logits(model, hidden[-1]).cpu().numpy(),
        ).save(folder / REFERENCE_FILE)

    with meter.stage("verify"):
        entry.ensure(build)
