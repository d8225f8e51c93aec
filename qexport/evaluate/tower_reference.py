"""Checks our float tower against transformers' own, on the user's checkpoint and one tile."""

from typing import Any

import torch

from qexport.checkpoint.reader import Checkpoint
from qexport.model.decoder import with_weights
from qexport.model.tower_blocks import float_blocks, tile_features


def tower_error(checkpoint: Checkpoint, model: Any) -> float:
    """Measure the features' noise over signal. `model` is transformers', without weights."""
    tower = checkpoint.spec.tower
    assert tower
    names = [stored for block in tower.blocks for _, stored, _ in tower.places(block)]
    with_weights(model, {name: checkpoint.tensor(name) for name in names})
    # Patches of plain colour. In noise, every patch would be much like every other.
    colours = torch.randint(256, (3, 8, 8), generator=torch.Generator().manual_seed(0))
    places = torch.arange(tower.tiling.side) * 8 // tower.tiling.side
    tile = colours[:, places][:, :, places].byte().numpy()
    pixels = torch.from_numpy(tower.tiling.pixels(tile))
    inputs = {
        "idefics3": [pixels[None]],
        "internvl": [pixels],
        "qwen": [pixels, torch.tensor([[1, tower.grid, tower.grid]])],
    }
    found = model.model.get_image_features(*inputs[tower.tiling.layout])
    side = getattr(found, "deepstack_features", None) or ()
    theirs = torch.stack(
        [found.pooler_output[0], *(own[0] if isinstance(own, tuple) else own for own in side)], 1
    )
    blocks = float_blocks(tower, checkpoint.tensor)
    ours = tile_features(tower, lambda: blocks, {0: tile}, {}, checkpoint.device)[0]
    return float(((ours - theirs).square().sum(-1) / theirs.square().sum(-1)).mean())
