"""Reads a tower's weights into the form that its blocks expect."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional

from qexport.model.rope import plain_frequencies
from qexport.model.sublayers.modules import Weights
from qexport.model.tower import QKV, TowerSpec


def tower_weights(tower: TowerSpec, block: int, read: Callable[[str], Tensor]) -> Weights:
    """Read a block's weights, with `read` giving a tensor by the checkpoint's name."""
    weights = {ours: read(stored) for ours, stored, _ in tower.places(block)}
    if block == 0:
        return _stem(tower, weights)
    for name, (rows, _) in tower.linears(block).items():
        weights.setdefault(f"{name}.bias", weights[f"{name}.weight"].new_zeros(rows))
    if block not in tower.projectors:
        return _layer(tower, block, weights)
    for norm in ("norm.bias", "wide_norm.bias"):
        _fold_bias(weights, norm, list(tower.linears(block))[:1])
    return weights


def _fold_bias(weights: Weights, bias: str, input_projections: Iterable[str]) -> None:
    if (shift := weights.pop(bias, None)) is None:
        return
    for name in input_projections:
        matrix = weights[f"{name}.weight"]
        weights[f"{name}.bias"] += matrix @ shift.repeat(matrix.shape[1] // len(shift))


def _places(tower: TowerSpec) -> Tensor:
    """Give the row and the column of each of Qwen's patches, [N, 2]."""
    across, merge = torch.arange(tower.grid), tower.shuffle
    grid = torch.cartesian_prod(across, across).view(-1, merge, tower.grid // merge, merge, 2)
    return grid.transpose(1, 2).reshape(-1, 2)


def _stem(tower: TowerSpec, stored: Weights) -> Weights:
    weights = {"patch.weight": stored["patch.weight"].flatten(1)}
    if "positions" not in stored:
        return weights
    listed, patches = stored["positions"].view(-1, tower.hidden_size), tower.grid**2
    if tower.stored_grid:
        image = listed.T.reshape(1, -1, tower.stored_grid, tower.stored_grid)
        resized = functional.interpolate(image, tower.grid, mode="bilinear", align_corners=True)
        rows, columns = _places(tower).T
        listed = resized[0][:, rows, columns].T
    positions = listed[-patches:] + stored["patch.bias"]
    if tower.has_class_token:  # attention ignores the order, so it may come after the patches
        first = stored["class_token"][0] + listed[:1]
        positions = torch.cat([positions, first.expand(tower.rows - patches, -1)])
    return weights | {"positions": positions.contiguous()}


def _layer(tower: TowerSpec, block: int, weights: Weights) -> Weights:
    for part in ("weight", "bias") if "qkv.weight" in weights else ():
        thirds = weights.pop(f"qkv.{part}").chunk(3)
        weights |= {f"{name}.{part}": own.clone() for name, own in zip(QKV, thirds, strict=True)}
    _fold_bias(weights, "attention_norm.bias", QKV)
    _fold_bias(weights, "mlp_norm.bias", ["fc1"])
    _fold_bias(weights, "v_proj.bias", ["o_proj"])  # the weights of a query's values add up to 1
    like, size = weights["fc1.bias"], tower.hidden_size // tower.heads
    gains = {name: weights.pop(f"{name}_gain", None) for name in ("o_proj", "fc2")}
    for name, gain in (gains | {"q_proj": like.new_tensor([size**-0.5])}).items():
        if gain is not None:
            weights[f"{name}.weight"] *= gain[:, None]
            weights[f"{name}.bias"] *= gain
    if tower.rope_theta:  # half of the pairs turn with the row, and half with the column
        frequencies = torch.tensor(plain_frequencies(tower.rope_theta, size // 4))
        angles = (_places(tower)[..., None] * frequencies).view(1, tower.rows, 1, -1).to(like)
        weights |= {"cos": angles.cos(), "sin": angles.sin()}
    else:
        del weights["k_proj.bias"]  # it moves all of a query's scores alike
    if tower.has_class_token:
        weights["mask"] = -(torch.arange(tower.rows) > tower.grid**2).to(like).view(1, 1, 1, -1)
    elif tower.has_mask(block):
        windows = _places(tower) // tower.window
        weights["mask"] = -(windows[:, None] != windows).any(-1).to(like)[None, None]
    return weights
