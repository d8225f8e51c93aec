"""Helpers for the causal depthwise convolution that the recurrent sublayers share."""

from typing import TYPE_CHECKING

from qexport.model.sublayers.declarations import Carry, TensorSpec

if TYPE_CHECKING:
    from qexport.model.sublayers.modules import Weights


def conv_state(kernel: int, channels: int) -> TensorSpec:
    """Declare a convolution's state: its last `kernel - 1` inputs, oldest first."""
    shape = (1, 1, kernel - 1, channels)
    return TensorSpec("past_rows", shape, Carry.SLIDE, "conv_state_{layer}", "conv_state")


def split_taps(weights: "Weights") -> None:
    """Turn a Conv1d's weight, [channels, 1, kernel], into the taps of a `CausalConv`."""
    for number, tap in enumerate(weights.pop("conv.weight")[:, 0].T):
        weights[f"conv.tap{number}"] = tap.contiguous()
