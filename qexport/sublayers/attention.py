"""Declares grouped-query attention with RoPE and a KV cache.

T is the number of new tokens, P of past ones, H of KV heads, and D is the head size.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from qexport.sublayers.declarations import Axis, Carry, Sublayer, TensorSpec

if TYPE_CHECKING:
    from torch import Tensor, nn

    from qexport.sublayers.modules import Weights

GATE = "q_gate_proj"
# Only whether a mask is 0 matters, so its depth need not suit the scores.
_MASK, _TABLE = (100 / 65535, 65535), (1 / 32767, 32768)


@dataclass(frozen=True, kw_only=True)
class Attention(Sublayer):
    name, module = "attention", "self_attn"
    writer = "o_proj"

    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: Literal["each head", "all heads"] | None
    score_multiplier: float
    score_cap: float | None  # a score x becomes cap * tanh(x / cap)
    rope_tables: int  # which lie side by side in cos and sin, each half a head wide
    rope: int | None  # which of them this layer reads; None has no positions
    turned_pairs: int  # of a head's channels; a partial RoPE's table holds the others still
    rope_gain: float
    interleaved_rope: bool  # the checkpoint turns neighbouring channels, not a head's two halves
    gated: bool = False  # the sigmoid of another projection multiplies the heads' outputs

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        hidden, queries, keys = (
            self.hidden_size,
            self.heads * self.head_dim,
            self.kv_heads * self.head_dim,
        )
        return {
            "q_proj": (queries, hidden),
            "k_proj": (keys, hidden),
            "v_proj": (keys, hidden),
            **({GATE: (queries, hidden)} if self.gated else {}),
            "o_proj": (hidden, queries),
        }

    def interleaved_rows(self, linear: str) -> list[int] | None:
        """The checkpoint's q_proj gives each head its query, and then its gate."""
        if not self.gated or linear not in ("q_proj", GATE):
            return None
        rows = range(2 * self.heads * self.head_dim)
        return [row for row in rows if row // self.head_dim % 2 == (linear == GATE)]

    @property
    def turns_values(self) -> bool:
        """Tell whether o_proj can undo a change of the values' basis."""
        return not self.gated

    @property
    def inner_norms(self) -> dict[str, int]:
        if self.qk_norm == "all heads":
            return {f"{side}_norm": self.linears[f"{side}_proj"][0] for side in "qk"}
        return dict.fromkeys(("q_norm", "k_norm"), self.head_dim) if self.qk_norm else {}

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        table = (1, 1, Axis.TOKENS, self.head_dim // 2 * self.rope_tables)
        keys = (self.kv_heads, 1, self.head_dim, Axis.PAST)
        values = (self.kv_heads, 1, Axis.PAST, self.head_dim)
        return (
            TensorSpec("mask", (1, 1, Axis.TOKENS, Axis.COLUMNS), Carry.STEP, "{mask}", "", _MASK),
            TensorSpec("cos", table, Carry.STEP, "position_ids_cos", "", _TABLE),
            TensorSpec("sin", table, Carry.STEP, "position_ids_sin", "", _TABLE),
            TensorSpec("past_key", keys, Carry.APPEND, "{prefix}key_{layer}", "key"),
            TensorSpec("past_value", values, Carry.APPEND, "{prefix}value_{layer}", "value"),
        )

    @property
    def ops(self) -> int:
        return 36 + 4 * self.heads + 2 * self.kv_heads

    def modules(self, mix_keys: bool) -> dict[str, Any]:
        from torch import nn

        from qexport.sublayers.modules import GroupedAttention, Linear, Rotary

        return {
            "rotary": Rotary(),
            # A Hadamard on Q and K leaves the scores alone, and flattens the keys for 8 bits.
            "mix": Linear(self.head_dim, self.head_dim) if mix_keys else nn.Identity(),
            "attention": GroupedAttention(capped=bool(self.score_cap)),
        }

    def inner(
        self, block: "nn.Module", x: "Tensor", tensors: Mapping[str, "Tensor"]
    ) -> tuple["Tensor", ...]:
        rotary, mix, attend = map(block.get_submodule, ("rotary", "mix", "attention"))
        # The norms come before the transposes: after one, QAIRT 2.51 computes wrong keys.
        query, key = self.queries_and_keys(block, x)
        query, key = query.permute(0, 2, 1, 3), key.permute(0, 2, 1, 3)  # [1, heads, T, D]
        value = self.values(block, x).permute(2, 0, 1, 3)
        if self.rope is not None:
            cos, sin = tensors["cos"], tensors["sin"]
            if self.rope_tables > 1:
                start, stop = self.rope * self.head_dim // 2, (self.rope + 1) * self.head_dim // 2
                cos, sin = cos[..., start:stop], sin[..., start:stop]
            query, key = rotary(query, cos, sin), rotary(key, cos, sin)
        query, key = mix(query), mix(key).permute(1, 0, 3, 2)
        past = tensors["past_key"], tensors["past_value"]
        attended = attend(query, key, value, tensors["mask"], past)
        if self.gated:
            attended = attended * block.get_submodule(GATE)(x).sigmoid()
        return attended, key, value

    def queries_and_keys(self, block: "nn.Module", x: "Tensor") -> tuple["Tensor", "Tensor"]:
        """Compute both as [1, T, heads, D], before RoPE."""

        def project(side: str, heads: int) -> "Tensor":
            y: Tensor = block.get_submodule(f"{side}_proj")(x)
            if self.qk_norm == "all heads":
                y = block.get_submodule(f"{side}_norm")(y)
            y = y.reshape(1, -1, heads, self.head_dim)
            return block.get_submodule(f"{side}_norm")(y) if self.qk_norm == "each head" else y

        return project("q", self.heads), project("k", self.kv_heads)

    def values(self, block: "nn.Module", x: "Tensor") -> "Tensor":
        """Compute them as [1, T, H, D]."""
        y: Tensor = block.get_submodule("v_proj")(x)
        return y.reshape(1, -1, self.kv_heads, self.head_dim)

    def fold_constants(self, weights: "Weights") -> None:
        if self.interleaved_rope or 2 * self.turned_pairs < self.head_dim:
            self._pair_halves(weights)
        gain = weights["q_proj.weight"].new_ones(self.head_dim)
        if self.rope is not None:
            gain.view(2, -1)[:, : self.turned_pairs] = self.rope_gain
        self.scale_heads(weights, "q", gain * (self.score_multiplier / ((self.score_cap or 2) / 2)))
        self.scale_heads(weights, "k", gain)
        if self.score_cap:
            weights["attention.soft_cap.span"] = gain.new_tensor([2 * self.score_cap])

    def scale_heads(self, weights: "Weights", side: str, gain: "Tensor") -> None:
        """Multiply the queries ("q") or the keys ("k") by a gain of shape [D] or [heads, D]."""
        from qexport.sublayers.modules import by_output

        if self.qk_norm:
            weights[f"{side}_norm.weight"].view(-1, self.head_dim).mul_(gain)
            return
        for tensor in map(weights.__getitem__, by_output(weights, f"{side}_proj")):
            tensor.view(len(tensor) // self.head_dim, self.head_dim, -1).mul_(gain[..., None])

    def _pair_halves(self, weights: "Weights") -> None:
        """Reorder each head's channels, so that the pairs that RoPE turns lie half a head apart.
        Queries and keys move alike, which leaves the scores alone."""
        from qexport.sublayers.modules import by_output

        turned, still = (
            list(range(2 * self.turned_pairs)),
            range(2 * self.turned_pairs, self.head_dim),
        )
        if self.interleaved_rope:
            turned = turned[::2] + turned[1::2]
        first, second = turned[: self.turned_pairs], turned[self.turned_pairs :]
        order = [*first, *still[::2], *second, *still[1::2]]
        norms = [f"{norm}.weight" for norm in self.inner_norms]
        for name in by_output(weights, "q_proj") + by_output(weights, "k_proj") + norms:
            weights[name] = weights[name].unflatten(0, (-1, self.head_dim))[:, order].flatten(0, 1)
