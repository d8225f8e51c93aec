"""Finds a basis for the residual stream in which 4-bit weights quantize well.

The weights are several times larger along some directions of the stream than along others, and
these directions are similar in every layer. One rotation of all directions would quantize the small
weights as coarsely as the large ones. So the eigenvectors of the weights' second moments are sorted
by eigenvalue into groups ("bands"), and each band is rotated separately. A band is as wide as a
quantization block, so the weights that share a scale have similar magnitudes.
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
    """Return `outliers` with the banded basis, if the recipe and the model benefit from one."""
    spec = checkpoint.spec
    wanted = rotates_residual(spec, recipe) and is_coarse_gptq(recipe)
    has_bands = wanted and spec.hidden_size % _WIDTH == 0
    return replace(outliers, bands=_basis(checkpoint) if has_bands else None)


def _basis(checkpoint: Checkpoint) -> Tensor:
    """Return an orthogonal matrix, [C, C], whose rows are the new basis vectors."""
    directions = torch.linalg.eigh(_second_moments(checkpoint)).eigenvectors
    return rotate(directions.unflatten(1, (-1, _WIDTH))).flatten(1).T.contiguous()


def _second_moments(checkpoint: Checkpoint) -> Tensor:
    """Sum w^T w, [C, C], over the normalized rows w of every input projection."""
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
