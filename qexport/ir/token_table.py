"""Stores the quantized per-layer embedding table, which has one input per token and layer.

It can be larger than all other weights together. So it is written slice by slice, directly to the
files that Genie reads, and is never fully in memory.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qexport.ir.block import Array, Encoding

VALUES_FILE, SCALES_FILE = "per_layer_embedding.raw", "per_layer_scales.raw"
ROW_ZERO_POINT = 128


@dataclass(frozen=True)
class TokenTable:
    folder: Path
    width: int
    encoding: Encoding  # of the graphs' input, and of a 16-bit table

    @property
    def by_row(self) -> bool:
        """Tell whether it has 8 bits, with a scale for each row."""
        return (self.folder / SCALES_FILE).exists()

    def write(self, slices: Iterable[Array], bits: int) -> None:
        scales = []
        with (self.folder / VALUES_FILE).open("wb") as stream:
            for rows in slices:
                if bits == 16:
                    stream.write(self.encoding.quantize(rows).data)
                    continue
                scales.append(np.abs(rows).max(1, keepdims=True).clip(min=1e-12) / 127)
                stream.write((np.rint(rows / scales[-1]) + ROW_ZERO_POINT).astype(np.uint8).data)
        if scales:
            np.concatenate(scales).astype(np.float32).tofile(self.folder / SCALES_FILE)

    def read(self, ids: Sequence[int], columns: slice) -> Array:
        """Return the dequantized `columns` of the tokens' rows, [len(ids), columns]."""
        values = np.memmap(self.folder / VALUES_FILE, np.uint8 if self.by_row else np.uint16, "r")
        integers = np.asarray(values.reshape(-1, self.width)[list(ids), columns])
        if not self.by_row:
            return self.encoding.dequantize(integers)
        scales = np.memmap(self.folder / SCALES_FILE, np.float32, "r")[list(ids), None]
        return np.asarray((integers.astype(np.float32) - ROW_ZERO_POINT) * scales)
