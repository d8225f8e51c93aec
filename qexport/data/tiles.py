"""Stores the tiles of pictures in a file, so that only one at a time is ever in memory."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qexport.model.tiling import Tiles, tile_keys

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PIXELS_FILE = "tiles.u8"  # each tile's uint8 [3, side, side], end to end
_INDEX_FILE = "tiles.json"


class TileWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._offsets)

    def add(self, tiles: Tiles) -> None:
        with (self._folder / _PIXELS_FILE).open("ab") as file:
            for key in (key for key in tiles if key not in self._offsets):
                self._offsets[key] = file.tell()
                file.write(tiles[key].tobytes())

    def finish(self, side: int) -> None:
        index = {"side": side, "offsets": self._offsets}
        (self._folder / _INDEX_FILE).write_text(json.dumps(index))


@dataclass(frozen=True)
class _StoredTiles(Mapping[int, "NDArray[Any]"]):
    file: Path
    side: int
    offsets: dict[int, int]

    def __getitem__(self, key: int) -> "NDArray[Any]":
        import numpy as np

        shape = (3, self.side, self.side)
        pixels = np.fromfile(self.file, np.uint8, math.prod(shape), offset=self.offsets[key])
        return pixels.reshape(shape)

    def __iter__(self) -> Iterator[int]:
        return iter(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets)


def read_tiles(folder: Path, sequences: Iterable[Iterable[int]]) -> Tiles:
    """Give the tiles that some sequences of ids have. Each is read when it is asked for."""
    if not (keys := tile_keys(sequences)):
        return {}
    index = json.loads((folder / _INDEX_FILE).read_text())
    offsets = {key: index["offsets"][str(key)] for key in keys}
    return _StoredTiles(folder / _PIXELS_FILE, index["side"], offsets)
