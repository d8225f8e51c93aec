"""Declares an encoder's attention: bidirectional, and with no cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from qexport.model.sublayers.declarations import MASK_ENCODING, Axis, Carry, Sublayer, TensorSpec

if TYPE_CHECKING:
    from torch import Tensor, nn

QKV = ("q_proj", "k_proj", "v_proj")


@dataclass(frozen=True, kw_only=True)
class EncoderAttention(Sublayer):
    name = module = "attention"
    output_projection = "o_proj"
    first_token_weights = (1.0, 1.0)

    heads: int
    takes_mask: bool = False  # as an input, since texts differ in length. The rest are for images.
    tokens: int = 0
    has_rope: bool = False  # with constant tables, since every token's position is known
    mask_rows: int = 0  # of its constant mask: 0 for none, 1 if all queries share it, or `tokens`

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        return dict.fromkeys((*QKV, "o_proj"), (self.hidden_size, self.hidden_size))

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        shape = (1, 1, Axis.TOKENS, Axis.TOKENS)
        return (TensorSpec("mask", shape, Carry.STEP, "", "", MASK_ENCODING),) * self.takes_mask

    @property
    def ops(self) -> int:
        return 12 + 6 * self.heads + 20 * self.has_rope

    def modules(self, mix_keys: bool) -> dict[str, Any]:
        from qexport.model.sublayers.modules import AttentionByHead

        size = self.hidden_size // self.heads
        return {
            "heads": AttentionByHead(self.heads, size, self.tokens, self.has_rope, self.mask_rows)
        }

    def inner(
        self, block: "nn.Module", x: "Tensor", tensors: Mapping[str, "Tensor"]
    ) -> tuple["Tensor", ...]:
        projected = (block.get_submodule(name)(x) for name in QKV)
        return (block.get_submodule("heads")(*projected, tensors.get("mask")),)
