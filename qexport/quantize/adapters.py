"""Turns a layer's stacked adapters into the values of its LoRA parameters."""

import torch

from qexport.model.spec import LORA_STRENGTH, ModelSpec
from qexport.model.sublayers.modules import Weights


def take_adapters(spec: ModelSpec, layer: int, weights: Weights, count: int) -> list[Weights]:
    """Remove the stacked LoRA factors from `weights`, and return each adapter's parameters.

    The stacks are A, [count * rank, in], and B, [out, count * rank]. An adapter's `lora_a` is
    [1, 1, in, rank] and its `lora_b` is [1, 1, rank, out].
    """
    adapters: list[Weights] = [{} for _ in range(count)]
    for linear, rank in spec.layer_kinds[layer].lora_ranks:
        a, b = weights.pop(f"{linear}.stacked_a"), weights.pop(f"{linear}.stacked_b")
        # All adapters share one encoding, so each row of A is normalized, and B absorbs its norm.
        lengths = a.norm(dim=1).clamp_(min=1e-20)
        factors = zip((a / lengths[:, None]).split(rank), (b * lengths).split(rank, 1), strict=True)
        for adapter, (lora_a, lora_b) in zip(adapters, factors, strict=True):
            adapter[f"{linear}.lora_a"] = lora_a.T.contiguous()[None, None]
            adapter[f"{linear}.lora_b"] = lora_b.T.contiguous()[None, None]
            adapter[f"{linear}.{LORA_STRENGTH}"] = a.new_ones(1)
    return adapters


def no_adapter(spec: ModelSpec, layer: int, device: torch.device) -> Weights:
    """Return all-zero LoRA parameters, with which a layer computes the base model."""
    return {
        name: torch.zeros(shape, device=device) for name, shape in spec.lora_shapes(layer).items()
    }
