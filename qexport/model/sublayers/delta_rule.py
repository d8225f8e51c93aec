"""Computes the gated delta rule in torch. `lower/delta_rule.py` gives the formulas.

The NPU computes it in float16, so PT2E sees it as a single op and quantizes nothing inside it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from qexport.model.sublayers.delta_constants import CHUNK_TOKENS, L2_EPS


def delta_rule(
    query: Tensor,  # [1, 1, T, key heads x D]
    key: Tensor,
    value: Tensor,  # [1, 1, T, heads x D]
    step: Tensor,  # [1, 1, T, heads]: the state decays by exp(-rate * softplus(step))
    beta: Tensor,  # [1, 1, T, heads]: the write strength
    real: Tensor,  # [1, 1, T, 1]: 0 for padding
    state: Tensor,  # [1, heads, key size, value size]
    log_rates: Tensor,  # [heads]
    gain: Tensor,  # [value size]: the gain of the norm on each head's output
    sizes: Sequence[int],  # key heads, heads, key size, value size
    eps: float,
    state_type: torch.dtype = torch.float32,  # the state is rounded to this after each chunk
) -> tuple[Tensor, Tensor]:
    """Return the normalized outputs, [1, 1, T, heads * value size], and the new state."""
    key_heads, heads, key_size, value_size = sizes

    def unit_heads(x: Tensor) -> Tensor:
        x = x[0].unflatten(2, (key_heads, key_size)).transpose(1, 2)
        x = x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()
        return x if heads == key_heads else x.repeat_interleave(heads // key_heads, 1)

    log_decay = -log_rates.exp() * functional.softplus(step) * real
    rows = (
        unit_heads(query),
        unit_heads(key),
        value[0].unflatten(2, (heads, value_size)).transpose(1, 2),
        log_decay.transpose(1, 3),
        (beta * real).transpose(1, 3),
    )
    outputs = []
    for chunk in zip(*(x.split(CHUNK_TOKENS, 2) for x in rows), strict=True):
        output, state = _chunk(state, *chunk)
        state = state.to(state_type).to(output.dtype)
        outputs.append(output)
    normed = functional.rms_norm(torch.cat(outputs, 2).transpose(1, 2), [value_size], gain, eps)
    return normed.flatten(2)[None], state


def _chunk(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Process one chunk of tokens, and return its outputs and the new state.

    `query`, `key`, `value` and the outputs are [1, heads, T, D]. `log_decay` and `beta` are
    [1, heads, T, 1].
    """
    # In float64, since the difference of two running sums cancels most of their digits.
    since_start = log_decay.double().cumsum(2)
    # The bounds keep exp from overflowing above the diagonal, and from slow subnormal numbers.
    between = (since_start - since_start.mT).to(key.dtype).clamp(-30, 0).exp().tril()
    kept = since_start.to(key.dtype).clamp(min=-30).exp()
    updates = torch.linalg.solve_triangular(
        key @ key.mT * between * beta,
        (value - key @ state * kept) * beta,
        upper=False,
        unitriangular=True,
    )
    output = query @ state * kept + (query @ key.mT * between) @ updates
    return output, state * kept[:, :, -1:] + (key.mT * between[:, :, -1:]) @ updates


torch.library.define(
    "qexport::delta_rule",
    "(Tensor query, Tensor key, Tensor value, Tensor step, Tensor beta, Tensor real, Tensor state, "
    "Tensor log_rates, Tensor gain, int[] sizes, float eps) -> (Tensor, Tensor)",
)
torch.library.impl("qexport::delta_rule", "default", delta_rule)


class DeltaRule(nn.Module):
    def __init__(
        self, key_heads: int, heads: int, key_size: int, value_size: int, eps: float
    ) -> None:
        super().__init__()
        self.sizes, self.eps = [key_heads, heads, key_size, value_size], eps
        self.log_rates = nn.Parameter(torch.empty(heads))
        self.gain = nn.Parameter(torch.empty(value_size))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        # The registered op has no gradient, which the search for mixed precision needs.
        rule: Any = torch.ops.qexport.delta_rule if torch.compiler.is_exporting() else delta_rule
        output, state = rule(*inputs, self.log_rates, self.gain, self.sizes, self.eps)
        return output, state
