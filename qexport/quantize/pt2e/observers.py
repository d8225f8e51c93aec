"""PT2E observers: lean ones for activations, and ones that hand preset scales to weights."""

import math
import threading

import torch
from torch import Tensor
from torchao.quantization.pt2e import MappingType, PerGroup
from torchao.quantization.pt2e.observer import AffineQuantizedObserverBase, ObserverBase

from qexport.ir.block import Encoding

_TAIL = 4096  # how many of the largest values the clipping observer keeps on each side
_SMALLEST_RANGE = 1e-12
_BIN_SHIFT = 17  # of a float32's bits, which leaves 64 bins for each power of two
_FIRST_TOKENS = 2
_UPDATING = threading.Lock()  # windows run side by side; no result depends on their order


class FixedObserver(ObserverBase):  # type: ignore[misc]
    """An unsigned per-tensor encoding that is known without looking at any data."""

    def __init__(self, dtype: torch.dtype, scale: float = 1, zero_point: int = 0, **_: object):
        super().__init__(dtype)
        self.qscheme = torch.per_tensor_affine
        self.quant_min, self.quant_max = 0, torch.iinfo(dtype).max
        self.preset = Encoding(torch.iinfo(dtype).bits, scale, zero_point)

    def forward(self, x: Tensor) -> Tensor:
        return x

    def encoding(self) -> Encoding:
        return self.preset

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        return qparams(self.encoding())


def qparams(encoding: Encoding) -> tuple[Tensor, Tensor]:
    return torch.tensor([encoding.scale], dtype=torch.float32), torch.tensor([encoding.zero_point])


class MinMaxObserver(FixedObserver):
    """Covers all that it has seen, times `headroom`, and `below` more at the low end."""

    def __init__(
        self,
        dtype: torch.dtype,
        symmetric: bool = False,
        headroom: float = 1,
        below: float = 0,
        **_: object,
    ) -> None:
        super().__init__(dtype)
        self.symmetric, self.headroom, self.below = symmetric, headroom, below
        self.low = self.high = 0.0

    def forward(self, x: Tensor) -> Tensor:
        if x.numel():
            low, high = (float(end) for end in torch.aminmax(_in_memory_order(x)))
            if not math.isfinite(high - low):
                raise FloatingPointError("an activation is NaN or infinite")
            with _UPDATING:
                self.low, self.high = min(self.low, low), max(self.high, high)
        return x

    def bounds(self) -> tuple[float, float]:
        return self.low, self.high

    def encoding(self) -> Encoding:
        low, high = (end * self.headroom for end in self.bounds())
        low -= self.below
        if not self.symmetric:
            return covering(low, high, self.preset.bits)
        half = self.quant_max // 2
        return Encoding(self.preset.bits, max(-low, high, _SMALLEST_RANGE) / half, half + 1)


def _in_memory_order(x: Tensor) -> Tensor:
    """Undo a permuted view, which reduces several times faster when read as it lies."""
    if x.is_contiguous():
        return x
    return x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))


def covering(low: float, high: float, bits: int) -> Encoding:
    # One step is spare, since rounding the zero point shifts the range by up to half of one.
    scale = max(high - low, _SMALLEST_RANGE) / ((1 << bits) - 2)
    return Encoding(bits, scale, math.ceil(-low / scale))


class ClippingObserver(MinMaxObserver):
    """Clips where the squared error of clipping and rounding together is least.

    It estimates the clipping error from each token's extremes, which costs a tenth of a histogram.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        symmetric: bool = False,
        headroom: float = 1,
        below: float = 0,
        **_: object,
    ) -> None:
        super().__init__(dtype, symmetric, headroom, below)
        self.count = 0
        self.tails = torch.zeros(2, 1)  # magnitudes below zero, and above

    def forward(self, x: Tensor) -> Tensor:
        """Observe `x`, [..., tokens, C]."""
        if x.numel():
            super().forward(x)
            ends = torch.stack([-x.amin(-1).flatten(), x.amax(-1).flatten()]).cpu()
            with _UPDATING:
                seen = torch.cat([self.tails, ends], 1)
                self.tails = seen.topk(min(_TAIL, seen.shape[1]), sorted=False).values
                self.count += x.numel()
        return x

    def bounds(self) -> tuple[float, float]:
        ends = torch.tensor([-self.low, self.high])
        if self.symmetric:
            ends[:] = ends.max()
        limits = torch.linspace(1, 0.3, 71)[:, None] * ends
        clipping = (
            (self.tails.sort().values - limits[..., None]).clamp_(min=0).square_().sum((1, 2))
        )
        rounding = self.count * (limits.sum(1) / self.quant_max) ** 2 / 12
        below, above = limits[(clipping + rounding).argmin()].tolist()
        return -below, above


class CacheObserver(MinMaxObserver):
    """Finds the symmetric range of an 8-bit KV cache with the least squared error.

    The largest value grows with the amount of text, and would make all others coarser. A window's
    first tokens are never clipped, since one of them is the attention sink.
    """

    def __init__(self, dtype: torch.dtype, token_axis: int, **_: object) -> None:
        super().__init__(dtype, symmetric=True)
        self.token_axis, self.first_tokens_peak = token_axis, 0.0
        self.counts = torch.zeros(1 << 31 - _BIN_SHIFT, dtype=torch.int64)

    def forward(self, x: Tensor) -> Tensor:
        """Observe keys, [1, H, T, D], or values, [1, T, H, D]. `token_axis` is that of T."""
        if x.numel():
            super().forward(x)
            sizes = x.abs().float()
            first = float(sizes.movedim(self.token_axis, 0)[:_FIRST_TOKENS].max())
            # A float's leading bits are a logarithmic bin, so no range need be known in advance.
            bins = sizes.view(torch.int32).flatten() >> _BIN_SHIFT
            counts = bins.bincount(minlength=len(self.counts)).cpu()
            with _UPDATING:
                self.counts += counts
                self.first_tokens_peak = max(self.first_tokens_peak, first)
        return x

    def bounds(self) -> tuple[float, float]:
        peak, (bins,) = max(-self.low, self.high), self.counts.nonzero(as_tuple=True)
        middles = ((bins.int() << _BIN_SHIFT) + (1 << _BIN_SHIFT - 1)).view(torch.float32).double()
        limits = torch.linspace(peak, self.first_tokens_peak, 128, dtype=torch.float64)
        clipping = (middles - limits[:, None]).clamp_(min=0).square_() @ self.counts[bins].double()
        rounding = self.counts.sum() * (limits / (self.quant_max // 2)) ** 2 / 12
        limit = float(limits[(clipping + rounding).argmin()])
        return -limit, limit


ACTIVATION_OBSERVERS = {"minmax": MinMaxObserver, "mse": ClippingObserver}


class ChannelScales(ObserverBase):  # type: ignore[misc]
    """Gives PT2E the per-channel scales that rounding chose, so that its integers are the same."""

    def __init__(self, scales: Tensor | None = None, bits: int = 8, **_: object) -> None:
        super().__init__(torch.int16 if bits == 16 else torch.int8)
        self.qscheme, self.ch_axis = torch.per_channel_symmetric, 0
        self.quant_min, self.quant_max = -(1 << bits - 1), (1 << bits - 1) - 1
        self.scales = scales

    def forward(self, x: Tensor) -> Tensor:
        return x

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        assert self.scales is not None
        scales = self.scales.flatten()
        return scales, torch.zeros_like(scales, dtype=torch.int32)


class BlockScales(AffineQuantizedObserverBase):  # type: ignore[misc]
    """The same for 4-bit weights with a scale for each block of inputs."""

    def __init__(self, scales: Tensor, block_size: int) -> None:
        super().__init__(MappingType.SYMMETRIC, torch.int8, PerGroup(block_size), -8, 7)
        self.scales, self.block_size, self.original_dtype = scales, (1, block_size), torch.float32

    def forward(self, x: Tensor) -> Tensor:
        return x

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        return self.scales, torch.zeros_like(self.scales, dtype=torch.int8)
