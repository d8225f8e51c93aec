"""Computes the floats that a checkpoint's quantized weights stand for."""

from collections.abc import Callable

import torch
from torch import Tensor

from qexport.checkpoint.tensors import EXPONENT_BIAS, StoredTensor

_FLOAT4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # E2M1's magnitudes; its fourth bit is the sign


def dequantize(
    tensor: StoredTensor, rows: slice | Tensor, read: Callable[[StoredTensor], Tensor]
) -> Tensor:
    """Give some rows in float32. `read` gives a tensor as it is stored."""
    scaling, (height, width) = tensor.scaling, tensor.shape
    assert scaling
    values = _unpacked(read(tensor)[rows], scaling.bits)[:, :width]
    row_blocks = torch.arange(height)[rows] // scaling.block[0]
    column_blocks = torch.arange(width) // scaling.block[1]
    if scaling.groups and (order := read(scaling.groups).long()).min() >= 0:
        column_blocks = order

    def spread(by_block: Tensor) -> Tensor:
        return by_block.reshape(len(by_block) if by_block.dim() else 1, -1)[row_blocks][
            :, column_blocks
        ]

    if scaling.zero_point:
        zero = read(scaling.zero_point)
        is_packed = zero.dtype == torch.int32  # down its columns
        values -= spread(_unpacked(zero.T, scaling.bits).T if is_packed else zero.float())
    scale = read(scaling.scale)
    scale = (
        torch.exp2(scale.float() - EXPONENT_BIAS) if scale.dtype == torch.uint8 else scale.float()
    )
    if scaling.divisor:
        scale = scale / read(scaling.divisor).float()
    return values * spread(scale)


def _unpacked(stored: Tensor, bits: int) -> Tensor:
    if stored.dtype not in (torch.int32, torch.uint8):
        return stored.float()
    shifts = torch.arange(0, 8 * stored.element_size(), bits, dtype=stored.dtype)
    fields = ((stored[..., None] >> shifts) & (1 << bits) - 1).flatten(1)  # the lowest bits first
    if stored.dtype == torch.uint8:
        return torch.tensor([*_FLOAT4, *(-value for value in _FLOAT4)])[fields.int()]
    return fields.float() - (1 << bits - 1)
