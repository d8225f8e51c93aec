"""A quantized linear in integer arithmetic, as the NPU does it.

A processor with VNNI multiplies bytes four times as fast as floats. A 16-bit activation is two
bytes, so this is quicker than a float product, and its sums are exact.
"""

import numpy as np
import torch
from torch import Tensor

from qexport.ir.block import LPBQ_LEVELS, Array, Encoding, Weight

# Without it, torch multiplies integers in a plain loop.
_HAS_VNNI = torch.backends.mkldnn.is_available() and bool(
    torch.cpu.get_capabilities().get("avx512_vnni")
)
_FEWEST_WEIGHTS = 1 << 16  # below this, taking the activations apart costs more than it saves
_MOST_INPUTS = 1 << 16  # beyond this, a sum of products of bytes could overflow 32 bits


def suits(weight: Weight, device: torch.device) -> bool:
    if not _HAS_VNNI or device.type != "cpu" or weight.scales is None:
        return False
    rows, inputs = weight.shape
    return rows * inputs >= _FEWEST_WEIGHTS and inputs <= _MOST_INPUTS


class IntegerLinear:
    def __init__(self, weight: Weight, encoding: Encoding) -> None:
        """`encoding` is the input's."""
        assert weight.scales is not None
        integers, scales = weight.integers(), weight.scales.max(1)
        if weight.scales.shape[1] > 1:  # with its block's level, a 4-bit weight still fits a byte
            scales = scales / LPBQ_LEVELS
            levels = np.rint(weight.scales / scales[:, None]).astype(np.int8)
            blocks = integers.reshape(*levels.shape, -1) * levels[..., None]
            integers = blocks.reshape(weight.shape)
        self._encoding, self._matrix = encoding, torch.from_numpy(integers).T
        self._scales = torch.from_numpy(scales) * encoding.scale
        self._sums = torch._int_mm(torch.ones(1, weight.shape[1], dtype=torch.uint8), self._matrix)

    def __call__(self, x: Tensor) -> Tensor:
        """`x` holds real values that lie on the encoding's grid."""
        scale, zero_point = self._encoding.scale, self._encoding.zero_point
        # From 2^23 up, a float32's low bits are those of the nearest integer.
        lifted = torch.add(torch.tensor(2.0**23 + zero_point), x.flatten(0, -2), alpha=1 / scale)
        integers = lifted.numpy().view(np.int32).astype(np.uint16)
        low, high = self._times(integers, zero_point), self._times(integers >> 8, zero_point >> 8)
        return low.add_(high, alpha=256).mul_(self._scales).view(*x.shape[:-1], -1)

    def _times(self, integers: Array, zero_point: int) -> Tensor:
        """The matrix times their low bytes, less the zero point's."""
        sums = torch._int_mm(torch.from_numpy(integers.astype(np.uint8)), self._matrix)
        sums.sub_(self._sums * (zero_point & 255))
        return sums.view(torch.float32).copy_(sums)  # converted in place
