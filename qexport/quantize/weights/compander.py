"""Compresses an attention sink over the layers that barely change it, and then expands it again.

A sink determines the range of the 16-bit residual stream, so every residual addition rounds the
other tokens coarsely. But the layers read a token only through a norm, which ignores its magnitude,
and the middle layers add almost nothing to a sink. So one layer ends with a compressor, and a later
one with an expander:

    compress(x) = x / g + (1 - 1 / g) * limit(x)
    expand(y)   = g * y - (g - 1) * limit(y)
    limit(x)    = x / sqrt(1 + mean(x^2) / knee^2)

Both preserve a token's direction. A token far below the knee is unchanged, and one far above it is
divided or multiplied by g. Unlike the other outlier transforms, this one is not exact: whatever the
layers in between add to a sink is amplified g times. The span of layers and g are chosen to keep
that error far below the rounding error that they save.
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
_SMALLEST_SINK = 0.1  # as a fraction of the largest token's RMS
# The knee, as a multiple of the median token's RMS in the span's last layer. Such a token changes
# by about 1%.
_KNEE = 16.0
# The noise power that a layer's two residual additions cause, per unit of the sink's squared RMS.
# The range is 1.25 times the sink in 65,535 steps, and each rounding adds step^2 / 12.
_ROUNDING_POWER = 2 * (1.25 / 65535) ** 2 / 12
# All tokens attend to a sink, so its error costs about this many times the KL of another token's.
_SINK_ERROR_WEIGHT = 8.0
_MIN_SAVING = 0.02**2  # The smallest saving of relative noise power that justifies two more norms.


@dataclass(frozen=True)
class LayerOutput:
    """Statistics of the residual stream after one layer, measured on a sample."""

    tokens: list[int]  # the positions of its sinks
    sinks: Tensor  # [sinks, C]
    typical: float  # the median token's RMS
    largest: float  # the largest token's RMS

    @classmethod
    def of(cls, hidden: Tensor) -> "LayerOutput":
        """Summarize a hidden state, [T, C]."""
        sizes = hidden.square().mean(1).sqrt()
        typical, largest = max(float(sizes.median()), 1e-20), float(sizes.max())
        is_sink = sizes > max(SINK_SIZE * typical, _SMALLEST_SINK * largest)
        return cls(is_sink.nonzero()[:, 0].tolist(), hidden[is_sink], typical, largest)

    def drift(self, later: "LayerOutput") -> float:
        """Return the mean of |later - x|^2 / |x|^2 over the sinks x, or inf if the sinks differ."""
        if later.tokens != self.tokens:
            return math.inf
        return float(
            ((later.sinks - self.sinks).square().sum(1) / self.sinks.square().sum(1)).mean()
        )


@dataclass(frozen=True)
class CompanderSpan:
    """The layers over which sinks are compressed, with the parameters of the formulas above."""

    compressed_after: int  # a layer index
    expanded_after: int
    gain: float
    knee: float

    def weights(self, layer: int, like: Tensor) -> Weights:
        """Return the weights of a layer's compander, if it has one. `like` is any [C] tensor."""
        if layer not in (self.compressed_after, self.expanded_after):
            return {}
        slope = 1 / self.gain if layer == self.compressed_after else self.gain
        return {
            f"{COMPANDER}.slope.weight": like.new_tensor([slope]),
            f"{COMPANDER}.to_knee.weight": like.new_tensor([1 / self.knee]),
            f"{COMPANDER}.limit.weight": torch.full_like(like, (1 - slope) * self.knee),
        }

    def entering(self, layer: int, hidden: Tensor) -> Tensor:
        """Compress a float hidden state, [..., C], if `layer` receives its input compressed."""
        if not self.compressed_after < layer <= self.expanded_after:
            return hidden
        limit = (1 + hidden.square().mean(-1, keepdim=True) / self.knee**2).rsqrt()
        return hidden * (1 / self.gain + (1 - 1 / self.gain) * limit)


def choose_compander(outputs: Sequence[LayerOutput]) -> CompanderSpan | None:
    """Find the span and the gain that save most error, if any save enough."""
    best, best_saving = None, _MIN_SAVING
    noise = [_ROUNDING_POWER * (output.largest / output.typical) ** 2 for output in outputs]
    for first, start in enumerate(outputs):
        drifts = []
        for last in range(first + 1, len(outputs) if start.tokens else 0):
            drifts.append(start.drift(outputs[last]))
            drift, knee = fmean(drifts), _KNEE * outputs[last].typical
            for gain in _GAINS:
                remaining = 1 / gain + (1 - 1 / gain) / math.hypot(1, start.largest / knee)
                saved = sum(noise[first + 1 : last + 1]) * (1 - remaining**2) - noise[last]
                saved -= _SINK_ERROR_WEIGHT * (gain - 1) ** 2 * drift
                if saved > best_saving:
                    best, best_saving = CompanderSpan(first, last, gain, knee), saved
    return best
