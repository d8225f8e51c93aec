"""What GenieX's drivers for Qwen2.5-VL and Qwen3-VL fix in their code, as read from its source."""

from collections.abc import Iterator
from typing import Any

from qexport.model.vision import VisionSpec

PICTURE_TOKENS = {"<|vision_start|>": 151652, "<|vision_end|>": 151653, "<|image_pad|>": 151655}
PICTURE_MASK = "visual_pos_masks"  # Qwen3-VL's decoder input, which is 1 for a picture's tokens
_WINDOW_PIXELS, _TABLE_WIDTH = 112, 40  # Qwen2.5-VL's driver takes these for every model


def written_inputs(vision: VisionSpec) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the name and shape of each encoder input, besides the pixels, that a driver writes.

    It fails if one is missing. The graph has the same RoPE tables and masks as constants, which are
    right for any size of head and window, so it reads none of these.
    """
    is_windowed = bool(vision.window)
    width = _TABLE_WIDTH if is_windowed else vision.hidden_size // vision.heads // 2
    yield from ((f"position_ids_{part}", (vision.rows, width)) for part in ("cos", "sin"))
    for kind in ("window", "full") * is_windowed:
        yield f"{kind}_attention_mask", (1, vision.rows, vision.rows)


def feature_order(vision: VisionSpec) -> tuple[int, ...]:
    """List a picture's tokens window by window, if the driver expects its features that way."""
    if not vision.window:
        return ()
    across, side = vision.grid // vision.shuffle, _WINDOW_PIXELS // vision.shuffle // vision.patch
    return tuple(sorted(range(across**2), key=lambda n: (n // across // side, n % across // side)))


def preprocessing(vision: VisionSpec) -> dict[str, Any]:
    """Make metadata.json's `vision_preprocessing`. The drivers always divide a pixel by 255."""
    tiling = vision.tiling
    patch, merge, frames = tiling.patching
    return {
        "image_width": tiling.side,
        "image_height": tiling.side,
        "patch_size": patch,
        "temporal_patch_size": frames,
        "spatial_merge_size": merge,
        "normalize_mean": [-offset / (255 * factor) for factor, offset in tiling.normalization],
        "normalize_std": [1 / (255 * factor) for factor, _ in tiling.normalization],
    }
