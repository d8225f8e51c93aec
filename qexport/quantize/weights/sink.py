"""Fits an attention sink into a 16-bit residual stream, without changing the model's function.

A sink is a token, most often the first, whose hidden state is hundreds of times the others'. It
owns the range of every encoding that it passes through. Wherever it stands, a few neurons of an
early MLP write it, along one direction that it then keeps. So:

- That direction is turned to (1, 1, ..., 1), where a vector of its length has the smallest largest
  channel, and no negative one. The residual stream's range falls to a third or less.
- Those neurons are computed smaller, and a narrow linear beside down_proj adds what is missing.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from qexport.model.sublayers.declarations import Neurons
from qexport.model.sublayers.modules import SIDE_NEURONS, Weights, by_input, by_output

SINK_SIZE = 20.0  # a token's length over the median token's, from which it is a sink
_SINKS_A_LAYER = 8
# A neuron's peak over the median token's RMS, from which the others are left under 35 dB.
_DOMINANT_PEAK = 1500.0
_MOST_NEURON_GAIN = 256.0  # a switchable adapter's 16-bit columns grow by as much
_WORTHWHILE = 4.0  # the least factor by which the rounding's power must fall


def sink_tokens(hidden: Tensor) -> Tensor:
    """Give the numbers of the longest rows of [T, C] that are sinks."""
    lengths = hidden.norm(dim=1)
    longest = lengths.topk(min(_SINKS_A_LAYER, len(lengths)))
    tokens: Tensor = longest.indices[longest.values > SINK_SIZE * lengths.median()]
    return tokens


def sink_states(hidden: Tensor) -> Tensor:
    """Give the sinks' rows, in lengths of the median row."""
    states: Tensor = hidden[sink_tokens(hidden)] / hidden.norm(dim=1).median().clamp(min=1e-20)
    return states


def sink_direction(states: Sequence[Tensor]) -> Tensor | None:
    """Find the unit vector nearest to the `sink_states` of all layers; None if there are none."""
    rows = torch.cat(list(states))
    if not len(rows):
        return None
    direction: Tensor = torch.linalg.svd(rows, full_matrices=False).Vh[0]
    return direction if (rows @ direction).sum() > 0 else -direction


def levelling_mirror(direction: Tensor) -> Tensor:
    """Find the normal of the reflection that takes a unit vector to the one with all channels
    equal.
    """
    return normalize(direction - len(direction) ** -0.5, dim=0)


def dominant_neuron_gains(expanded: Tensor) -> Tensor | None:
    """Find by how much to shrink each neuron of down_proj's input, [T, neurons]; None if by
    nothing.

    A shrunk neuron keeps the rounding that all had, and the rest round by their own peak.
    """
    peaks, order = expanded.abs().amax(0).sort(descending=True)
    typical = expanded.square().mean(1).sqrt().median()
    if peaks[0] <= _DOMINANT_PEAK * typical or len(peaks) <= SIDE_NEURONS:
        return None
    counts = torch.arange(1, SIDE_NEURONS + 1, device=peaks.device)
    gains = (peaks[0] / peaks[counts]).clamp_(max=_MOST_NEURON_GAIN)
    noise = (counts + (len(peaks) - counts) / gains.square()) / len(peaks)
    best = int(noise.argmin())
    if noise[best] * _WORTHWHILE > 1:
        return None
    return torch.ones_like(peaks).index_fill_(0, order[: best + 1], gains[best])


def shrink_neurons(weights: Weights, neurons: Neurons, gains: Tensor) -> None:
    """Divide the neurons by their gains, and move the shrunk ones to where the side linear reads.

    down_proj keeps its columns: multiplied by the gains, they would own every row's scale.
    """
    order = gains.argsort(descending=True, stable=True)
    gains = gains[order]
    for name in by_output(weights, neurons.gate) + by_output(weights, neurons.up):
        weights[name] = weights[name][order]
    for name in by_output(weights, neurons.up):
        weights[name].view(len(gains), -1).div_(gains[:, None])
    for name in by_input(weights, neurons.down):
        weights[name] = weights[name][:, order]
    if f"{neurons.down}.stacked_a" in weights:
        weights[f"{neurons.down}.stacked_a"] *= gains
    side = slice(SIDE_NEURONS)
    weights[f"{neurons.down}.side.weight"] = weights[f"{neurons.down}.weight"][:, side] * (
        gains[side] - 1
    )
