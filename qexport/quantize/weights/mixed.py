"""Automatic mixed precision: chooses the 4-bit modules that gain most from 8 bits.

A module's gain is the KL divergence that its quantization is expected to cause. To second order,
with x the module's input and g the gradient of `FisherPass` at its output,

    KL = 1/2 * sum over tokens and rows of g[row]^2 * |x|^2 * scale[row]^2 / 12

The gradients take one forward and one backward pass, with a single layer in memory at a time.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from qexport.checkpoint.reader import Checkpoint
from qexport.config.recipe import Recipe, Rule, WeightFormat
from qexport.config.rules import Format, linear_modules
from qexport.model.decoder import Block, Head, float_block, float_head
from qexport.model.spec import HEAD
from qexport.quantize.fisher import FisherPass
from qexport.quantize.weights.gptq import Hessian
from qexport.quantize.weights.rotation import Rotation
from qexport.quantize.weights.rounding import search_scales

_WINDOWS, _LENGTH = 8, 256  # the sample that gradients are taken on


def choose_rules(
    checkpoint: Checkpoint,
    recipe: Recipe,
    rotation: Rotation,
    windows: Sequence[Sequence[int]],
    scratch: Path,
) -> list[Rule]:
    """Greedily promote modules to 8 bits, by KL per weight, until `average_bits` is reached."""
    assert recipe.average_bits is not None
    modules = linear_modules(checkpoint.spec, recipe)
    del modules[HEAD]
    spare_bits = sum((recipe.average_bits - m.format.bits) * m.size for m in modules.values())
    candidates = [m for m in modules.values() if m.format.bits == 4 and not m.rules]
    formats = {module.name: [module.format] for module in candidates}
    gains = expected_kl(checkpoint, recipe, rotation, formats, windows, scratch)
    chosen = set()
    for module in sorted(candidates, key=lambda m: -gains[m.name][0] / m.size):
        if 4 * module.size <= spare_bits + 1e-3:
            spare_bits -= 4 * module.size
            chosen.add(module.name)
    eight_bit = WeightFormat(bits=8, block_size=None)
    return [Rule(match=name, weights=eight_bit) for name in modules if name in chosen]


def expected_kl(
    checkpoint: Checkpoint,
    recipe: Recipe,
    rotation: Rotation,
    formats: Mapping[str, Sequence[Format]],
    windows: Sequence[Sequence[int]],
    scratch: Path,
) -> dict[str, list[float]]:
    """Estimate the KL per token that each named module causes, in each of its formats."""
    spec, gptq = checkpoint.spec, recipe.rounding == "gptq"
    windows = [ids[:_LENGTH] for ids in windows[:: max(len(windows) // _WINDOWS, 1)][:_WINDOWS]]

    def load(layer: int) -> Block:
        return float_block(spec, layer, rotation.layer(layer, checkpoint.layer(layer)))

    fisher = FisherPass(checkpoint, rotation, windows, load, scratch)
    gains: dict[str, list[float]] = {}
    if HEAD in formats:
        gains[HEAD] = _head_kl(checkpoint, rotation, fisher.outputs, formats[HEAD], gptq)
    probes: dict[str, _Probe] = {}

    def load_with_probes(layer: int) -> Block:
        block = load(layer)
        probes.update({name: _Probe(block.get_submodule(name)) for name in block.kind.linears})
        return block

    def read_probes(_: Block, layer: int) -> None:
        for name, probe in probes.items():
            if (module := spec.module_name(layer, name)) in formats:
                share = _gptq_error_fraction(torch.cat(probe.inputs)) if gptq else 1
                gains[module] = [
                    share * _rounding_kl(probe.weight, form, probe.row_information)
                    for form in formats[module]
                ]
        probes.clear()

    fisher.backward(load_with_probes, read_probes)
    tokens = sum(map(len, windows))
    return {name: [kl / tokens for kl in sums] for name, sums in gains.items()}


def _head_kl(
    checkpoint: Checkpoint,
    rotation: Rotation,
    hidden: Sequence[Tensor],
    formats: Sequence[Format],
    gptq: bool,
) -> list[float]:
    """Estimate the LM head's total KL in each format, from hidden states of shape [1, 1, T, C].

    The Fisher information of a logit with probability p is p (1 - p).
    """
    x, slices = torch.cat(list(hidden), 2), checkpoint.vocabulary_slices()

    def heads() -> Iterator[Head]:
        return (float_head(checkpoint.spec, rotation.head(checkpoint.head(s))) for s in slices)

    totals = torch.stack([head(x)[0].logsumexp(-1, keepdim=True) for head in heads()]).logsumexp(0)
    sums = [0.0] * len(formats)
    for head in heads():
        inputs, probs = head.norm(x)[0, 0], head(x)[0].sub_(totals).exp_()[0, 0]
        information = inputs.square().sum(1) @ (probs * (1 - probs))
        for number, form in enumerate(formats):
            sums[number] += _rounding_kl(head.lm_head.weight, form, information)
    return [kl * (_gptq_error_fraction(inputs) if gptq else 1) for kl in sums]


def _rounding_kl(weight: Tensor, form: Format, row_information: Tensor) -> float:
    """Estimate the KL of quantizing `weight`, [rows, columns]. `row_information` is [rows]."""
    noise = search_scales(weight, form).square().mean(1) / 12
    return float(row_information @ noise) / 2


def _gptq_error_fraction(inputs: Tensor) -> float:
    """Estimate the fraction of the error that remains after GPTQ, for `inputs`, [T, C].

    GPTQ cancels the part of each input's error that the other inputs can predict.
    """
    moments = inputs.T @ inputs
    remaining = Hessian.factor(moments, len(inputs), None).variance.sum()
    return float(remaining / moments.trace().clamp(min=1e-30))


class _Probe:
    """Records a linear's inputs and the Fisher information of its rows during a backward pass."""

    def __init__(self, linear: nn.Module) -> None:
        self.weight = linear.get_parameter("weight")
        self.inputs: list[Tensor] = []
        self.row_information = torch.zeros_like(self.weight[:, 0])
        linear.register_forward_hook(self._watch)

    def _watch(self, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        """Treat each slot of a mixture as a token, and all its experts as alike."""
        experts = inputs[1].shape[-1] if len(inputs) > 1 else 1
        x = inputs[0].detach().reshape(-1, self.weight.shape[1])

        def record(gradient: Tensor) -> None:
            squares = gradient.square().reshape(len(x), -1, len(self.weight) // experts).sum(1)
            self.inputs.append(x * squares.sum(1, keepdim=True).sqrt())
            self.row_information += (x.square().sum(1) @ squares).repeat(experts) / experts

        output.register_hook(record)
