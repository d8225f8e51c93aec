"""A quantized linear in integer arithmetic, as the NPU does it.

A processor with VNNI multiplies bytes four times as fast as floats. A 16-bit activation is two
bytes, so this is quicker than a float product, and its sums are exact.
"""

import numpy as np
import torch
from torch import Tensor

from qexport.ir.block import LPBQ_LEVELS, Encoding, Weight

# Without it, torch multiplies integers in a plain loop.
_HAS_VNNI = torch.backends.mkldnn.is_available() and bool(
    torch.cpu.get_capabilities().get("avx512_vnni")
)
_HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_int8"))
_FEWEST_WEIGHTS = 1 << 16  # below this, taking the activations apart costs more than it saves
_MOST_INPUTS = 1 << 16  # beyond this, a sum of products of bytes could overflow 32 bits
_USUAL_TOKENS = 512  # of a call, from which oneDNN chooses a layout


def suits(weight: Weight, device: torch.device) -> bool:
    if not _HAS_VNNI or device.type != "cpu" or weight.scales is None:
        return False
    rows, inputs = weight.shape
    return rows * inputs >= _FEWEST_WEIGHTS and inputs <= _MOST_INPUTS


class IntegerLinear:
    def __init__(self, weight: Weight, encoding: Encoding, many_tokens: bool = False) -> None:
        """`encoding` is the input's.

        With AMX, a matrix in oneDNN's own layout multiplies twice as fast or more. Packing it takes
        as long as multiplying about a thousand tokens, so that is done only for `many_tokens`.
        """
        assert weight.scales is not None
        integers, scales = weight.integers(), weight.scales.max(1)
        if weight.scales.shape[1] > 1:  # with its block's level, a 4-bit weight still fits a byte
            scales = scales / LPBQ_LEVELS
            levels = np.rint(weight.scales / scales[:, None]).astype(np.int8)
            blocks = integers.reshape(*levels.shape, -1) * levels[..., None]
            integers = blocks.reshape(weight.shape)
        kind = _PackedMatrix if many_tokens and _HAS_AMX else _PlainMatrix
        self._encoding = encoding
        self._matrix = kind(torch.from_numpy(integers), torch.from_numpy(scales) * encoding.scale)

    def __call__(self, x: Tensor) -> Tensor:
        """`x` holds real values that lie on the encoding's grid."""
        scale, zero_point = self._encoding.scale, self._encoding.zero_point
        # From 2^23 up, a float32's low bits are those of the nearest integer.
        lifted = torch.add(torch.tensor(2.0**23 + zero_point), x.flatten(0, -2), alpha=1 / scale)
        integers = lifted.view(torch.int32)
        low = integers.to(torch.uint8)
        high = integers.bitwise_right_shift_(8).to(torch.uint8)
        return self._matrix.times(low, high, zero_point).view(*x.shape[:-1], -1)


class _PlainMatrix:
    def __init__(self, integers: Tensor, scales: Tensor) -> None:
        self._matrix, self._scales = integers.T, scales
        self._sums = torch._int_mm(
            torch.ones(1, len(self._matrix), dtype=torch.uint8), self._matrix
        )

    def times(self, low: Tensor, high: Tensor, zero_point: int) -> Tensor:
        """Of the activations' low and high bytes, less their zero point."""
        sums = self._times_byte(low, zero_point & 255)
        return sums.add_(self._times_byte(high, zero_point >> 8), alpha=256).mul_(self._scales)

    def _times_byte(self, byte: Tensor, zero_point: int) -> Tensor:
        sums = torch._int_mm(byte, self._matrix).sub_(self._sums * zero_point)
        return sums.view(torch.float32).copy_(sums)  # converted in place


class _PackedMatrix:
    """The same, with the zero point, the scales and the addition done inside the kernel."""

    def __init__(self, integers: Tensor, scales: Tensor) -> None:
        packed = torch.ops.onednn.qlinear_prepack(integers, [_USUAL_TOKENS, integers.shape[1]])
        self._weight = packed, scales, torch.zeros_like(scales, dtype=torch.long)

    def times(self, low: Tensor, high: Tensor, zero_point: int) -> Tensor:
        linear, weight = torch.ops.onednn.qlinear_pointwise, self._weight
        as_floats = None, 1.0, 0, torch.float32  # no bias, and no encoding of the output
        added = 1.0, 0, "sum", 1.0  # to `y`, in place and unscaled
        no_activation: tuple[object, ...] = "none", [], ""
        y: Tensor = linear(low, 1.0, zero_point & 255, *weight, *as_floats, *no_activation)
        linear.binary(high, 256.0, zero_point >> 8, *weight, y, *as_floats, *added, *no_activation)
        return y
