"""The torch modules that sublayers are built from, written in the form that the NPU runs.

Activations are [1, 1, T, C]. T is the number of new tokens, P the number of past tokens, and D the
head dimension.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

Weights = dict[str, Tensor]

MASKED = -1e9  # the mask value of a hidden token; a visible token has 0
SIDE_NEURONS = 32  # a side linear reads this many leading inputs of its main linear
COMPANDER = "compander"  # its name in a block
_CHUNK_SCORES = 256  # rows of scores per chunk, across a group's heads; fewer add call overhead
_CHUNK_TOKENS = 128  # the minimum number of tokens per chunk


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """Take the softmax of `scores`, [1, heads, T, P + T], over the tokens whose mask is 0.

    `mask` broadcasts to the scores, and any negative value in it hides a token.
    """
    return scores.add(mask, alpha=-MASKED).softmax(-1)


# The NPU runs this as one op, so PT2E must see one op too, and quantize nothing inside it.
torch.library.define("qexport::masked_softmax", "(Tensor scores, Tensor mask) -> Tensor")
torch.library.impl("qexport::masked_softmax", "default", masked_softmax)


def _exportable_masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """Use the registered op only in an export. It has no gradient, which a Fisher pass needs."""
    softmax = torch.ops.qexport.masked_softmax if torch.compiler.is_exporting() else masked_softmax
    weights: Tensor = softmax(scores, mask)
    return weights


def gelu(x: Tensor) -> Tensor:
    """Compute the tanh approximation of GELU, which is within 0.0005 of the exact form.

    The NPU has a single op for both forms.
    """
    return functional.gelu(x, approximate="tanh")


def attend_in_chunks(
    attend: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    group: Tensor,  # [1, heads, T, D]
    keys: Tensor,  # [1, 1, D, P + T]
    values: Tensor,  # [1, 1, P + T, D]
    mask: Tensor,  # [1, 1, T, P + T]
) -> Tensor:
    """Call `attend` on one chunk of queries at a time, omitting the keys of later tokens.

    The causal mask hides those keys anyway. This saves up to half of the scores, and keeps the rest
    in the CPU's cache.
    """
    _, heads, tokens, _ = group.shape
    size, past = max(_CHUNK_SCORES // heads, _CHUNK_TOKENS), keys.shape[3] - tokens
    if tokens <= size or not group.is_cpu:
        return attend(group, keys, values, mask)
    chunks = []
    for start in range(0, tokens, size):
        rows, visible = slice(start, start + size), slice(past + start + size)
        inputs = (
            group[:, :, rows],
            keys[..., visible],
            values[:, :, visible],
            mask[:, :, rows, visible],
        )
        chunks.append(attend(*inputs))
    return torch.cat(chunks, 2)


class Linear(nn.Module):
    """A linear layer whose bias is a separate addition.

    A fused bias is an int32 whose scale is the input's scale times the weight's, and with 16-bit
    inputs a large bias overflows it.

    With a `rank`, the layer has LoRA parameters, which the device fills with the active adapter.
    With `side`, it has a narrow parallel linear with separate scales, for weights that are far
    larger than the rest (see quantize/weights/sink.py).
    """

    def __init__(
        self, rows: int, columns: int, bias: bool = False, rank: int = 0, side: bool = False
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, columns))
        self.bias = nn.Parameter(torch.empty(rows)) if bias else None
        self.side = Linear(rows, SIDE_NEURONS) if side else None
        self.rank = rank
        if rank:
            self.lora_a = nn.Parameter(torch.empty(1, 1, columns, rank))
            self.lora_b = nn.Parameter(torch.empty(1, 1, rank, rows))
            self.lora_strength = nn.Parameter(torch.empty(1))

    def forward(self, x: Tensor) -> Tensor:
        y = functional.linear(x, self.weight)
        if self.rank:
            y = y + (x @ self.lora_a * self.lora_strength) @ self.lora_b
        return self.with_side(x, y if self.bias is None else y + self.bias)

    def with_side(self, x: Tensor, y: Tensor) -> Tensor:
        """Add the side linear's output for `x`, [..., columns], to `y`, [..., rows]."""
        return y if self.side is None else y + self.side(x[..., :SIDE_NEURONS])


def by_output(weights: Weights, linear: str) -> list[str]:
    """List the names of a linear's tensors whose first axis is the output channel."""
    return [
        f"{linear}.{part}"
        for part in ("weight", "bias", "stacked_b", "side.weight")
        if f"{linear}.{part}" in weights
    ]


def by_input(weights: Weights, linear: str) -> list[str]:
    """List the names of a linear's tensors whose last axis is the input channel.

    `Checkpoint.layer` explains the stacked LoRA factors.
    """
    return [f"{linear}.{part}" for part in ("weight", "stacked_a") if f"{linear}.{part}" in weights]


class ScaledNorm(nn.Module):
    """The RMSNorm of a residual stream whose channels are stored divided by `scales`.

    The scales are restored by a first norm rather than by a multiplication, so that one very large
    token does not widen the range for all the others.
    """

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.size, self.eps = [size], eps
        self.scales = nn.Parameter(torch.empty(size))
        self.weight = nn.Parameter(torch.empty(size))

    def forward(self, x: Tensor) -> Tensor:
        restored = functional.rms_norm(x, self.size, self.scales, self.eps)
        return functional.rms_norm(restored, self.size, self.weight, self.eps)


class Gain(nn.Module):
    """Multiplies by a constant, either a scalar or one value per channel."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class Offset(nn.Module):
    """Adds a constant."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.empty(shape))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias


class Compander(nn.Module):
    """Scales only the tokens that are far above a threshold (see quantize/weights/compander.py)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.slope, self.to_knee, self.limit = Gain(1), Gain(1), nn.RMSNorm(size, eps=1.0)

    def forward(self, x: Tensor) -> Tensor:
        scaled: Tensor = self.slope(x) + self.limit(self.to_knee(x))
        return scaled


class SoftCap(nn.Module):
    """Computes cap * tanh(x / cap) as 2 cap * sigmoid(2 x / cap) - cap.

    This avoids tanh, which QAIRT 2.51 computes wrongly after a matmul with 16 rows. The factor 2 /
    cap is folded into the preceding weights. Softmax ignores a constant, so attention omits the
    subtraction.
    """

    def __init__(self, centred: bool) -> None:
        super().__init__()
        self.span = nn.Parameter(torch.empty(1))
        self.cap = nn.Parameter(torch.empty(1)) if centred else None

    def forward(self, x: Tensor) -> Tensor:
        y = x.sigmoid() * self.span
        return y if self.cap is None else y - self.cap


class CausalConv(nn.Module):
    """A causal depthwise convolution. The last tap multiplies the newest token."""

    def __init__(self, channels: int, kernel: int, bias: bool) -> None:
        super().__init__()
        self.kernel = kernel
        for number in range(kernel):
            self.register_parameter(f"tap{number}", nn.Parameter(torch.empty(channels)))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None

    def forward(self, past: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Convolve `x`, [1, 1, T, C], which follows `past`, [1, 1, kernel - 1, C].

        Return the result, [1, 1, T, C], and the concatenation of `past` and `x`.
        """
        rows, last = torch.cat([past, x], 2), self.kernel - 1
        y = x * self.get_parameter(f"tap{last}")
        for number in range(last):
            y = y + rows[:, :, number : number - last] * self.get_parameter(f"tap{number}")
        return y if self.bias is None else y + self.bias, rows


class Rotary(nn.Module):
    """Applies RoPE (Su et al., 2021) to [1, heads, T, D]. cos and sin are [..., D / 2]."""

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b = x.split([cos.shape[-1]] * 2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class GroupedAttention(nn.Module):
    """Computes attention separately for each KV head and its group of query heads.

    A group's scores therefore share one encoding, and lowering can run its heads together or apart.
    """

    def __init__(self, capped: bool) -> None:
        super().__init__()
        self.soft_cap = SoftCap(centred=False) if capped else nn.Identity()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, past: tuple[Tensor, Tensor]
    ) -> Tensor:
        """Return the heads' outputs, [1, 1, T, heads * D].

        `query` is [1, heads, T, D], `key` [H, 1, D, T] and `value` [H, 1, T, D], for H KV heads.
        `past` holds keys and values with P in place of T, and `mask` is [1, 1, T, P + T].
        """
        keys = [torch.cat(p, 3) for p in zip(_heads(past[0]), _heads(key), strict=True)]
        values = [torch.cat(p, 2) for p in zip(_heads(past[1]), _heads(value), strict=True)]
        _, heads, _, size = query.shape
        groups = torch.split_with_sizes(query, [heads // len(keys)] * len(keys), 1)
        attended = [
            attend_in_chunks(self._attend, *operands, mask)
            for operands in zip(groups, keys, values, strict=True)
        ]
        return torch.cat(attended, 1).permute(0, 2, 1, 3).reshape(1, 1, -1, heads * size)

    def _attend(self, group: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        return _exportable_masked_softmax(self.soft_cap(group @ keys), mask) @ values


class AttentionByHead(nn.Module):
    """Attends one head at a time, as all scores at once would overflow VTCM, the NPU's SRAM."""

    def __init__(self, heads: int, size: int, tokens: int, has_rope: bool, mask_rows: int) -> None:
        super().__init__()
        self.sizes = [size] * heads
        self.mask = nn.Parameter(torch.empty(1, 1, mask_rows, tokens)) if mask_rows else None
        self.rotary = Rotary() if has_rope else None
        if has_rope:
            self.cos, self.sin = (
                nn.Parameter(torch.empty(1, tokens, 1, size // 2)) for _ in range(2)
            )

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """The first three inputs and the result are [1, 1, T, heads x D]."""
        mask = self.mask if mask is None else mask
        by_head = (x.split(self.sizes, -1) for x in (self._rope(query), self._rope(key), value))
        attended = [
            _softmax(q @ k.permute(0, 1, 3, 2), mask) @ v for q, k, v in zip(*by_head, strict=True)
        ]
        return torch.cat(attended, -1)

    def _rope(self, x: Tensor) -> Tensor:
        if self.rotary is None:
            return x
        heads = x.reshape(1, -1, len(self.sizes), self.sizes[0])
        rotated: Tensor = self.rotary(heads, self.cos, self.sin)
        return rotated.reshape(x.shape)


def _softmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores.softmax(-1) if mask is None else _exportable_masked_softmax(scores, mask)


def _heads(x: Tensor) -> tuple[Tensor, ...]:
    count = x.shape[0]
    return (x,) if count == 1 else torch.split_with_sizes(x, [1] * count, 0)
