"""Finds a basis for the residual stream in which 4-bit weights round well.

The linears weigh some directions of the stream several times as much as others, much alike in every
layer. One rotation of them all would round the small weights as coarsely as the large ones. So the
directions are sorted by the weights' magnitude into bands, which are rotated separately.
A band is as wide as a block of weights, whose scale then suits all of it.
"""

from dataclasses import replace

import torch
from torch import Tensor

from qexport.checkpoint.reader import Checkpoint
from qexport.config.recipe import Recipe
from qexport.quantize.weights.moments import Moments
from qexport.quantize.weights.outliers import Outliers
from qexport.quantize.weights.rotation import is_coarse_gptq, rotate, rotates_residual

_WIDTH = 32


def with_bands(outliers: Outliers, checkpoint: Checkpoint, recipe: Recipe) -> Outliers:
    """Add the basis to what the scan found, if the recipe and the model have a use for one."""
    spec = checkpoint.spec
    wanted = rotates_residual(spec, recipe) and is_coarse_gptq(recipe)
    has_bands = wanted and spec.hidden_size % _WIDTH == 0
    return replace(outliers, bands=_basis(checkpoint) if has_bands else None)


def _basis(checkpoint: Checkpoint) -> Tensor:
    """Give an orthogonal matrix, whose rows are the new channels."""
    directions = torch.linalg.eigh(_second_moments(checkpoint)).eigenvectors
    return rotate(directions.unflatten(1, (-1, _WIDTH))).flatten(1).T.contiguous()


def _second_moments(checkpoint: Checkpoint) -> Tensor:
    """Sum the second moments of the rows of all linears that read the stream."""
    moments = Moments(checkpoint.spec.hidden_size, checkpoint.device)
    for layer, kind in enumerate(checkpoint.spec.layer_kinds):
        weights = checkpoint.layer(layer)
        for sublayer in kind.sublayers:
            share = sublayer.input_sensitivity / len(sublayer.input_projections)
            for projection in sublayer.input_projections:
                rows = weights[f"{projection}.weight"].mul_(weights[f"{sublayer.norm}.weight"])
                lengths = rows.norm(dim=1, keepdim=True).clamp_(min=1e-20)
                moments.add(rows[None, None], (share / len(rows)) ** 0.5 / lengths)
    return moments.inputs()
