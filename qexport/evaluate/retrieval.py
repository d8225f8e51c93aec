"""Scores an embedding model's vectors, and finds which tensors' rounding moves them most."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from qexport.evaluate.attribution import MeasuredBlock
from qexport.ir import simulate
from qexport.ir.block import QuantizedBlock
from qexport.model.embedder import EmbedderSpec
from qexport.model.sublayers.modules import Weights
from qexport.report.results import TensorError, TensorKind
from qexport.runtime.embedder import SimulatedEmbedder, TextBatch, Texts

_TOP = 10


def score(original: Tensor, quantized: Tensor, queries: int) -> tuple[float, float, float]:
    """Return the worst and the mean cosine, and the share of the top ten that is kept.

    Both tensors are [texts, size], with the queries first and then the passages.
    """
    original, quantized = normalize(original.double()), normalize(quantized.double())
    cosines, top = (original * quantized).sum(1), min(_TOP, len(original) - queries)
    before, after = ((x[:queries] @ x[queries:].T).topk(top).indices for x in (original, quantized))
    kept = (before[:, :, None] == after[:, None]).any(2)
    return float(cosines.min()), float(cosines.mean()), float(kept.double().mean())


def attribute(
    spec: EmbedderSpec,
    folders: Sequence[Path],
    exact: Callable[[int, QuantizedBlock], Weights],
    texts: Texts,
) -> list[TensorError]:
    """Rank the layers' tensors by how far each one's rounding lowers the mean cosine.

    An error d of a unit vector lowers the cosine by |d|^2 / 2, which is the mean of (g . d)^2 / 2
    over random normal g. `exact` gives a layer's unrounded linears, and `TensorError.kl` the fall.
    """
    cpu, singles = torch.device("cpu"), [TextBatch(spec, [text]) for text in texts]

    def load(layer: int) -> MeasuredBlock:
        block = QuantizedBlock.load(folders[spec.layers[layer].index])
        owner = f"layer.{layer}"
        names: dict[str, tuple[str, TensorKind]] = {
            op.outputs[0]: (f"{owner}.activations", "activation") for op in block.ops
        }

        def weight_name(parameter: str) -> str:
            return f"{spec.body.module_name(layer, parameter.partition('.')[0])}.weight"

        return MeasuredBlock(layer, block, exact(layer, block), cpu, names, weight_name, _cost)

    def run(block: MeasuredBlock, layer: int, x: Tensor, text: TextBatch) -> Tensor:
        return block(x, *text.layer_inputs(layer, x))[0]

    inputs = [SimulatedEmbedder(spec, folders).embedded(singles)]
    for layer in range(len(spec.layers)):
        block = load(layer)
        inputs.append([run(block, layer, *each) for each in zip(inputs[-1], singles, strict=True)])
    pooler = simulate.differentiable(QuantizedBlock.load(folders[-1]), cpu)
    noise, found, gradients = torch.Generator().manual_seed(0), list[TensorError](), list[Tensor]()
    with torch.enable_grad():
        for x, text in zip(inputs.pop(), singles, strict=True):
            unit = normalize(pooler(x.requires_grad_(), text.shares)[0], dim=-1)
            gradients += torch.autograd.grad(unit, x, torch.randn(unit.shape, generator=noise))
        for layer in reversed(range(len(spec.layers))):
            block = load(layer)
            gradients = [
                torch.autograd.grad(run(block, layer, x.requires_grad_(), text), x, gradient)[0]
                for x, text, gradient in zip(inputs.pop(), singles, gradients, strict=True)
            ]
            found += block.errors(len(texts))
    return sorted(found, key=lambda error: -error.kl)


def _cost(change: Tensor, gradient: Tensor) -> float:
    """All of a text's tokens make one vector, so their errors add up before they are squared."""
    return float((change * gradient).sum().square()) / 2
