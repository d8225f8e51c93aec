"""Describes how a model's processor splits an image into square tiles for its vision encoder.

In a list of token ids, each image token has a negative id, made from a hash of its tile. So the ids
identify a prompt completely, as they do for text.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from qexport.errors import InputError
from qexport.files import read_json_object

if TYPE_CHECKING:
    from numpy.typing import NDArray

PROCESSOR_FILE, _BOTH_PROCESSORS = "preprocessor_config.json", "processor_config.json"
PROCESSOR_FILES = (PROCESSOR_FILE, _BOTH_PROCESSORS)
ROWS = 1 << 12  # the number of ids that are reserved for each tile

Tiles = Mapping[int, "NDArray[Any]"]  # uint8 [3, side, side], by key
Layout = Literal["idefics3", "internvl", "qwen"]

# What transformers takes for the keys that a processor's file leaves out.
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_DEFAULTS: dict[str, dict[str, Any]] = {
    "idefics3": {
        "size": {"longest_edge": 1456},
        "max_image_size": {"longest_edge": 364},
        "do_image_splitting": True,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    },
    "internvl": {
        "size": {"height": 384, "width": 384},
        "max_patches": 12,
        "image_mean": _CLIP_MEAN,
        "image_std": _CLIP_STD,
    },
    "qwen": {"image_mean": _CLIP_MEAN, "image_std": _CLIP_STD},
}


def tile_ids(key: int, tokens: int) -> list[int]:
    return [-1 - key * ROWS - row for row in range(tokens)]


def tile_keys(sequences: Iterable[Iterable[int]]) -> list[int]:
    """List the tiles that some sequences of ids have, in order."""
    return list(dict.fromkeys((-1 - n) // ROWS for ids in sequences for n in ids if n < 0))


@dataclass(frozen=True)
class Tiling:
    layout: Layout
    settings: Mapping[str, Any]  # of transformers' image processor
    side: int
    tokens: int  # per tile
    placeholder: int  # the token that a chat template puts where a picture goes
    # For Qwen, whose encoder takes one row per patch: the patch's side in pixels, a token's side in
    # patches, and the number of frames for which a still image is repeated.
    patching: Sequence[int] = ()

    @property
    def input_shape(self) -> list[int]:
        if not self.patching:
            return [1, 3, self.side, self.side]
        patch, _, frames = self.patching
        return [(self.side // patch) ** 2, 3 * frames * patch**2]

    @property
    def most_tiles(self) -> int:
        """Return the most tiles per image. If there are several, the last is a thumbnail."""
        if self.layout == "qwen":
            return 1
        if self.layout == "internvl":
            pieces = int(self.settings["max_patches"])
        else:
            pieces = self._across**2 if self.settings["do_image_splitting"] else 1
        return pieces + (pieces > 1)

    @property
    def _across(self) -> int:
        return math.ceil(int(self.settings["size"]["longest_edge"]) / self.side)

    @property
    def most_tokens(self) -> int:
        """Return the most tokens per image, including the special tokens around its tiles."""
        tiles = self.most_tiles
        if self.layout != "idefics3":
            return tiles * self.tokens + 2
        return tiles * (self.tokens + 2) + 1 + self._across * (tiles > 1)

    def limited(self, tiles: int | None) -> "Tiling":
        """Return a tiling whose processor makes at most `tiles` tiles."""
        if tiles is None or tiles >= self.most_tiles:
            return self
        changes: dict[str, Any]
        if self.layout == "internvl":
            changes = {"max_patches": max(tiles - 1, 1), "min_patches": 1}
        elif (across := math.isqrt(tiles - 1)) > 1:
            changes = {"size": {"longest_edge": across * self.side}}
        else:
            changes = {"do_image_splitting": False}
        return replace(self, settings={**self.settings, **changes})

    @property
    def normalization(self) -> list[tuple[float, float]]:
        """Return each colour's factor and offset from a uint8 pixel to the encoder's input."""
        settings = self.settings
        step = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
        if not settings.get("do_normalize", True):
            return [(step, 0)] * 3
        colours = zip(settings["image_mean"], settings["image_std"], strict=True)
        return [(step / std, -mean / std) for mean, std in colours]

    def pixels(self, tile: "NDArray[Any]") -> "NDArray[Any]":
        """Convert a uint8 tile, [3, side, side], to the encoder's float32 `input_shape`."""
        import numpy as np

        factor, offset = np.array(self.normalization, np.float32).T[..., None, None]
        colours = np.asarray(tile * factor + offset)
        if not self.patching:
            return colours[None]
        patch, merge, frames = self.patching
        cut = colours.reshape(3, 1, *[self.side // patch // merge, merge, patch] * 2)
        return cut.repeat(frames, 1).transpose(2, 5, 3, 6, 0, 1, 4, 7).reshape(self.input_shape)

    def spelled(self, rows: int, columns: int, tile: str) -> str:
        """Return an image's prompt text, with `tile` for each tile. `rows` is 0 if unsplit."""
        if self.layout == "qwen":  # its chat template adds the special tokens
            return tile
        if self.layout == "internvl":
            return f"<img>{tile * (rows * columns + 1)}</img>"
        edge = "<fake_token_around_image>"
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        return "\n".join([*lines, *[""] * bool(rows), f"{edge}<global-img>{tile}{edge}"])


def saved_processor(folder: Path) -> dict[str, Any] | None:
    """Read the image processor's settings, if the folder has any."""
    image_file, both = (folder / name for name in PROCESSOR_FILES)
    nested = read_json_object(both).get("image_processor") if both.is_file() else None
    return nested or (read_json_object(image_file) if image_file.is_file() else None)


def read_tiling(folder: Path, layout: Layout, side: int, tokens: int, placeholder: int) -> Tiling:
    if (saved := saved_processor(folder)) is None:
        raise InputError(
            f"model.id has no {PROCESSOR_FILE}, which says how it resizes pictures. Save the "
            "processor there with its save_pretrained, or set model.vision: false."
        )
    # The settings ship in the bundle, so they lose any note of where they were loaded from.
    public = {k: v for k, v in saved.items() if "name_or_path" not in k and "/" not in str(v)}
    settings = _DEFAULTS[layout] | public
    tiling = Tiling(layout, settings, side, tokens, placeholder)
    try:
        key = {"internvl": "size", "idefics3": "max_image_size"}.get(layout)
        sides = settings[key].values() if key else [side]
        if {*filter(None, sides)} != {side} or not settings.get("do_resize", True):
            raise ValueError(
                f"it does not make tiles of {side} pixels, which the vision encoder takes"
            )
        if len(tiling.normalization) != 3 or not 0 < tiling.most_tiles <= 1024:
            raise ValueError("it needs three colours, and from 1 to 1,024 tiles")
    except (KeyError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise InputError(
            f"The model's {PROCESSOR_FILE} is wrong: {error}. Use the one that was saved with it."
        ) from None
    return tiling
