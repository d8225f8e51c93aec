"""Defines a vision encoder's blocks, in the form that the NPU runs.

Activations are [1, 1, N, C], for the N patches of one tile. The patches are in row-major order,
except in Qwen, where those that merge into one token are adjacent. Every norm bias and every
constant multiplier is folded into a linear when the weights are read.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from qexport.model.decoder import Block
from qexport.model.network import BlockKind, BlockSpec
from qexport.model.sublayers.modules import Linear, gelu
from qexport.model.tiling import ROWS
from qexport.model.vision import VisionSpec

_WIDE_NORM_EPS = 1e-5  # torch's default, which transformers leaves InternVL's at

Features = dict[int, Tensor]  # [tokens, projectors, C], by the tile's key


def patch_linear(pixels: Tensor, weight: Tensor, patch: int, blank_rows: int) -> Tensor:
    """Apply a linear to each patch of [1, 3, H, W], and then to some rows of blank patches."""
    padded = functional.pad(pixels, (0, 0, 0, blank_rows * patch))
    return functional.linear(functional.unfold(padded, patch, stride=patch).mT, weight)[None]


# The NPU has this as one convolution, so it is one op to PT2E too.
torch.library.define(
    "qexport::patch_linear", "(Tensor pixels, Tensor weight, int patch, int blank_rows) -> Tensor"
)
torch.library.impl("qexport::patch_linear", "default", patch_linear)


def _norm(vision: VisionSpec, size: int, eps: float) -> nn.Module:
    return nn.RMSNorm(size, eps) if vision.family.rms_norms else nn.LayerNorm(size, eps, bias=False)


class Stem(nn.Module):
    def __init__(self, vision: VisionSpec) -> None:
        super().__init__()
        self.vision, self.patch = vision, Linear(*vision.linears(0)["patch"])
        has_positions = "positions" in vision.family.stem
        self.positions = (
            nn.Parameter(torch.empty(vision.rows, vision.hidden_size)) if has_positions else None
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        if self.vision.tiling.patching:
            patches = self.patch(pixels.reshape(1, 1, *pixels.shape))
        else:
            sizes = self.vision.patch, int(self.vision.has_class_token)
            patches = torch.ops.qexport.patch_linear(pixels, self.patch.weight, *sizes)
        return (patches if self.positions is None else patches + self.positions,)


class Projector(nn.Module):
    """Joins each square of patches into one row, and takes that to the text's width."""

    def __init__(self, vision: VisionSpec, block: int) -> None:
        super().__init__()
        self.vision, parts, shapes = vision, vision.modules(block), vision.linears(block)
        self.wide = vision.hidden_size * vision.shuffle**2
        wide_eps = vision.norm_eps if vision.tiling.patching else _WIDE_NORM_EPS
        self.norm = (
            _norm(vision, vision.hidden_size, vision.norm_eps) if "norm" in parts else nn.Identity()
        )
        self.wide_norm = (
            _norm(vision, self.wide, wide_eps) if "wide_norm" in parts else nn.Identity()
        )
        self.inner = Linear(*shapes["inner"], bias=True) if "inner" in shapes else None
        self.out = Linear(*shapes["out"], bias=True)

    def forward(self, hidden: Tensor) -> tuple[Tensor]:
        vision, across = self.vision, self.vision.grid // self.vision.shuffle
        x = self.norm(hidden[:, :, : vision.grid**2] if vision.has_class_token else hidden)
        if not vision.tiling.patching:
            x = x.reshape(across, vision.shuffle, across, -1).permute(0, 2, 1, 3)
        x = self.wide_norm(x.reshape(1, 1, -1, self.wide))
        return (self.out(x if self.inner is None else gelu(self.inner(x))),)


def vision_module(vision: VisionSpec, block: BlockSpec) -> nn.Module:
    """Build a block without weights."""
    with torch.device("meta"):
        if block.layer is not None:
            return Block(vision, vision.layer_kinds[block.layer])
        return Projector(vision, block.index) if block.kind is BlockKind.HEAD else Stem(vision)


def with_features(
    ids: Tensor, embed: Callable[[Tensor], Tensor], features: Features, projector: int = 0
) -> Tensor:
    """Embed [T] ids as [1, 1, T, C]: text with `embed`, and a tile's rows from its features."""
    hidden, (rows,) = embed(ids.clamp(min=0)), torch.nonzero(ids < 0, as_tuple=True)
    if len(rows):
        places = (divmod(-1 - token, ROWS) for token in ids[rows].tolist())
        hidden[0, 0, rows] = torch.stack([features[key][row, projector] for key, row in places]).to(
            hidden
        )
    return hidden
