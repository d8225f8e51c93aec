"""Quantizes a mixture of experts with GPTQ, each expert on the tokens that were routed to it.

A token counts by its share, as its error does. Every expert also gets a small sample of all tokens,
which is all that one has if calibration never reached it.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from qexport.config.rules import Format
from qexport.kernels.matmul import bf16_linear
from qexport.kernels.parallel import map_parts
from qexport.model.sublayers.experts import DOWN, GATE, ROUTER, SHARED, UP, Experts
from qexport.model.sublayers.modules import Weights
from qexport.quantize.weights.gptq import Hessian, round_gptq
from qexport.quantize.weights.moments import Moments
from qexport.quantize.weights.rounding import QuantParams

_MOST_TOKENS = 4096  # of one expert; those with the largest shares are kept
_COMMON_TOKENS = 128


def round_experts_(
    experts: Experts, block: nn.Module, weights: Weights, formats: Mapping[str, Format], x: Tensor
) -> dict[str, QuantParams]:
    """Round the sublayer's linears in place, on its normed inputs, [T, C]."""
    shares = experts.shares(block, x[None, None])[0, 0]
    common = torch.linspace(0, len(x) - 1, _COMMON_TOKENS, device=x.device).long()
    common_share = x.new_full([_COMMON_TOKENS], float(shares.sum(1).mean()) / experts.chosen)

    def round_expert(expert: int) -> list[QuantParams]:
        own, tokens = shares[:, expert].topk(
            min(int(shares[:, expert].count_nonzero()), _MOST_TOKENS)
        )
        parts = [
            weights[f"{name}.weight"].chunk(experts.count)[expert] for name in (GATE, UP, DOWN)
        ]
        inputs = x[torch.cat([tokens, common])], torch.cat([own, common_share])[:, None]
        return _round_mlp_(parts, [formats[name] for name in (GATE, UP, DOWN)], *inputs)

    by_linear = zip(*map_parts(round_expert, range(experts.count), x.device), strict=True)
    grids = {
        name: QuantParams(
            formats[name],
            torch.cat([grid.scales for grid in each]),
            sum(grid.error for grid in each) / len(each),
        )
        for name, each in zip((GATE, UP, DOWN), by_linear, strict=True)
    }
    equal = x.new_ones(len(x), 1)
    if experts.shared_size:
        parts = [weights[f"{name}.weight"] for name in SHARED]
        rounded = _round_mlp_(parts, [formats[name] for name in SHARED], x, equal)
        grids |= dict(zip(SHARED, rounded, strict=True))
    (grids[ROUTER],) = _round_([weights[f"{ROUTER}.weight"]], [formats[ROUTER]], x, equal)
    return grids


def _round_mlp_(
    matrices: list[Tensor], formats: list[Format], x: Tensor, token_weights: Tensor
) -> list[QuantParams]:
    """Round gate, up and down. `x` is [T, C], and `token_weights` is [T, 1]."""
    grids = _round_(matrices[:2], formats[:2], x, token_weights)
    inner = silu(bf16_linear(x, matrices[0])) * bf16_linear(x, matrices[1])
    # A sink's neurons are hundreds of times the others', and would be all that the Hessian sees.
    sizes = (inner * token_weights).norm(dim=1, keepdim=True).clamp_(min=1e-20)
    limited = token_weights * (16 * sizes.median() / sizes).clamp_(max=1)
    return grids + _round_(matrices[2:], formats[2:], inner, limited)


def _round_(
    matrices: list[Tensor], formats: list[Format], x: Tensor, token_weights: Tensor
) -> list[QuantParams]:
    """Round linears that share an input. Those of one format go together, which is faster."""
    moments, grids = Moments(x.shape[1], x.device), {}
    moments.add(x[None, None], token_weights)
    for form in dict.fromkeys(formats):
        own = {n: matrix for n, matrix in enumerate(matrices) if formats[n] == form}
        hessian = Hessian.factor(moments.inputs(), len(x), form.block_size)
        rounded, grid = round_gptq(torch.cat(list(own.values())), hessian, form)
        for n, values, scales in zip(
            own, rounded.chunk(len(own)), grid.scales.chunk(len(own)), strict=True
        ):
            own[n].copy_(values)
            grids[n] = QuantParams(form, scales, grid.error)
    return [grids[n] for n in sorted(grids)]
