"""Integer grids for weights, and rounding to the nearest point on them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qexport.config.rules import Format
from qexport.ir.block import LPBQ_LEVELS

_CHANNEL_RATIOS = (1.0, 0.9, 0.82, 0.74, 0.66, 0.58, 0.5, 0.4)
_BLOCK_RATIOS = (1.0, 0.94, 0.88, 0.82)
_SMALLEST_SCALE = 1e-12
_ON_GRID = 0.05  # of a step; storing a grid's points as bfloat16 moves them by less
_CHUNK = 1 << 19  # weights at a time, so that a search stays in the processor's cache


@dataclass(frozen=True)
class QuantParams:
    format: Format
    scales: Tensor  # [rows, blocks]
    error: float  # the power of the rounding error over that of the signal


def limits(bits: int) -> tuple[int, int]:
    """Give the lowest and the highest integer. The NPU multiplies a 16-bit weight as two signed
    bytes, which reach no higher than 0x7F7F."""
    return -(1 << bits - 1), min((1 << bits - 1) - 1, 0x7F7F)


def covering_scale(weight: Tensor, bits: int, dim: int = -1) -> Tensor:
    """Find the smallest scale that clips nothing along `dim`."""
    low, high = limits(bits)
    scale = torch.maximum(weight.amin(dim) / low, weight.amax(dim) / high)
    return scale.clamp_(min=_SMALLEST_SCALE)


def _rounded(blocks: Tensor, scales: Tensor, bits: int) -> Tensor:
    return (blocks / scales[..., None]).round_().clamp_(*limits(bits)).mul_(scales[..., None])


def search_scales(weight: Tensor, form: Format, importance: Tensor | None = None) -> Tensor:
    """Find [rows, blocks] scales with the least squared error, each column's times its
    `importance`.
    """
    blocks = weight.view(len(weight), -1, form.block_size or weight.shape[1])
    widest = covering_scale(blocks, form.bits)
    if form.bits > 4:
        return widest
    ratios = weight.new_tensor(_BLOCK_RATIOS if form.block_size else _CHANNEL_RATIOS)
    errors = []
    for ratio in ratios:
        squares = _rounded(blocks, widest * ratio, form.bits).sub_(blocks).square_()
        if importance is not None:
            squares *= importance.view(blocks.shape[1:])
        errors.append(squares.sum(-1))
    best = widest * ratios[torch.stack(errors, -1).argmin(-1)]
    if not form.block_size:
        return best
    channel = best.amax(1, keepdim=True) / LPBQ_LEVELS
    return (best / channel + 0.2).round_().clamp_(1, LPBQ_LEVELS).mul_(channel)


def _stored_scales(weight: Tensor, form: Format) -> Tensor | None:
    """Find the scales of weights that lie on a 4-bit grid already; None if any does not.

    The NPU holds a block's scale as a level from 1 to 16 times its row's, so those are rounded.
    """
    blocks = weight.view(len(weight), -1, form.block_size or weight.shape[1])
    peaks = blocks.abs().amax(-1).clamp_(min=_SMALLEST_SCALE)
    scales = torch.zeros_like(peaks)
    for steps in range(-limits(4)[0], 0, -1):
        misses = (_rounded(blocks, peaks / steps, 4) - blocks).abs_().amax(-1)
        scales = scales.where(misses > _ON_GRID * peaks / steps, peaks / steps)
    if not scales.all():
        return None
    channel = scales.amax(1, keepdim=True) / LPBQ_LEVELS
    return (scales / channel).round_().clamp_(min=1).mul_(channel)


def round_nearest_(weight: Tensor, form: Format) -> QuantParams:
    """Move a [rows, columns] weight onto its grid, in place."""
    scales, noise, signal = [], 0.0, 0.0
    on_grid = form.bits == 4 and _stored_scales(weight[:1], form) is not None
    for rows in weight.split(max(_CHUNK // weight.shape[1], 1)):
        stored = _stored_scales(rows, form) if on_grid else None
        scales.append(search_scales(rows, form) if stored is None else stored)
        rounded = _rounded(rows.view(*scales[-1].shape, -1), scales[-1], form.bits).view_as(rows)
        signal += float(rows.norm()) ** 2
        noise += float(rows.sub_(rounded).norm()) ** 2
        rows.copy_(rounded)
    return QuantParams(form, torch.cat(scales), noise / (signal or 1))
