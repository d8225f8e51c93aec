"""Declares LFM2's gated short convolution: out(c * conv(b * x))."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from qexport.model.sublayers.convolution import conv_state, split_taps
from qexport.model.sublayers.declarations import FRACTION, Carry, Constant, Sublayer, TensorSpec

if TYPE_CHECKING:
    from torch import Tensor, nn

    from qexport.model.sublayers.modules import Weights

LINEARS = ("b_proj", "c_proj", "x_proj", "out_proj")  # the checkpoint stacks the first three
# Genie supports a convolution state only together with a recurrent state, so the layer passes a
# dummy one through.
_UNUSED_STATE = TensorSpec(
    "unused_state", (1, 1, 1, 1), Carry.REPLACE, "recurrent_state_{layer}", "unused", FRACTION
)


@dataclass(frozen=True, kw_only=True)
class ShortConv(Sublayer):
    name = module = "conv"
    output_projection = "out_proj"

    kernel: int

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        return dict.fromkeys(LINEARS, (self.hidden_size, self.hidden_size))

    @property
    def constants(self) -> dict[str, Constant]:
        taps = {"conv.weight": Constant("conv.conv.weight", (self.hidden_size, 1, self.kernel))}
        bias = {"conv.bias": Constant("conv.conv.bias", (self.hidden_size,))}
        return taps | bias if self.biases else taps

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return conv_state(self.kernel, self.hidden_size), _UNUSED_STATE

    @property
    def ops(self) -> int:
        return 16 + 3 * self.kernel

    def modules(self, mix_keys: bool) -> dict[str, Any]:
        from qexport.model.sublayers.modules import CausalConv

        return {"conv": CausalConv(self.hidden_size, self.kernel, bool(self.biases))}

    def inner(
        self, block: "nn.Module", x: "Tensor", tensors: Mapping[str, "Tensor"]
    ) -> tuple["Tensor", ...]:
        b, c, projected = (block.get_submodule(name)(x) for name in self.input_projections)
        mixed, rows = block.get_submodule("conv")(tensors["past_rows"], b * projected)
        return c * mixed, rows, tensors["unused_state"].reshape(1, 1, 1, 1)

    def fold_constants(self, weights: "Weights") -> None:
        split_taps(weights)
