"""Calibration's linears as products of bytes, which AVX2 multiplies twice as fast as floats.

Calibration wants only the activations' ranges. A token with no outlier, such as any that leaves a
norm of the rotated model, loses little in 7 bits. One with an outlier would lose its other
channels, and with them up to a fifth of a later range, so it is multiplied in float.
"""

import threading
from dataclasses import dataclass

import torch
from torch import Tensor

from qexport.model.products import linear
from qexport.quantize.weights.rounding import covering_scale

# Without VNNI, a pair of products is summed in 16 bits, which an eighth bit could overflow.
_TOP, _ZERO_POINT = 63, 64
_MOST_CREST = 8  # a token's largest value over its RMS; the rounding is then 28 dB down, or more
_NARROWEST = 192  # with fewer inputs or outputs, rounding the tokens costs what the product saves
_CHUNK = 1 << 19  # weights at a time, so that rounding needs no second copy of them


@dataclass(frozen=True)
class _Rounded:
    integers: Tensor  # [tokens, inputs]
    steps: Tensor  # [tokens, 1]
    uneven: Tensor  # the tokens that are to stay in float


class ByteLinears:
    """A kernel for `FastLinears`, for weights that no longer change: each is packed only once."""

    def __init__(self) -> None:
        self._packed: dict[Tensor, tuple[Tensor, Tensor, Tensor]] = {}
        self._packing = threading.Lock()
        self._last = threading.local()  # Q, K and V read one tensor, as do the gate and up

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        if min(weight.shape) < _NARROWEST:
            return linear(x, weight)
        tokens, last = x.flatten(0, -2), self._last
        if getattr(last, "x", None) is not x:
            last.x, last.rounded = x, _round(tokens)
        if (rounded := last.rounded) is None:
            return linear(x, weight)
        product = self._product(rounded.integers, weight).mul_(rounded.steps)
        product[rounded.uneven] = linear(tokens[rounded.uneven], weight)
        return product.view(*x.shape[:-1], -1)

    def _product(self, integers: Tensor, weight: Tensor) -> Tensor:
        with self._packing:
            if weight not in self._packed:
                self._packed[weight] = _pack(weight, len(integers))
        as_floats = None, 1.0, 0, torch.float32  # no bias, and no encoding of the output
        no_activation: tuple[object, ...] = "none", [], ""
        product: Tensor = torch.ops.onednn.qlinear_pointwise(
            integers, 1.0, _ZERO_POINT, *self._packed[weight], *as_floats, *no_activation
        )
        return product


def _round(tokens: Tensor) -> _Rounded | None:
    """None if so many tokens have outliers that bytes would gain nothing."""
    peaks = torch.maximum(tokens.amax(1), -tokens.amin(1))
    rms = torch.linalg.vector_norm(tokens, dim=1) / tokens.shape[1] ** 0.5
    is_even = peaks < _MOST_CREST * rms  # false for zeros and NaN too
    is_even[0] = False  # the first token's huge activations set many of the ranges
    (uneven,) = torch.nonzero(~is_even, as_tuple=True)
    if len(uneven) > len(tokens) // 4:
        return None
    steps = peaks[:, None] / _TOP
    # From 2^23 up, a float32's low bits are those of the nearest integer.
    lifted = (tokens / steps).add_(2.0**23 + _ZERO_POINT)
    return _Rounded(lifted.view(torch.int32).to(torch.uint8), steps, uneven)


def _pack(weight: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """oneDNN's matrix, scales and zero points. A weight on an 8-bit grid keeps its integers."""
    scales, rows = covering_scale(weight, 8), max(_CHUNK // weight.shape[1], 1)
    chunks = zip(weight.split(rows), scales[:, None].split(rows), strict=True)
    integers = torch.cat([(chunk / own).round_().to(torch.int8) for chunk, own in chunks])
    packed = torch.ops.onednn.qlinear_prepack(integers, [tokens, weight.shape[1]])
    return packed, scales, torch.zeros_like(scales, dtype=torch.long)
