"""Reads a vision encoder's weights into the form that its blocks expect."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional

from qexport.model.rope import plain_frequencies
from qexport.model.sublayers.encoder_attention import QKV
from qexport.model.sublayers.modules import Weights
from qexport.model.vision import VisionSpec


def vision_weights(vision: VisionSpec, block: int, read: Callable[[str], Tensor]) -> Weights:
    """Read a block's weights, with `read` giving a tensor by the checkpoint's name."""
    weights = {ours: read(stored) for ours, stored, _ in vision.places(block)}
    if block == 0:
        return _stem(vision, weights)
    for name, (rows, _) in vision.linears(block).items():
        weights.setdefault(f"{name}.bias", weights[f"{name}.weight"].new_zeros(rows))
    if block <= vision.depth:
        return _layer(vision, block, weights)
    for norm in ("norm.bias", "wide_norm.bias"):
        _fold_bias(weights, norm, list(vision.linears(block))[:1])
    return weights


def _fold_bias(weights: Weights, bias: str, input_projections: Iterable[str]) -> None:
    if (shift := weights.pop(bias, None)) is None:
        return
    for name in input_projections:
        matrix = weights[f"{name}.weight"]
        weights[f"{name}.bias"] += matrix @ shift.repeat(matrix.shape[1] // len(shift))


def _places(vision: VisionSpec) -> Tensor:
    """Give the row and the column of each of Qwen's patches, [N, 2]."""
    across, merge = torch.arange(vision.grid), vision.shuffle
    grid = torch.cartesian_prod(across, across).view(-1, merge, vision.grid // merge, merge, 2)
    return grid.transpose(1, 2).reshape(-1, 2)


def _stem(vision: VisionSpec, stored: Weights) -> Weights:
    weights = {"patch.weight": stored["patch.weight"].flatten(1)}
    if "positions" not in stored:
        return weights
    listed, patches = stored["positions"].view(-1, vision.hidden_size), vision.grid**2
    if vision.stored_grid:
        image = listed.T.reshape(1, -1, vision.stored_grid, vision.stored_grid)
        resized = functional.interpolate(image, vision.grid, mode="bilinear", align_corners=True)
        rows, columns = _places(vision).T
        listed = resized[0][:, rows, columns].T
    positions = listed[-patches:] + stored["patch.bias"]
    if vision.has_class_token:  # attention ignores the order, so it may come after the patches
        first = stored["class_token"][0] + listed[:1]
        positions = torch.cat([positions, first.expand(vision.rows - patches, -1)])
    return weights | {"positions": positions.contiguous()}


def _layer(vision: VisionSpec, block: int, weights: Weights) -> Weights:
    for part in ("weight", "bias") if "qkv.weight" in weights else ():
        thirds = weights.pop(f"qkv.{part}").chunk(3)
        weights |= {
            f"{name}.{part}": third.clone() for name, third in zip(QKV, thirds, strict=True)
        }
    _fold_bias(weights, "attention_norm.bias", QKV)
    _fold_bias(weights, "mlp_norm.bias", ["fc1"])
    # attention weights sum to 1, so this bias passes through unchanged
    _fold_bias(weights, "v_proj.bias", ["o_proj"])
    like, size = weights["fc1.bias"], vision.hidden_size // vision.heads
    gains = {name: weights.pop(f"{name}_gain", None) for name in ("o_proj", "fc2")}
    for name, gain in (gains | {"q_proj": like.new_tensor([size**-0.5])}).items():
        if gain is not None:
            weights[f"{name}.weight"] *= gain[:, None]
            weights[f"{name}.bias"] *= gain
    if vision.rope_theta:  # half of the pairs encode the row, and half the column
        frequencies = torch.tensor(plain_frequencies(vision.rope_theta, size // 4))
        angles = (_places(vision)[..., None] * frequencies).view(1, vision.rows, 1, -1).to(like)
        weights |= {"heads.cos": angles.cos(), "heads.sin": angles.sin()}
    else:
        # it shifts all of a query's scores equally, which softmax ignores
        del weights["k_proj.bias"]
    if vision.has_class_token:
        weights["heads.mask"] = (
            -(torch.arange(vision.rows) > vision.grid**2).to(like).view(1, 1, 1, -1)
        )
    elif vision.window and block - 1 not in vision.full_layers:
        windows = _places(vision) // vision.window
        weights["heads.mask"] = -(windows[:, None] != windows).any(-1).to(like)[None, None]
    return weights
