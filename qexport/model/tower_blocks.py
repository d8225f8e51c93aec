"""Defines a tower's blocks, in the form that the NPU runs, and reads their weights.

Activations are [1, 1, N, C], for the N patches of one tile in reading order. Every bias of a norm,
and every constant multiplier, is folded into a linear when the weights are read.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from qexport.model.decoder import with_weights
from qexport.model.products import FastLinears, linear
from qexport.model.tiling import ROWS, Tiles
from qexport.model.tower import LAYER_LINEARS, TowerSpec
from qexport.sublayers.modules import Linear, Weights, masked_softmax

_WIDE_NORM_EPS = 1e-5  # torch's default, which transformers leaves it at
_TILES_AT_ONCE = 16  # through each block, before the next is read

Features = dict[int, Tensor]  # [tokens, C], by the tile's key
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


class Stem(nn.Module):
    def __init__(self, tower: TowerSpec) -> None:
        super().__init__()
        self.sizes = tower.patch, int(tower.has_class_token)
        self.patch = Linear(*tower.linears(0)["patch"])
        self.positions = nn.Parameter(torch.empty(tower.rows, tower.hidden_size))

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        patches = torch.ops.qexport.patch_linear(pixels, self.patch.weight, *self.sizes)
        return (patches + self.positions,)


class Layer(nn.Module):
    """Attends one head at a time, since all the heads' scores would overflow VTCM."""

    def __init__(self, tower: TowerSpec) -> None:
        super().__init__()
        self.head_sizes = [tower.hidden_size // tower.heads] * tower.heads
        self.attention_norm = nn.LayerNorm(tower.hidden_size, tower.eps, bias=False)
        self.mlp_norm = nn.LayerNorm(tower.hidden_size, tower.eps, bias=False)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj, self.fc1, self.fc2 = (
            Linear(*shape, bias=name not in ("k_proj", "v_proj"))
            for name, shape in tower.linears(1).items()
        )
        # Negative for the blank patches after the class token.
        self.mask = (
            nn.Parameter(torch.empty(1, 1, 1, tower.rows)) if tower.has_class_token else None
        )

    def forward(self, hidden: Tensor) -> tuple[Tensor]:
        x = self.attention_norm(hidden)
        queries, keys, values = (
            project(x).split(self.head_sizes, -1)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        attended = [
            self._softmax(query @ key.permute(0, 1, 3, 2)) @ value
            for query, key, value in zip(queries, keys, values, strict=True)
        ]
        hidden = hidden + self.o_proj(torch.cat(attended, -1))
        return (hidden + self.fc2(_gelu(self.fc1(self.mlp_norm(hidden)))),)

    def _softmax(self, scores: Tensor) -> Tensor:
        if self.mask is None:
            return scores.softmax(-1)
        is_exporting = torch.compiler.is_exporting()
        softmax = torch.ops.qexport.masked_softmax if is_exporting else masked_softmax
        weights: Tensor = softmax(scores, self.mask)
        return weights


class Projector(nn.Module):
    """Joins each square of patches into one row, and takes that to the text's width."""

    def __init__(self, tower: TowerSpec) -> None:
        super().__init__()
        self.tower, parts, shapes = tower, tower.family.projector, tower.linears(tower.layers + 1)
        self.wide = wide = tower.hidden_size * tower.shuffle**2

        def norm(name: str, size: int, eps: float) -> nn.Module:
            return nn.LayerNorm(size, eps, bias=False) if name in parts else nn.Identity()

        self.norm = norm("norm", tower.hidden_size, tower.eps)
        self.wide_norm = norm("wide_norm", wide, _WIDE_NORM_EPS)
        self.inner = Linear(*shapes["inner"], bias=True) if "inner" in shapes else None
        self.out = Linear(*shapes["out"], bias=True)

    def forward(self, hidden: Tensor) -> tuple[Tensor]:
        tower, across = self.tower, self.tower.grid // self.tower.shuffle
        x = self.norm(hidden[:, :, : tower.grid**2] if tower.has_class_token else hidden)
        x = x.reshape(across, tower.shuffle, across, -1).permute(0, 2, 1, 3)
        x = self.wide_norm(x.reshape(1, 1, -1, self.wide))
        return (self.out(x if self.inner is None else _gelu(self.inner(x))),)


def tower_module(tower: TowerSpec, block: int) -> nn.Module:
    """Build a block without weights."""
    with torch.device("meta"):
        return (Stem if block == 0 else Layer if block <= tower.layers else Projector)(tower)


def tower_weights(tower: TowerSpec, block: int, read: Callable[[str], Tensor]) -> Weights:
    """Read a block's weights, with `read` giving a tensor by the checkpoint's name."""
    weights = {ours: read(stored) for ours, stored, _ in tower.places(block)}
    if block == 0:
        return _stem_weights(tower, weights)
    for name, (rows, _) in tower.linears(block).items():
        weights.setdefault(f"{name}.bias", weights[f"{name}.weight"].new_zeros(rows))
    if block <= tower.layers:
        return _layer_weights(tower, weights)
    for norm in weights.keys() & {"norm.bias", "wide_norm.bias"}:
        _fold_bias(weights, norm, list(tower.linears(block))[:1])
    return weights


def _fold_bias(weights: Weights, bias: str, readers: Iterable[str]) -> None:
    shift = weights.pop(bias)
    for name in readers:
        matrix = weights[f"{name}.weight"]
        weights[f"{name}.bias"] += matrix @ shift.repeat(matrix.shape[1] // len(shift))


def _stem_weights(tower: TowerSpec, stored: Weights) -> Weights:
    """Attention ignores the order of its tokens, so a class token may come after the patches."""
    listed, patches = stored["positions"].view(-1, tower.hidden_size), tower.grid**2
    positions = listed[-patches:] + stored["patch.bias"]
    if tower.has_class_token:
        first = stored["class_token"][0] + listed[:1]
        positions = torch.cat([positions, first.expand(tower.rows - patches, -1)])
    return {"patch.weight": stored["patch.weight"].flatten(1), "positions": positions}


def _layer_weights(tower: TowerSpec, weights: Weights) -> Weights:
    _fold_bias(weights, "attention_norm.bias", LAYER_LINEARS[:3])
    _fold_bias(weights, "mlp_norm.bias", ["fc1"])
    # A bias on the keys moves all of a query's scores alike, and one on the values its result.
    del weights["k_proj.bias"]
    _fold_bias(weights, "v_proj.bias", ["o_proj"])
    gains = {name: weights.pop(f"{name}_gain", None) for name in ("o_proj", "fc2")}
    gains["q_proj"] = weights["q_proj.bias"].new_tensor([tower.heads / tower.hidden_size]).sqrt()
    for name, gain in gains.items():
        if gain is not None:
            weights[f"{name}.weight"] *= gain[:, None]
            weights[f"{name}.bias"] *= gain
    if tower.has_class_token:
        is_blank = torch.arange(tower.rows, device=weights["fc1.bias"].device) > tower.grid**2
        weights["mask"] = -is_blank.float().view(1, 1, 1, -1)
    return weights


def float_blocks(tower: TowerSpec, read: Callable[[str], Tensor]) -> Iterator[TowerBlock]:
    for block in tower.blocks:
        module = with_weights(tower_module(tower, block), tower_weights(tower, block, read))

        def run(x: Tensor, module: nn.Module = module) -> Any:
            with FastLinears(linear):
                return module(x)

        yield run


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
        states = [torch.from_numpy(tower.tiling.pixels(tiles[key])).to(device) for key in keys]
        for block in blocks():
            states = [block(x)[0] for x in states]
        found |= {key: x[0, 0] for key, x in zip(keys, states, strict=True)}
    return found


def with_features(ids: Tensor, embed: Callable[[Tensor], Tensor], features: Features) -> Tensor:
    """Embed [T] ids as [1, 1, T, C]: text with `embed`, and a tile's rows from its features."""
    hidden, (rows,) = embed(ids.clamp(min=0)), torch.nonzero(ids < 0, as_tuple=True)
    if len(rows):
        places = (divmod(-1 - own, ROWS) for own in ids[rows].tolist())
        hidden[0, 0, rows] = torch.stack([features[key][row] for key, row in places]).to(hidden)
    return hidden
