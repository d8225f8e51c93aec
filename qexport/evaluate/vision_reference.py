"""Runs one tile through our float vision encoder and through that of transformers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from qexport.checkpoint.reader import Checkpoint
from qexport.model.decoder import with_weights
from qexport.runtime.vision import float_vision_block, tile_features


def vision_outputs(checkpoint: Checkpoint, model: Any) -> tuple[Tensor, Tensor]:
    """Give our features and theirs, [tokens, projectors, C]. Their `model` has no weights yet."""
    vision = checkpoint.spec.vision
    assert vision
    with_weights(model, {name: checkpoint.tensor(name) for name in vision.stored_shapes})
    # Patches of plain colour. In noise, every patch would be much like every other.
    colours = torch.randint(256, (3, 8, 8), generator=torch.Generator().manual_seed(0))
    places = torch.arange(vision.tiling.side) * 8 // vision.tiling.side
    tile = colours[:, places][:, :, places].byte().numpy()
    pixels = torch.from_numpy(vision.tiling.pixels(tile))
    inputs = {
        "idefics3": [pixels[None]],
        "internvl": [pixels],
        "qwen": [pixels, torch.tensor([[1, vision.grid, vision.grid]])],
    }
    found = model.model.get_image_features(*inputs[vision.tiling.layout])
    side = getattr(found, "deepstack_features", None) or ()
    theirs = torch.stack(
        [found.pooler_output[0], *(x[0] if isinstance(x, tuple) else x for x in side)], 1
    )
    load = partial(float_vision_block, vision, checkpoint.tensor)
    return tile_features(vision, load, {0: tile}, {}, checkpoint.device)[0], theirs
