"""Defines a tower's blocks, in the form that the NPU runs, and reads their weights.

Activations are [1, 1, N, C], for the N patches of one tile: in reading order or, for Qwen, a
token's patches together. Every bias of a norm, and every constant multiplier, is folded into a
linear when the weights are read.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from qexport.kernels.matmul import FastLinears, linear
from qexport.model.decoder import with_weights
from qexport.model.sublayers.modules import Linear, Rotary, masked_softmax
from qexport.model.tiling import ROWS, Tiles
from qexport.model.tower import TowerSpec
from qexport.model.tower_weights import tower_weights

_WIDE_NORM_EPS = 1e-5  # torch's default, which transformers leaves InternVL's at
_TILES_AT_ONCE = 16  # through each block, before the next is read

Features = dict[int, Tensor]  # [tokens, projectors, C], by the tile's key
TowerBlock = Callable[[Tensor], Any]  # whose first output is the next one's input


def patch_linear(pixels: Tensor, weight: Tensor, patch: int, blank_rows: int) -> Tensor:
    """Apply a linear to each patch of [1, 3, H, W], and then to some rows of blank patches."""
    padded = functional.pad(pixels, (0, 0, 0, blank_rows * patch))
    return functional.linear(functional.unfold(padded, patch, stride=patch).mT, weight)[None]


# The NPU has this as one convolution, so it is one op to PT2E too.
torch.library.define(
    "qexport::patch_linear", "(Tensor pixels, Tensor weight, int patch, int blank_rows) -> Tensor"
)
torch.library.impl("qexport::patch_linear", "default", patch_linear)


def _gelu(x: Tensor) -> Tensor:
    """The NPU has one GELU for the exact form and for this, which is within 0.0005 of it."""
    return functional.gelu(x, approximate="tanh")


def _norm(tower: TowerSpec, size: int, eps: float) -> nn.Module:
    return nn.RMSNorm(size, eps) if tower.family.rms_norms else nn.LayerNorm(size, eps, bias=False)


def _constant(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


class Stem(nn.Module):
    def __init__(self, tower: TowerSpec) -> None:
        super().__init__()
        self.tower, self.patch = tower, Linear(*tower.linears(0)["patch"])
        has_positions = "positions" in tower.family.stem
        self.positions = _constant(tower.rows, tower.hidden_size) if has_positions else None

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        if self.tower.tiling.patching:
            patches = self.patch(pixels.reshape(1, 1, *pixels.shape))
        else:
            sizes = self.tower.patch, int(self.tower.has_class_token)
            patches = torch.ops.qexport.patch_linear(pixels, self.patch.weight, *sizes)
        return (patches if self.positions is None else patches + self.positions,)


class Layer(nn.Module):
    """Attends one head at a time, since all the heads' scores would overflow VTCM."""

    def __init__(self, tower: TowerSpec, has_mask: bool) -> None:
        super().__init__()
        hidden, inner, rows = tower.hidden_size, tower.inner_size, tower.rows
        self.heads, self.size = tower.heads, hidden // tower.heads
        self.attention_norm, self.mlp_norm = (_norm(tower, hidden, tower.eps) for _ in range(2))
        self.q_proj, self.o_proj = (Linear(hidden, hidden, bias=True) for _ in range(2))
        self.k_proj = Linear(hidden, hidden, bias=bool(tower.rope_theta))
        self.v_proj = Linear(hidden, hidden)
        self.gate = Linear(inner, hidden, bias=True) if "gate" in tower.family.layer else None
        self.fc1, self.fc2 = Linear(inner, hidden, bias=True), Linear(hidden, inner, bias=True)
        # Negative for a blank patch after the class token, and for one in another window.
        self.mask = _constant(1, 1, rows if tower.window else 1, rows) if has_mask else None
        self.rotary = Rotary() if tower.rope_theta else None
        if self.rotary:
            self.cos, self.sin = (_constant(1, rows, 1, self.size // 2) for _ in range(2))

    def forward(self, hidden: Tensor) -> tuple[Tensor]:
        x = self.attention_norm(hidden)
        projected = self._turned(self.q_proj(x)), self._turned(self.k_proj(x)), self.v_proj(x)
        by_head = (own.split([self.size] * self.heads, -1) for own in projected)
        attended = [
            self._softmax(query @ key.permute(0, 1, 3, 2)) @ value
            for query, key, value in zip(*by_head, strict=True)
        ]
        hidden = hidden + self.o_proj(torch.cat(attended, -1))
        x = self.mlp_norm(hidden)
        if self.gate is None:
            return (hidden + self.fc2(_gelu(self.fc1(x))),)
        gate = self.gate(x)
        return (hidden + self.fc2(gate * gate.sigmoid() * self.fc1(x)),)

    def _turned(self, x: Tensor) -> Tensor:
        if self.rotary is None:
            return x
        turned: Tensor = self.rotary(x.reshape(1, -1, self.heads, self.size), self.cos, self.sin)
        return turned.reshape(x.shape)

    def _softmax(self, scores: Tensor) -> Tensor:
        if self.mask is None:
            return scores.softmax(-1)
        is_exporting = torch.compiler.is_exporting()
        softmax = torch.ops.qexport.masked_softmax if is_exporting else masked_softmax
        weights: Tensor = softmax(scores, self.mask)
        return weights


class Projector(nn.Module):
    """Joins each square of patches into one row, and takes that to the text's width."""

    def __init__(self, tower: TowerSpec, block: int) -> None:
        super().__init__()
        self.tower, parts, shapes = tower, tower.modules(block), tower.linears(block)
        self.wide = tower.hidden_size * tower.shuffle**2
        wide_eps = tower.eps if tower.tiling.patching else _WIDE_NORM_EPS
        self.norm = _norm(tower, tower.hidden_size, tower.eps) if "norm" in parts else nn.Identity()
        self.wide_norm = (
            _norm(tower, self.wide, wide_eps) if "wide_norm" in parts else nn.Identity()
        )
        self.inner = Linear(*shapes["inner"], bias=True) if "inner" in shapes else None
        self.out = Linear(*shapes["out"], bias=True)

    def forward(self, hidden: Tensor) -> tuple[Tensor]:
        tower, across = self.tower, self.tower.grid // self.tower.shuffle
        x = self.norm(hidden[:, :, : tower.grid**2] if tower.has_class_token else hidden)
        if not tower.tiling.patching:
            x = x.reshape(across, tower.shuffle, across, -1).permute(0, 2, 1, 3)
        x = self.wide_norm(x.reshape(1, 1, -1, self.wide))
        return (self.out(x if self.inner is None else _gelu(self.inner(x))),)


def tower_module(tower: TowerSpec, block: int) -> nn.Module:
    """Build a block without weights."""
    with torch.device("meta"):
        if block in tower.projectors:
            return Projector(tower, block)
        return Layer(tower, tower.has_mask(block)) if block else Stem(tower)


def float_block(tower: TowerSpec, block: int, read: Callable[[str], Tensor]) -> TowerBlock:
    module = with_weights(tower_module(tower, block), tower_weights(tower, block, read))

    def run(x: Tensor) -> Any:
        with FastLinears(linear):
            return module(x)

    return run


def float_blocks(tower: TowerSpec, read: Callable[[str], Tensor]) -> Iterator[TowerBlock]:
    return (float_block(tower, block, read) for block in tower.blocks)


def through_tower(
    tower: TowerSpec, blocks: Iterable[TowerBlock], pixels: list[Tensor]
) -> list[Tensor]:
    """Give each tile's features, from its pixels."""
    outputs, kept = {-1: pixels}, {*tower.projectors, *map(tower.source, tower.projectors)}
    for number, block in enumerate(blocks):
        outputs[number] = [block(x)[0] for x in outputs[tower.source(number)]]
        if number - 1 not in kept:
            del outputs[number - 1]
    by_tile = zip(*(outputs[number] for number in tower.projectors), strict=True)
    return [torch.stack(rows, 3)[0, 0] for rows in by_tile]


def tile_features(
    tower: TowerSpec,
    blocks: Callable[[], Iterable[TowerBlock]],
    tiles: Tiles,
    known: Mapping[int, Tensor],
    device: torch.device,
) -> Features:
    """Give the tiles' features. Only those that are not `known` go through the blocks."""
    found, new = {key: known[key] for key in tiles if key in known}, sorted(tiles.keys() - known)
    for start in range(0, len(new), _TILES_AT_ONCE):
        keys = new[start : start + _TILES_AT_ONCE]
        pixels = [torch.from_numpy(tower.tiling.pixels(tiles[key])).to(device) for key in keys]
        found |= zip(keys, through_tower(tower, blocks(), pixels), strict=True)
    return found


def with_features(
    ids: Tensor, embed: Callable[[Tensor], Tensor], features: Features, projector: int = 0
) -> Tensor:
    """Embed [T] ids as [1, 1, T, C]: text with `embed`, and a tile's rows from its features."""
    hidden, (rows,) = embed(ids.clamp(min=0)), torch.nonzero(ids < 0, as_tuple=True)
    if len(rows):
        places = (divmod(-1 - own, ROWS) for own in ids[rows].tolist())
        hidden[0, 0, rows] = torch.stack([features[key][row, projector] for key, row in places]).to(
            hidden
        )
    return hidden
