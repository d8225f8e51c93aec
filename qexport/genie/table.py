"""The embedding as files that Genie looks up on the CPU, and their part of its config."""

from pathlib import Path
from typing import Any

import numpy as np

from qexport.genie.config import TABLE_FILE, table_settings
from qexport.ir.block import FIRST_INPUT, QuantizedBlock
from qexport.ir.token_table import ROW_ZERO_POINT, SCALES_FILE, VALUES_FILE, TokenTable

_ROWS, _SCALES, _OFFSETS = "embedding.raw", "embedding_scales.raw", "embedding_offsets.raw"
_TOKEN_OFFSETS = "per_layer_offsets.raw"


def write_table(embedding: QuantizedBlock, folder: Path) -> dict[str, Any]:
    """Write the table, and return `dialog.embedding`. Genie's offset is minus the zero point."""
    ((name, table),) = embedding.weights.items()
    file = TABLE_FILE if table.scales is None else _ROWS
    parameters: dict[str, Any]
    if table.scales is None:
        encoding = embedding.encodings[name]
        table.data.tofile(folder / file)
        parameters = {"scale": encoding.scale, "offset": -encoding.zero_point}
    else:
        (table.data.view(np.uint8) ^ 128).tofile(folder / file)  # signed to unsigned
        table.scales.astype(np.float32).tofile(folder / _SCALES)
        np.full(len(table.scales), -128, np.int32).tofile(folder / _OFFSETS)
        parameters = {"type": "pcq", "scale": _SCALES, "offset": _OFFSETS}
    return table_settings(file, table.shape[1], table.bits, parameters)


def write_float_table(embedding: QuantizedBlock, folder: Path) -> dict[str, Any]:
    """Write the table in float32, for GenieX's drivers for pictures.

    They truncate each value to the graph's integers. With half a step added, that rounds it.
    """
    ((name, table),) = embedding.weights.items()
    stored = embedding.encodings[name]
    half_step = np.float32(embedding.encodings.get(FIRST_INPUT, stored).scale / 2)
    with (folder / TABLE_FILE).open("wb") as stream:
        for rows in np.array_split(table.data, 64):
            stream.write((stored.dequantize(rows) + half_step).data)
    return {"lut-path": TABLE_FILE, "size": table.shape[1], "datatype": "float32"}


def token_table_settings(table: TokenTable, folder: Path) -> dict[str, Any]:
    """Return `dialog.perlayer-embedding`, and write what it needs besides the table's own files."""
    encoding = table.encoding
    if not table.by_row:
        parameters = {"scale": encoding.scale, "offset": -encoding.zero_point}
        return table_settings(VALUES_FILE, table.width, 16, parameters)
    rows = (table.folder / VALUES_FILE).stat().st_size // table.width
    np.full(rows, -ROW_ZERO_POINT, np.int32).tofile(folder / _TOKEN_OFFSETS)
    files = {"type": "pcq", "scale": SCALES_FILE, "offset": _TOKEN_OFFSETS}
    return table_settings(VALUES_FILE, table.width, 8, files)
