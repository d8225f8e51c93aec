"""Declares grouped-query attention (Ainslie et al., 2023) with RoPE and a KV cache.

Shapes: T is the number of new tokens, P the number of past tokens, H the number of KV heads, and D
the head dimension.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from qexport.model.sublayers.declarations import MASK_ENCODING, Axis, Carry, Sublayer, TensorSpec

if TYPE_CHECKING:
    from torch import Tensor, nn

    from qexport.model.sublayers.modules import Weights

GATE = "q_gate_proj"
_TABLE = (1 / 32767, 32768)  # the scale and zero point of RoPE's tables


@dataclass(frozen=True, kw_only=True)
class Attention(Sublayer):
    name, module = "attention", "self_attn"
    output_projection = "o_proj"
    first_token_weights = (12.0, 4.0)  # the first token's keys and values matter most

    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: Literal["each head", "all heads"] | None
    score_multiplier: float
    score_cap: float | None  # a score x becomes cap * tanh(x / cap)
    # the width of cos and sin, which concatenate the tables of all the model's RoPEs
    table_width: int
    rope_start: int | None  # where this layer's D / 2 columns start in them; None without RoPE
    rotary_pairs: int  # the channel pairs that rotate; in a partial RoPE the rest have angle 0
    rope_gain: float
    interleaved_rope: bool  # the checkpoint pairs neighbouring channels, not a head's two halves
    gated: bool = False  # the sigmoid of another projection multiplies the heads' outputs
    # if set, each head's values pass through a norm with no gain
    value_norm_eps: float | None = None
    kv_source_layer: int | None = None  # the earlier layer whose KV cache it shares

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        hidden, queries, keys = (
            self.hidden_size,
            self.heads * self.head_dim,
            self.kv_heads * self.head_dim,
        )
        return {
            "q_proj": (queries, hidden),
            **(
                dict.fromkeys(("k_proj", "v_proj"), (keys, hidden))
                if self.kv_source_layer is None
                else {}
            ),
            **({GATE: (queries, hidden)} if self.gated else {}),
            "o_proj": (hidden, queries),
        }

    def interleaved_rows(self, linear: str) -> list[int] | None:
        """List a linear's rows in a gated q_proj, which stores each head's query, then its gate."""
        if not self.gated or linear not in ("q_proj", GATE):
            return None
        rows = range(2 * self.heads * self.head_dim)
        return [row for row in rows if row // self.head_dim % 2 == (linear == GATE)]

    @property
    def _norms_values(self) -> bool:
        return self.value_norm_eps is not None and self.kv_source_layer is None

    @property
    def centres_keys(self) -> bool:
        """Tell whether a constant may be added to all keys.

        That shifts all of a query's scores equally, which softmax ignores but a soft cap does not.
        """
        return not self.score_cap and self.kv_source_layer is None

    @property
    def can_rotate_values(self) -> bool:
        """Tell whether o_proj can undo a change of the values' basis."""
        return not self.gated

    @property
    def per_head_linears(self) -> dict[str, int]:
        """Return the head size of q_proj and k_proj, unless a QK norm follows them.

        With a norm, quantizing by head is harmful: a row with a small gain appears free to change a
        lot, and then dominates the norm's denominator.
        """
        return {} if self.qk_norm else dict.fromkeys(("q_proj", "k_proj"), self.head_dim)

    @property
    def inner_norms(self) -> dict[str, int]:
        if self.qk_norm == "all heads":
            return {f"{side}_norm": self.linears[f"{side}_proj"][0] for side in "qk"}
        sides = "qk" if self.kv_source_layer is None else "q"
        return {f"{side}_norm": self.head_dim for side in sides} if self.qk_norm else {}

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        table = (1, 1, Axis.TOKENS, self.table_width)

        def cache(name: str, carry: Carry, slots: Axis, port: str) -> Iterator[TensorSpec]:
            for side, shape in (("key", (self.head_dim, slots)), ("value", (slots, self.head_dim))):
                fields = (
                    f"{name}_{side}",
                    (self.kv_heads, 1, *shape),
                    carry,
                    f"{{prefix}}{side}_{port}",
                )
                yield TensorSpec(*fields, output=side, kv_source_layer=self.kv_source_layer)

        return (
            TensorSpec(
                "mask", (1, 1, Axis.TOKENS, Axis.COLUMNS), Carry.STEP, "{mask}", "", MASK_ENCODING
            ),
            TensorSpec("cos", table, Carry.STEP, "position_ids_cos", "", _TABLE),
            TensorSpec("sin", table, Carry.STEP, "position_ids_sin", "", _TABLE),
            *cache("past", Carry.APPEND, Axis.PAST, "{layer}"),
            *(
                ()
                if self.kv_source_layer is None
                else cache("new", Carry.STEP, Axis.TOKENS, "{layer}_out")
            ),
        )

    @property
    def ops(self) -> int:
        return 37 + 4 * self.heads + 2 * self.kv_heads

    def modules(self, mix_keys: bool) -> dict[str, Any]:
        from torch import nn

        from qexport.model.sublayers.modules import GroupedAttention, Linear, Offset, Rotary

        return {
            "rotary": Rotary(),
            "v_norm": nn.RMSNorm(self.head_dim, self.value_norm_eps)
            if self._norms_values
            else nn.Identity(),
            # A Hadamard transform of Q and K preserves the scores, and spreads out the keys'
            # outliers for an 8-bit cache.
            "mix": Linear(self.head_dim, self.head_dim) if mix_keys else nn.Identity(),
            "key_offset": Offset(self.kv_heads, 1, self.head_dim)
            if mix_keys and self.centres_keys
            else nn.Identity(),
            "attention": GroupedAttention(capped=bool(self.score_cap)),
        }

    def inner(
        self, block: "nn.Module", x: "Tensor", tensors: Mapping[str, "Tensor"]
    ) -> tuple["Tensor", ...]:
        """Attend from `x`, [1, 1, T, C].

        Return the heads' outputs, [1, 1, T, heads * D], the new keys, [H, 1, D, T], and the new
        values, [H, 1, T, D].
        """
        rotary, mix, attend = map(block.get_submodule, ("rotary", "mix", "attention"))

        def with_rope(side: str) -> "Tensor":
            # The norms come before the transposes: after one, QAIRT 2.51 computes wrong keys.
            heads = self.project(block, side, x).permute(0, 2, 1, 3)  # [1, heads, T, D]
            rotated: Tensor = mix(heads if self.rope_start is None else rotary(heads, cos, sin))
            return rotated

        cos, sin = tensors["cos"], tensors["sin"]
        if self.rope_start is not None and self.table_width > self.head_dim // 2:
            pairs = slice(self.rope_start, self.rope_start + self.head_dim // 2)
            cos, sin = cos[..., pairs], sin[..., pairs]
        query = with_rope("q")
        if self.kv_source_layer is None:
            key = block.get_submodule("key_offset")(with_rope("k")).permute(1, 0, 3, 2)
            value = self.values(block, x).permute(2, 0, 1, 3)
        else:
            key, value = tensors["new_key"], tensors["new_value"]
        past = tensors["past_key"], tensors["past_value"]
        attended = attend(query, key, value, tensors["mask"], past)
        if self.gated:
            attended = attended * block.get_submodule(GATE)(x).sigmoid()
        return attended, key, value

    def project(self, block: "nn.Module", side: str, x: "Tensor") -> "Tensor":
        """Compute the queries ("q") or the keys ("k") as [1, T, heads, D], before RoPE."""
        y: Tensor = block.get_submodule(f"{side}_proj")(x)
        if self.qk_norm == "all heads":
            y = block.get_submodule(f"{side}_norm")(y)
        y = y.reshape(1, -1, self.heads if side == "q" else self.kv_heads, self.head_dim)
        return block.get_submodule(f"{side}_norm")(y) if self.qk_norm == "each head" else y

    def values(self, block: "nn.Module", x: "Tensor") -> "Tensor":
        """Compute the values, [1, T, H, D], from the normalized input, [1, 1, T, C]."""
        y = block.get_submodule("v_proj")(x).reshape(1, -1, self.kv_heads, self.head_dim)
        normed: Tensor = block.get_submodule("v_norm")(y)
        return normed

    def fold_constants(self, weights: "Weights") -> None:
        """Fold the score multiplier, RoPE's gain and the soft cap's divisor into Q and K."""
        if self.interleaved_rope or 2 * self.rotary_pairs < self.head_dim:
            self._pair_halves(weights)
        gain = weights["q_proj.weight"].new_ones(self.head_dim)
        if self._norms_values:
            weights["v_norm.weight"] = gain.clone()
        if self.rope_start is not None:
            gain.view(2, -1)[:, : self.rotary_pairs] = self.rope_gain
        self.scale_heads(weights, "q", gain * (self.score_multiplier / ((self.score_cap or 2) / 2)))
        self.scale_heads(weights, "k", gain)
        if self.score_cap:
            weights["attention.soft_cap.span"] = gain.new_tensor([2 * self.score_cap])

    def scale_heads(self, weights: "Weights", side: str, gain: "Tensor") -> None:
        """Multiply the queries ("q") or the keys ("k") by a gain of shape [D] or [heads, D]."""
        from qexport.model.sublayers.modules import by_output

        if side == "k" and self.kv_source_layer is not None:
            return
        if self.qk_norm:
            weights[f"{side}_norm.weight"].view(-1, self.head_dim).mul_(gain)
            return
        for tensor in map(weights.__getitem__, by_output(weights, f"{side}_proj")):
            tensor.view(len(tensor) // self.head_dim, self.head_dim, -1).mul_(gain[..., None])

    def _pair_halves(self, weights: "Weights") -> None:
        """Reorder each head's channels, so that the two channels of a RoPE pair are D / 2 apart.

        Queries and keys get the same permutation, so the scores are unchanged.
        """
        from qexport.model.sublayers.modules import by_output

        rotated, unrotated = (
            list(range(2 * self.rotary_pairs)),
            range(2 * self.rotary_pairs, self.head_dim),
        )
        if self.interleaved_rope:
            rotated = rotated[::2] + rotated[1::2]
        first, second = rotated[: self.rotary_pairs], rotated[self.rotary_pairs :]
        order = [*first, *unrotated[::2], *second, *unrotated[1::2]]
        norms = [f"{norm}.weight" for norm in self.inner_norms]
        for name in by_output(weights, "q_proj") + by_output(weights, "k_proj") + norms:
            weights[name] = weights[name].unflatten(0, (-1, self.head_dim))[:, order].flatten(0, 1)
