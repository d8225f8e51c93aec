"""Declares an encoder's MLP: fc2(gelu(fc1(x))) or, with a gate, fc2(silu(gate(x)) * fc1(x))."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qexport.model.sublayers.declarations import Sublayer

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True, kw_only=True)
class EncoderMlp(Sublayer):
    name = module = "mlp"
    output_projection = "fc2"
    first_token_weights = (1.0, 1.0)

    inner_size: int
    gated: bool

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        widening = (self.inner_size, self.hidden_size)
        return ({"gate": widening} if self.gated else {}) | {"fc1": widening, "fc2": widening[::-1]}

    @property
    def ops(self) -> int:
        return 14 if self.gated else 10

    def inner(
        self, block: "nn.Module", x: "Tensor", tensors: Mapping[str, "Tensor"]
    ) -> tuple["Tensor", ...]:
        from qexport.model.sublayers.modules import gelu

        if not self.gated:
            return (gelu(block.get_submodule("fc1")(x)),)
        gate = block.get_submodule("gate")(x)
        return (gate * gate.sigmoid() * block.get_submodule("fc1")(x),)
