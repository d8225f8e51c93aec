"""The static decoder: an embedding, a block and a head, in the form the NPU runs.

Activations are [1, 1, T, C]. T is the number of new tokens, P of past ones, H of KV heads, and D
is the head size. Every constant multiplier of a model is folded into its weights when they are
read, so none appears here.
"""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from qexport.model.spec import ModelSpec

Weights = dict[str, Tensor]
ModuleT = TypeVar("ModuleT", bound=nn.Module)

MASKED = -1e9  # in a mask, a token that may not be seen; one that may is 0


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """Softmax over the tokens whose mask is 0. Any negative mask hides a token, however small."""
    return scores.add(mask, alpha=-MASKED).softmax(-1)


# The NPU has this as one op, so it is one op to PT2E too, with no tensor inside to quantize.
torch.library.define("qexport::masked_softmax", "(Tensor scores, Tensor mask) -> Tensor")
torch.library.impl("qexport::masked_softmax", "default", masked_softmax)


class Linear(nn.Module):
    """A linear whose bias is an addition of its own.

    A fused bias is an int32 at the input's scale times the weights', which a large bias overflows
    at 16 bits.
    """

    def __init__(self, rows: int, columns: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, columns))
        self.bias = nn.Parameter(torch.empty(rows)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = functional.linear(x, self.weight)
        return y if self.bias is None else y + self.bias


class Rotary(nn.Module):
    """RoPE on [1, heads, T, D]; channels past the turned ones pass through."""

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        pairs = cos.shape[-1]
        rest = x.shape[-1] - 2 * pairs
        a, b, *kept = x.split([pairs, pairs, rest] if rest else [pairs, pairs], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, *kept], -1)


class Attention(nn.Module):
    """One attention for each KV head and its group of query heads, [1, group, T, D].

    So a group's scores share an encoding, and lowering is free to run its heads together or apart.
    """

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, past: tuple[Tensor, Tensor]
    ) -> Tensor:
        keys = [torch.cat(p, 3) for p in zip(_heads(past[0]), _heads(key), strict=True)]
        values = [torch.cat(p, 2) for p in zip(_heads(past[1]), _heads(value), strict=True)]
        _, heads, _, size = query.shape
        groups = torch.split_with_sizes(query, [heads // len(keys)] * len(keys), 1)
        # The registered op has no gradient, which the search for mixed precision needs.
        softmax = (
            torch.ops.qexport.masked_softmax if torch.compiler.is_exporting() else masked_softmax
        )
        attended = [softmax(group @ keys[n], mask) @ values[n] for n, group in enumerate(groups)]
        return torch.cat(attended, 1).permute(0, 2, 1, 3).reshape(1, 1, -1, heads * size)


def _heads(x: Tensor) -> tuple[Tensor, ...]:
    count = x.shape[0]
    return (x,) if count == 1 else torch.split_with_sizes(x, [1] * count, 0)


class Block(nn.Module):
    """A decoder layer. `rope` picks its part of the position tables; None has no positions."""

    def __init__(self, spec: ModelSpec, rope: int | None, mix_keys: bool = False) -> None:
        super().__init__()
        self.spec, self.rope = spec, rope

        def linear(name: str) -> Linear:
            return Linear(*spec.linear_shapes[name], bias=name in spec.biases)

        def norm(size: int, present: bool = True) -> nn.Module:
            return nn.RMSNorm(size, spec.rms_norm_eps) if present else nn.Identity()

        self.attention_norm = norm(spec.hidden_size)
        self.q_proj, self.k_proj = linear("q_proj"), linear("k_proj")
        self.v_proj, self.o_proj = linear("v_proj"), linear("o_proj")
        self.q_norm = norm(spec.head_dim, spec.family.qk_norm)
        self.k_norm = norm(spec.head_dim, spec.family.qk_norm)
        self.rotary = Rotary()
        # A Hadamard on Q and K leaves the scores alone and flattens the keys for an 8-bit cache.
        self.mix = Linear(spec.head_dim, spec.head_dim) if mix_keys else nn.Identity()
        self.attention = Attention()
        self.attention_out_norm = norm(spec.hidden_size, spec.family.post_norms)
        self.mlp_norm = norm(spec.hidden_size)
        self.gate_proj, self.up_proj = linear("gate_proj"), linear("up_proj")
        self.down_proj = linear("down_proj")
        self.mlp_out_norm = norm(spec.hidden_size, spec.family.post_norms)

    def forward(
        self,
        hidden: Tensor,  # [1, 1, T, C]
        mask: Tensor,  # [1, 1, T, P + T]
        cos: Tensor,  # [1, 1, T, pairs of every RoPE]
        sin: Tensor,
        past_key: Tensor,  # [H, 1, D, P]
        past_value: Tensor,  # [H, 1, P, D]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the new hidden state, and the keys and values of the new tokens alone."""
        attended, key, value = self.attend(hidden, mask, cos, sin, past_key, past_value)
        hidden = hidden + self.attention_out_norm(self.o_proj(attended))
        return hidden + self.mlp_out_norm(self.down_proj(self.expand(hidden))), key, value

    def attend(
        self,
        hidden: Tensor,
        mask: Tensor,
        cos: Tensor,
        sin: Tensor,
        past_key: Tensor,
        past_value: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The input of o_proj, with the new keys and values."""
        spec = self.spec
        x = self.attention_norm(hidden)
        # The norms come before the transposes: after one, QAIRT 2.51 computes wrong keys.
        query = self.q_norm(self._by_head(self.q_proj(x), spec.num_attention_heads))
        key = self.k_norm(self._by_head(self.k_proj(x), spec.num_key_value_heads))
        query, key = query.permute(0, 2, 1, 3), key.permute(0, 2, 1, 3)  # [1, heads, T, D]
        value = self._by_head(self.v_proj(x), spec.num_key_value_heads).permute(2, 0, 1, 3)
        if self.rope is not None:
            if len(spec.ropes) > 1:
                start, stop = self.rope * spec.rotary_pairs, (self.rope + 1) * spec.rotary_pairs
                cos, sin = cos[..., start:stop], sin[..., start:stop]
            query, key = self.rotary(query, cos, sin), self.rotary(key, cos, sin)
        query, key = self.mix(query), self.mix(key).permute(1, 0, 3, 2)
        return self.attention(query, key, value, mask, (past_key, past_value)), key, value

    def expand(self, hidden: Tensor) -> Tensor:
        """The input of down_proj."""
        x = self.mlp_norm(hidden)
        gate = self.gate_proj(x)
        if self.spec.hidden_act == "silu":
            gate = gate * gate.sigmoid()
        else:
            gate = functional.gelu(gate, approximate="tanh")
        expanded: Tensor = gate * self.up_proj(x)
        return expanded

    def _by_head(self, x: Tensor, heads: int) -> Tensor:
        return x.reshape(1, -1, heads, self.spec.head_dim)


class Embedding(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(spec.vocab_size, spec.hidden_size)

    def forward(self, input_ids: Tensor) -> tuple[Tensor]:
        return (self.embed_tokens(input_ids).reshape(1, 1, -1, self.embed_tokens.embedding_dim),)


class Head(nn.Module):
    """The last norm and the logits. It is run on one slice of the vocabulary at a time."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.lm_head = Linear(spec.vocab_size, spec.hidden_size)

    def forward(self, hidden: Tensor) -> tuple[Tensor]:
        return (self.lm_head(self.norm(hidden)),)


def with_weights(module: ModuleT, weights: Mapping[str, Tensor]) -> ModuleT:
    """Point a module's parameters at these tensors, without a copy and whatever their shapes."""
    for name, tensor in weights.items():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, nn.Parameter(tensor, requires_grad=False))
    return module


def float_block(spec: ModelSpec, layer: int, weights: Weights) -> Block:
    with torch.device("meta"):
        block = Block(spec, spec.layer_ropes[layer], mix_keys="mix.weight" in weights)
    return with_weights(block, weights)


def float_head(spec: ModelSpec, weights: Weights) -> Head:
    with torch.device("meta"):
        head = Head(spec)
    return with_weights(head, weights)
