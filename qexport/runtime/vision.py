"""Runs image tiles through a vision encoder, float or simulated, to get their features."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from qexport.kernels.matmul import with_fast_linears
from qexport.model.decoder import with_weights
from qexport.model.tiling import Tiles
from qexport.model.vision import VisionSpec
from qexport.model.vision_blocks import Features, vision_module
from qexport.model.vision_weights import vision_weights
from qexport.runtime.blocks import run_blocks
from qexport.runtime.inputs import BlockFunction

_TILES_AT_ONCE = 16  # through each block, before the next is read


def float_vision_block(
    vision: VisionSpec, read: Callable[[str], Tensor], index: int
) -> BlockFunction:
    """Build a block in float. `read` gives a tensor by the checkpoint's name for it."""
    module = vision_module(vision, vision.blocks[index])
    return with_fast_linears(with_weights(module, vision_weights(vision, index, read)))


def encode_pixels(
    vision: VisionSpec, load: Callable[[int], BlockFunction], pixels: Sequence[Tensor]
) -> list[Tensor]:
    """Give each tile's features, [tokens, projectors, C], from its `Tiling.pixels`."""
    tapped = {projector.source for projector in vision.projectors}

    def forward(
        block: BlockFunction, index: int, hidden: Tensor, kept: dict[int, Tensor]
    ) -> Tensor:
        part = vision.blocks[index]
        output = block(kept.get(part.source, hidden))[0]
        if index in tapped or part in vision.projectors:
            kept[index] = output
        return output

    outputs: list[dict[int, Tensor]] = [{} for _ in pixels]  # of each tile, by block
    run_blocks(load, len(vision.blocks), pixels, outputs, forward)
    return [
        torch.stack([kept[part.index] for part in vision.projectors], 3)[0, 0] for kept in outputs
    ]


def tile_features(
    vision: VisionSpec,
    load: Callable[[int], BlockFunction],
    tiles: Tiles,
    known: Mapping[int, Tensor],
    device: torch.device,
) -> Features:
    """Give the tiles' features. Only those that are not `known` go through the blocks."""
    found, new = {key: known[key] for key in tiles if key in known}, sorted(tiles.keys() - known)
    for start in range(0, len(new), _TILES_AT_ONCE):
        keys = new[start : start + _TILES_AT_ONCE]
        pixels = [torch.from_numpy(vision.tiling.pixels(tiles[key])).to(device) for key in keys]
        found |= zip(keys, encode_pixels(vision, load, pixels), strict=True)
    return found
