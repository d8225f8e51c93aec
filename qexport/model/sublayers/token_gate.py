"""Declares how Gemma 4 uses its per-layer embeddings: projection(gelu(gate(x)) * embedding)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qexport.model.sublayers.declarations import (
    TOKEN_INPUT,
    Axis,
    Carry,
    Constant,
    Sublayer,
    TensorSpec,
)

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True, kw_only=True)
class TokenGate(Sublayer):
    name, module = "per_layer", ""
    output_projection = "per_layer_projection"
    scales_stream = True

    size: int

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        narrowing = (self.size, self.hidden_size)
        return {"per_layer_input_gate": narrowing, self.output_projection: narrowing[::-1]}

    @property
    def constants(self) -> dict[str, Constant]:
        return {f"{self.stream_gain}.weight": Constant("layer_scalar", (1,))}

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        shape = (1, 1, Axis.TOKENS, self.size)
        return (TensorSpec(TOKEN_INPUT, shape, Carry.STEP, "per_layer_inputs"),)

    @property
    def ops(self) -> int:
        return 14

    def inner(
        self, block: "nn.Module", x: "Tensor", tensors: Mapping[str, "Tensor"]
    ) -> tuple["Tensor", ...]:
        from torch.nn import functional

        gate = functional.gelu(block.get_submodule("per_layer_input_gate")(x), approximate="tanh")
        return (gate * tensors[TOKEN_INPUT],)
