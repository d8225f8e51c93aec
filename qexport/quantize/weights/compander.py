"""Shrinks an attention sink for the layers in which it stands still, and restores it after them.

A sink sets the range of the 16-bit residual stream, so every sum in every layer rounds the other
tokens coarsely. But the layers read a token only through a norm, which ignores its size, and
between the first layers and the last they add next to nothing to a sink. So one layer ends with
a compressor, and a later one with an expander:

    compress(x) = x / g + (1 - 1 / g) * limit(x)
    expand(y)   = g * y - (g - 1) * limit(y)
    limit(x)    = x / sqrt(1 + mean(x^2) / knee^2)

Both keep a token's direction. They leave a token far below the knee as it is, and divide or
multiply one far above it by g. Unlike the other outlier transforms this one is not exact: what the
layers in between add to a sink counts g times as much. The span and g are chosen to keep that
error far below the rounding error that they save.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from qexport.model.sublayers.modules import COMPANDER, Weights
from qexport.quantize.weights.sink import SINK_SIZE

_GAINS = (2.0, 3.0, 4.0, 6.0)
_SMALLEST_SINK = 0.1  # of the largest token
_KNEE = 16.0  # in typical tokens of the span's last layer, which then change by about 1%
# The relative power that a layer's two sums add to a typical token, for each unit of the sink's
# squared size: a range of 1.25 sinks in 65,535 steps, each with an error of step^2 / 12.
_ROUNDING_POWER = 2 * (1.25 / 65535) ** 2 / 12
# All tokens attend to a sink, so its error costs about this many times as much KL as their own.
_SINK_ERROR_WEIGHT = 8.0
_WORTHWHILE = 0.02**2  # the least saving of relative power that is worth two more norms


@dataclass(frozen=True)
class LayerOutput:
    """What a sample showed of the residual stream after a layer."""

    tokens: list[int]  # the positions of its sinks
    sinks: Tensor  # [sinks, C]
    typical: float  # the median token's RMS
    largest: float  # and the largest token's

    @classmethod
    def of(cls, hidden: Tensor) -> "LayerOutput":
        """Summarize a hidden state, [T, C]."""
        sizes = hidden.square().mean(1).sqrt()
        typical, largest = max(float(sizes.median()), 1e-20), float(sizes.max())
        is_sink = sizes > max(SINK_SIZE * typical, _SMALLEST_SINK * largest)
        return cls(is_sink.nonzero()[:, 0].tolist(), hidden[is_sink], typical, largest)

    def drift(self, later: "LayerOutput") -> float:
        """Measure the power of the sinks' change up to a later layer, relative to their own."""
        if later.tokens != self.tokens:
            return math.inf
        return float(
            ((later.sinks - self.sinks).square().sum(1) / self.sinks.square().sum(1)).mean()
        )


@dataclass(frozen=True)
class CompanderSpan:
    compressed_after: int  # a layer's number
    expanded_after: int
    gain: float
    knee: float

    def weights(self, layer: int, like: Tensor) -> Weights:
        """Give the weights of a layer's `CompanderSpan` module, if it has one. `like` is [C]."""
        if layer not in (self.compressed_after, self.expanded_after):
            return {}
        slope = 1 / self.gain if layer == self.compressed_after else self.gain
        return {
            f"{COMPANDER}.slope.weight": like.new_tensor([slope]),
            f"{COMPANDER}.to_knee.weight": like.new_tensor([1 / self.knee]),
            f"{COMPANDER}.limit.weight": torch.full_like(like, (1 - slope) * self.knee),
        }

    def entering(self, layer: int, hidden: Tensor) -> Tensor:
        """Bring a float hidden state, [..., C], into the form in which it enters a layer."""
        if not self.compressed_after < layer <= self.expanded_after:
            return hidden
        limit = (1 + hidden.square().mean(-1, keepdim=True) / self.knee**2).rsqrt()
        return hidden * (1 / self.gain + (1 - 1 / self.gain) * limit)


def choose_compander(outputs: Sequence[LayerOutput]) -> CompanderSpan | None:
    """Find the span and the gain that save most error, if any save enough."""
    best, most = None, _WORTHWHILE
    noise = [_ROUNDING_POWER * (own.largest / own.typical) ** 2 for own in outputs]
    for first, start in enumerate(outputs):
        drifts = []
        for last in range(first + 1, len(outputs) if start.tokens else 0):
            drifts.append(start.drift(outputs[last]))
            drift, knee = fmean(drifts), _KNEE * outputs[last].typical
            for gain in _GAINS:
                left = 1 / gain + (1 - 1 / gain) / math.hypot(1, start.largest / knee)
                saved = sum(noise[first + 1 : last + 1]) * (1 - left**2) - noise[last]
                saved -= _SINK_ERROR_WEIGHT * (gain - 1) ** 2 * drift
                if saved > most:
                    best, most = CompanderSpan(first, last, gain, knee), saved
    return best
