"""Shrinks the few huge channels of a residual stream that cannot be rotated, such as Gemma's.

Such a stream is written by norms, so their gains tell which channels grow. One encoding covers all
channels, and every sum in every layer would round the others to a few steps of it.
"""

import torch
from torch import Tensor

from qexport.model.checkpoint import Checkpoint
from qexport.model.decoder import Weights

_WRITERS = ("attention_out_norm", "mlp_out_norm")
# A channel may be ordinary in the first layers, where shrinking it costs precision. So it is left
# this many times the others' size, and shrunk no more than so much.
_LEFT, _MOST = 2, 256


def channel_scales(checkpoint: Checkpoint) -> Tensor:
    layers = range(checkpoint.spec.num_hidden_layers)
    sizes = torch.stack([checkpoint.norm_gain(n, norm) for n in layers for norm in _WRITERS]).norm(
        dim=0
    )
    scales: Tensor = (sizes / (_LEFT * sizes.median()).clamp(min=1e-20)).clamp_(1, _MOST)
    step = scales.max() / 65534  # they are stored in 16 bits, and must survive that exactly
    return (scales / step).round_().mul_(step)


def shrink_channels(weights: Weights, scales: Tensor) -> None:
    """Of a layer."""
    for norm in _WRITERS:
        weights[f"{norm}.weight"] /= scales
    weights |= {f"{norm}.scales": scales.clone() for norm in ("attention_norm", "mlp_norm")}
