"""Shrinks the few huge channels of a residual stream that cannot be rotated, such as Gemma's.

Such a stream is written by norms, so their gains tell which channels grow. One encoding covers all
channels, and every sum in every layer would round the others to a few steps of it.
"""

import torch
from torch import Tensor

from qexport.checkpoint.reader import Checkpoint
from qexport.model.sublayers.declarations import Sublayer
from qexport.model.sublayers.modules import Weights

# A channel may be ordinary in the first layers, where shrinking it costs precision. So it is left
# this many times the others' size, and shrunk no more than so much.
_LEFT, _MOST = 2, 256


def channel_scales(checkpoint: Checkpoint) -> Tensor:
    kinds = enumerate(checkpoint.spec.layer_kinds)
    gains = [checkpoint.norm_gain(n, own.out_norm) for n, kind in kinds for own in kind.sublayers]
    sizes = torch.stack(gains).norm(dim=0)
    scales: Tensor = (sizes / (_LEFT * sizes.median()).clamp(min=1e-20)).clamp_(1, _MOST)
    step = scales.max() / 65534  # they are stored in 16 bits, and must survive that exactly
    return (scales / step).round_().mul_(step)


def shrink_channels(sublayer: Sublayer, weights: Weights, scales: Tensor) -> None:
    """Have a sublayer write the stream's channels divided by `scales`, and read them so."""
    weights[f"{sublayer.out_norm}.weight"] /= scales
    weights[f"{sublayer.norm}.{'scales' if sublayer.has_norm else 'weight'}"] = scales.clone()
