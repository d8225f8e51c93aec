"""Float against quantized on held-out windows, with one layer of each in memory."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from qexport.evaluate.models import FloatModel, SimulatedModel, Streamed
from qexport.model.inputs import BlockFunction, advance
from qexport.quantize.parallel import map_windows
from qexport.quantize.spool import Windows
from qexport.quantize.weights.rotation import Rotation

_PROBE_TOKENS = 128  # on which each layer's own error is measured
_LOGIT_ROWS = 128  # tokens at a time, so that a slice of logits stays in the processor's cache


@dataclass
class Comparison:
    """Columns with a value for each token of each window, and errors for each layer."""

    kl: Tensor
    log_chances: Tensor  # [2, tokens], float and quantized: of the true next token
    choices: Tensor  # [2, tokens]: the most likely next token
    layer_errors: list[float]  # noise over signal of a layer alone, on the float model's input
    running_errors: list[float]  # the same for all layers so far
    seconds: dict[str, float]


@dataclass
class _Clock:
    seconds: dict[str, float] = field(default_factory=lambda: {"float": 0.0, "quantized": 0.0})

    @contextmanager
    def __call__(self, side: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[side] += time.perf_counter() - start


def compare(
    exact: FloatModel,
    quantized: SimulatedModel,
    rotation: Rotation,
    windows: Sequence[Sequence[int]],
    scratch: Path,
    on_layer: Callable[[], None],
) -> Comparison:
    spec, device, clock = exact.spec, quantized.device, _Clock()
    models: dict[str, Streamed] = {"float": exact, "quantized": quantized}
    hidden = {side: Windows.spool(m.embed(windows), scratch, device) for side, m in models.items()}

    def probe(side: str) -> Tensor:
        x = next(iter(hidden[side]))[:, :, :_PROBE_TOKENS]
        return rotation.hidden(x) if side == "float" else x

    def through(block: BlockFunction, layer: int, inputs: Windows) -> Windows:
        outputs = map_windows(lambda _, x: advance(block, spec, layer, x)[0], inputs)
        return Windows.spool(outputs, scratch, device)

    layer_errors, running_errors = [], []
    for layer in range(spec.num_hidden_layers):
        before = probe("float")
        for side, model in models.items():
            with clock(side):
                block = model.layer(layer)
                hidden[side] = through(block, layer, hidden[side])
        after = probe("float")
        layer_errors.append(_relative_error(advance(block, spec, layer, before)[0], after))
        running_errors.append(_relative_error(probe("quantized"), after))
        del block
        on_layer()

    # A window's last token has no next one; it is given token 0, and left out of perplexity.
    targets = torch.tensor([token for ids in windows for token in (*ids[1:], 0)], device=device)
    score, start = _Score(targets), 0
    for heads in zip(exact.head_slices(), quantized.head_slices(), strict=True):
        token = 0
        for pair in zip(*hidden.values(), strict=True):
            for parts in zip(*(x.split(_LOGIT_ROWS, 2) for x in pair), strict=True):
                logits = []
                for side, head, x in zip(models, heads, parts, strict=True):
                    with clock(side):
                        logits.append(head(x)[0][0, 0])
                score.add(token, start, torch.stack(logits))
                token += len(logits[0])
        start += logits[0].shape[1]
    return Comparison(*score.finish(), layer_errors, running_errors, clock.seconds)


def _relative_error(got: Tensor, wanted: Tensor) -> float:
    """Token by token, so that the first token's huge values hide nothing."""
    return float(((got - wanted).square().sum(-1) / (wanted.square().sum(-1) + 1e-20)).mean())


class _Score:
    """Softmax statistics that are built up one slice of the vocabulary at a time."""

    def __init__(self, targets: Tensor) -> None:
        self.targets = targets
        zeros = torch.zeros(2, len(targets), dtype=torch.float64, device=targets.device)
        self.top = zeros - torch.inf  # the largest logit
        self.total = zeros.clone()  # sum of exp(logit - top)
        self.gap = zeros[0].clone()  # the float side's sum, each term times its lead in logits
        self.target_logits = zeros.clone()
        self.choices = zeros.long()

    def add(self, first_token: int, first_id: int, logits: Tensor) -> None:
        """`logits` is [2, tokens, ids], and is overwritten."""
        at = slice(first_token, first_token + logits.shape[1])
        local = self.targets[at] - first_id
        inside = (local >= 0) & (local < logits.shape[2])
        index = (local * inside).expand(2, -1)[..., None]
        self.target_logits[:, at] += logits.gather(2, index)[..., 0] * inside

        best = logits.amax(2)
        improved = best > self.top[:, at]
        self.choices[:, at][improved] = logits[improved].argmax(1) + first_id
        top = torch.maximum(self.top[:, at], best)
        decay = (self.top[:, at] - top).exp()
        lead = logits[0] - logits[1]
        terms = logits.sub_(top.float()[..., None]).exp_()
        self.total[:, at] = self.total[:, at] * decay + terms.sum(2)
        self.gap[at] = self.gap[at] * decay[0] + lead.mul_(terms[0]).sum(1)
        self.top[:, at] = top

    def finish(self) -> tuple[Tensor, Tensor, Tensor]:
        norms = self.top + self.total.log()
        kl = self.gap / self.total[0] - norms[0] + norms[1]
        return kl.clamp(min=0).cpu(), (self.target_logits - norms).cpu(), self.choices.cpu()
