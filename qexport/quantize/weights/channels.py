"""Scales down the outlier channels of a residual stream that cannot be rotated, such as Gemma's.

In such a model each sublayer ends with a norm, so the norms' gains show which channels become
large. All channels share one encoding, so without this transform every residual addition would
round the ordinary channels to a few quantization steps.
"""

import torch
from torch import Tensor

from qexport.checkpoint.reader import Checkpoint
from qexport.model.sublayers.declarations import Sublayer
from qexport.model.sublayers.modules import Weights

# An outlier channel may be of ordinary size in the first layers, where scaling it down costs
# precision. So it stays at this multiple of the median channel, and its divisor is limited.
_TARGET_RATIO, _MOST = 2, 256


def channel_scales(checkpoint: Checkpoint) -> Tensor:
    """Compute the divisor of each channel of the residual stream, [C]."""
    kinds = enumerate(checkpoint.spec.layer_kinds)
    gains = [
        checkpoint.norm_gain(n, sublayer.out_norm)
        for n, kind in kinds
        for sublayer in kind.sublayers
    ]
    sizes = torch.stack(gains).norm(dim=0)
    scales: Tensor = (sizes / (_TARGET_RATIO * sizes.median()).clamp(min=1e-20)).clamp_(1, _MOST)
    # The scales are stored in 16 bits, so they are rounded to values that 16 bits hold exactly.
    step = scales.max() / 65534
    return (scales / step).round_().mul_(step)


def shrink_channels(sublayer: Sublayer, weights: Weights, scales: Tensor) -> None:
    """Adapt a sublayer, in place, to a residual stream that is divided by `scales`, [C]."""
    weights[f"{sublayer.out_norm}.weight"] /= scales
    weights[f"{sublayer.norm}.{'scales' if sublayer.has_norm else 'weight'}"] = scales.clone()
