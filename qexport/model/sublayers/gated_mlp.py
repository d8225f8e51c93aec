"""Declares the gated MLP: down(activation(gate(x)) * up(x))."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qexport.model.sublayers.declarations import Neurons, Sublayer

if TYPE_CHECKING:
    from torch import Tensor, nn

ACTIVATIONS = ("silu", "gelu_pytorch_tanh")


@dataclass(frozen=True, kw_only=True)
class GatedMlp(Sublayer):
    name = module = "mlp"
    output_projection = "down_proj"
    neurons = Neurons("gate_proj", "up_proj", "down_proj")
    input_sensitivity = 3

    inner_size: int
    activation: str

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        widening = (self.inner_size, self.hidden_size)
        return {"gate_proj": widening, "up_proj": widening, "down_proj": widening[::-1]}

    @property
    def ops(self) -> int:
        return 14

    def inner(
        self, block: "nn.Module", x: "Tensor", tensors: Mapping[str, "Tensor"]
    ) -> tuple["Tensor", ...]:
        from torch.nn import functional

        gate = block.get_submodule("gate_proj")(x)
        if self.activation == "silu":
            gate = gate * gate.sigmoid()
        else:
            gate = functional.gelu(gate, approximate="tanh")
        return (gate * block.get_submodule("up_proj")(x),)
