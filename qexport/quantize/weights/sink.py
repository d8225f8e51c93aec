"""Fits an attention sink into a 16-bit residual stream, without changing the model's function.

A sink is a token, usually the first, whose hidden state is hundreds of times larger than the
others' (see "Massive Activations in Large Language Models", Sun et al., 2024). It determines the
range of every encoding that it passes through. At any position, a few neurons of an early MLP
produce it, along one direction that later layers preserve. Two transforms use this:

- That direction is reflected onto (1, 1, ..., 1), which minimizes the largest channel and leaves no
  channel negative. The residual stream's range falls to a third or less.
- Those neurons are scaled down, and a narrow linear parallel to down_proj (the "side linear") adds
  the remainder of their contribution. In a mixture of experts, they get a small MLP of their own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

from qexport.model.sublayers.declarations import Neurons
from qexport.model.sublayers.experts import DOWN, GATE, SIDE, UP, Experts
from qexport.model.sublayers.modules import SIDE_NEURONS, Weights, by_input, by_output

SINK_SIZE = 20.0  # a token is a sink if its norm exceeds the median token's by this factor
_MAX_SINKS_PER_LAYER = 8
# If a neuron's peak exceeds the median token's RMS by this factor, the other neurons are quantized
# with an SQNR below 35 dB.
_DOMINANT_PEAK = 1500.0
_MAX_NEURON_GAIN = 256.0  # a switchable adapter's 16-bit columns grow by the same factor
_MIN_NOISE_REDUCTION = 4.0  # the factor by which the noise power must fall, at least


def sink_tokens(hidden: Tensor) -> Tensor:
    """Return the positions of the largest sinks in `hidden`, [T, C]."""
    lengths = hidden.norm(dim=1)
    longest = lengths.topk(min(_MAX_SINKS_PER_LAYER, len(lengths)))
    tokens: Tensor = longest.indices[longest.values > SINK_SIZE * lengths.median()]
    return tokens


def sink_states(hidden: Tensor) -> Tensor:
    """Return the sinks of `hidden`, [T, C], divided by the median token's norm: [sinks, C]."""
    states: Tensor = hidden[sink_tokens(hidden)] / hidden.norm(dim=1).median().clamp(min=1e-20)
    return states


def sink_direction(states: Sequence[Tensor]) -> Tensor | None:
    """Return the principal direction, [C], of all layers' `sink_states`, or None without sinks."""
    rows = torch.cat(list(states))
    if not len(rows):
        return None
    direction: Tensor = torch.linalg.svd(rows, full_matrices=False).Vh[0]
    return direction if (rows @ direction).sum() > 0 else -direction


def householder_to_uniform(direction: Tensor) -> Tensor:
    """Return the Householder vector, [C], that maps a unit vector to (1, ..., 1) / sqrt(C)."""
    return normalize(direction - len(direction) ** -0.5, dim=0)


def dominant_neuron_gains(expanded: Tensor) -> Tensor | None:
    """Compute each neuron's divisor, [neurons], or None if scaling would gain too little.

    `expanded` is down_proj's input, [T, neurons]. A scaled neuron keeps the effective quantization
    step that it had, while the step of the others now depends only on their peak. With k of n
    neurons divided by g, the relative noise power is (k + (n - k) / g^2) / n, and the best k is
    chosen.
    """
    peaks, order = expanded.abs().amax(0).sort(descending=True)
    typical = expanded.square().mean(1).sqrt().median()
    if peaks[0] <= _DOMINANT_PEAK * typical or len(peaks) <= SIDE_NEURONS:
        return None
    counts = torch.arange(1, SIDE_NEURONS + 1, device=peaks.device)
    gains = (peaks[0] / peaks[counts]).clamp_(max=_MAX_NEURON_GAIN)
    noise = (counts + (len(peaks) - counts) / gains.square()) / len(peaks)
    best = int(noise.argmin())
    if noise[best] * _MIN_NOISE_REDUCTION > 1:
        return None
    return torch.ones_like(peaks).index_fill_(0, order[: best + 1], gains[best])


def shrink_neurons(weights: Weights, neurons: Neurons, gains: Tensor) -> None:
    """Divide the neurons by `gains`, [neurons], and move the scaled ones to the front, in place.

    The side linear reads those first neurons, and adds (gain - 1) times their columns of down_proj.
    Multiplying the columns in down_proj itself would make them dominate every row's scale.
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


def set_neurons_aside(weights: Weights, experts: Experts, gains: Tensor) -> None:
    """Move the dominant neurons, whose `gains` exceed 1, out of their experts, in place."""
    (neurons,) = (gains > 1).nonzero(as_tuple=True)
    owners, columns = neurons // experts.inner_size, neurons % experts.inner_size
    gate, up, down = (weights[f"{name}.weight"] for name in (GATE, UP, DOWN))
    down = down.view(experts.count, -1, experts.inner_size)
    taken = (
        gate[neurons],
        up[neurons],
        one_hot(owners, experts.count).to(up),
        down[owners, :, columns],
    )
    *inputs, output = (pad(rows, (0, 0, 0, SIDE_NEURONS - len(neurons))) for rows in taken)
    weights |= {f"{name}.weight": rows for name, rows in zip(SIDE, inputs, strict=True)}
    weights[f"{DOWN}.side.weight"] = output.T.contiguous()
    gate[neurons] = up[neurons] = down[owners, :, columns] = 0
