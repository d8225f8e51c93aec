"""The embedding as files that Genie looks up on the CPU, and their part of its config."""

from pathlib import Path
from typing import Any

import numpy as np

from qexport.ir.block import QuantizedBlock

# None ends in .bin, so that *.bin is still the context binaries alone.
_TABLE, _SCALES, _OFFSETS = "embedding.raw", "embedding_scales.raw", "embedding_offsets.raw"


def write_table(embedding: QuantizedBlock, folder: Path) -> dict[str, Any]:
    """Returns `dialog.embedding`. Genie's offset is minus the zero point."""
    ((name, table),) = embedding.weights.items()
    parameters: dict[str, Any]
    if table.scales is None:
        encoding = embedding.encodings[name]
        table.data.tofile(folder / _TABLE)
        parameters = {"scale": encoding.scale, "offset": -encoding.zero_point}
    else:
        (table.data.view(np.uint8) ^ 128).tofile(folder / _TABLE)  # signed to unsigned
        table.scales.astype(np.float32).tofile(folder / _SCALES)
        np.full(len(table.scales), -128, np.int32).tofile(folder / _OFFSETS)
        parameters = {"type": "pcq", "scale": _SCALES, "offset": _OFFSETS}
    return {
        "version": 1,
        "type": "lut",
        "lut-path": _TABLE,
        "size": table.shape[1],
        "datatype": f"ufixed{table.bits}",
        "quant-param": parameters,
    }
