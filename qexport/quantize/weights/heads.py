"""Rounds the queries' and keys' projections by what their errors do to attention.

GPTQ treats each row of a weight alone. But the rows of a head meet in one dot product, so an error
in one can be made up for in the others. This is the output side of YAQA (Tseng et al., 2025), with
the loss taken at the attention's output, which needs no pass through the later layers.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from qexport.config.rules import Format
from qexport.kernels.matmul import FastLinears, bf16_kernel
from qexport.model.decoder import Block
from qexport.model.sublayers.declarations import Sublayer
from qexport.quantize.weights.gptq import Hessian, round_gptq
from qexport.quantize.weights.rounding import QuantParams

_PASSES = 4  # a head's rows are rounded in so many groups; eight would gain a tenth more
_DAMPING = 0.1


def head_sensitivities(
    block: Block, sublayer: Sublayer, windows: Iterable[Sequence[Tensor]]
) -> dict[str, Tensor]:
    """Measure each head's [D, D] second moments of the gradient at q_proj's and k_proj's outputs.

    A window is the block's inputs. The gradient is that of a random direction of o_proj's output.
    """
    head_sizes, projected = sublayer.per_head_linears, []
    generator = torch.Generator().manual_seed(0)

    def keep(_: nn.Module, inputs: object, output: Tensor) -> Tensor:
        projected.append(output.requires_grad_())
        return output

    hooks = [block.get_submodule(name).register_forward_hook(keep) for name in head_sizes]
    kernel, backwards = (
        bf16_kernel(),
        block.get_parameter(f"{sublayer.output_projection}.weight").T,
    )
    sums = dict.fromkeys(head_sizes, torch.tensor(0.0))
    for hidden, *tensors in windows:
        direction = torch.randn(hidden.shape, generator=generator).to(hidden)
        with torch.enable_grad(), FastLinears(kernel):
            attended = block.inner(sublayer, hidden, tensors)[0]
        gradients = torch.autograd.grad(attended, projected, kernel(direction, backwards))
        projected.clear()
        for name, gradient in zip(head_sizes, gradients, strict=True):
            lengths = gradient.norm(dim=-1, keepdim=True)  # so that a few tokens do not decide
            alike = gradient / (lengths + 1e-3 * lengths.mean() + 1e-30)
            by_head = alike[0, 0].unflatten(1, (-1, head_sizes[name])).transpose(0, 1)
            sums[name] = sums[name] + by_head.mT @ by_head
    for hook in hooks:
        hook.remove()
    return sums


def round_heads(
    weight: Tensor, hessian: Hessian, form: Format, sensitivity: Tensor
) -> tuple[Tensor, QuantParams]:
    """Round as `round_gptq` does, each head's costliest rows first and the rest moved to suit."""
    heads, size, _ = sensitivity.shape
    diagonal = sensitivity.diagonal(dim1=1, dim2=2)
    damped = sensitivity + torch.diag_embed(
        _DAMPING * diagonal + (1e-6 * float(diagonal.mean()) or 1)
    )
    costs = diagonal * weight.square().mean(1).view(heads, size)
    order = costs.argsort(dim=1, descending=True, stable=True)
    damped = damped.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
    rows = order + size * torch.arange(heads, device=order.device)[:, None]
    wanted, scales, error = weight[rows], [], 0.0
    for start, stop in pairwise(sorted({size * n // _PASSES for n in range(_PASSES + 1)})):
        group, rest = slice(start, stop), slice(stop, size)
        rounded, grid = round_gptq(wanted[:, group].flatten(0, 1), hessian, form)
        rounded = rounded.view(heads, stop - start, -1)
        amends = torch.linalg.solve(damped[:, rest, rest], damped[:, rest, group])
        wanted[:, rest] += amends @ (wanted[:, group] - rounded)
        wanted[:, group] = rounded
        scales.append(grid.scales.view(heads, stop - start, -1))
        error += grid.error * (stop - start) / size
    back = rows.flatten().argsort()
    return wanted.flatten(0, 1)[back], QuantParams(
        form, torch.cat(scales, 1).flatten(0, 1)[back], error
    )
