"""Rounds 8-bit weights so that their errors cancel on the inputs that matter most.

About half of a linear's input is its mean, so round-to-nearest gives each output a bias that is the
same for every token. An attention sink's input is also constant, and every token attends to the
result. This is GPTQ (Frantar et al., 2022) with the Hessian I + V^T V, where the few rows of V are
those constant inputs. It needs no other statistics, and can round many columns at once.
"""

import torch
from torch import Tensor

from qexport.config.rules import Format
from qexport.quantize.weights.rounding import QuantParams, covering_scale, limits

# The weights of an error on the first token and on the mean, relative to an ordinary token's.
_FIRST_TOKEN_WEIGHT, _MEAN_WEIGHT = 10.0, 4.0
_RUN_SHARE, _SHORTEST_RUN = 3, 8  # a run takes a third of the columns that are left
_CHUNK = 1 << 19  # weights at a time, which stay in the processor's cache


def constant_inputs(inputs: Tensor) -> Tensor:
    """Give V, [2, C], from a linear's inputs at the start of a conversation, [T, C]."""
    first, others = inputs[0], inputs[1:] if len(inputs) > 1 else inputs
    first = first / first.square().mean().sqrt().clamp(min=1e-20)
    others = others / others.square().mean(1, keepdim=True).sqrt().clamp(min=1e-20)
    return torch.stack([_FIRST_TOKEN_WEIGHT**0.5 * first, _MEAN_WEIGHT**0.5 * others.mean(0)])


def round_unbiased_(weight: Tensor, form: Format, constants: Tensor) -> QuantParams:
    """Quantize and dequantize `weight`, [rows, C], in place. `constants` is V, [k, C].

    Each run of columns is first shifted by its share of the least change that undoes the errors so
    far on V: -errors (I + R R^T)^-1 R, where R is V without the columns that are already rounded.
    """
    runs, (low, high) = _runs(weight.shape[1]), limits(form.bits)
    identity = torch.eye(len(constants), device=weight.device)
    shares = [
        torch.linalg.solve(
            identity + (rest := constants[:, run.start :]) @ rest.T, constants[:, run]
        )
        for run in runs
    ]
    scales, noise, signal = covering_scale(weight, form.bits)[:, None], 0.0, 0.0
    size = max(_CHUNK // weight.shape[1], 1)
    for rows, scale in zip(weight.split(size), scales.split(size), strict=True):
        steps, errors = rows / scale, rows.new_zeros(len(rows), len(constants))
        for run, share in zip(runs, shares, strict=True):
            rounded = steps[:, run].addmm(errors, share, alpha=-1).round_().clamp_(low, high)
            errors.addmm_(rounded - steps[:, run], constants[:, run].T)
            steps[:, run] = rounded
        signal += float(rows.norm()) ** 2
        noise += float(rows.sub_(steps.mul_(scale)).norm()) ** 2
        rows.copy_(steps)
    return QuantParams(form, scales, noise / (signal or 1))


def _runs(columns: int) -> list[slice]:
    runs, start = [], 0
    while start < columns:
        runs.append(slice(start, start + max((columns - start) // _RUN_SHARE, _SHORTEST_RUN)))
        start = runs[-1].stop
    return runs
