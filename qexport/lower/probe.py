"""The smallest graph that the compiler can be tried on."""

from pathlib import Path

import numpy as np

from qexport.ir.block import Encoding, Op, QuantizedBlock, Weight
from qexport.lower.builder import WEIGHTS_FILE, GraphBuilder, WeightFile
from qexport.lower.ops import lower_block


def write_probe(folder: Path) -> Path:
    """Write a graph of a single linear, and return its ONNX file."""
    encoding, size = Encoding(16, 1 / 256, 32768), 32
    weight = Weight.signed(np.eye(size, dtype=np.int8), 8, np.ones((size, 1), np.float32))
    linear = Op("linear", ("x", "weight"), ("y",))
    encodings = {"x": encoding, "y": encoding}
    block = QuantizedBlock(("x",), ("y",), (linear,), encodings, {"weight": weight})
    with (folder / WEIGHTS_FILE).open("wb") as stream:
        graph = GraphBuilder("probe", WeightFile(stream))
        for name in "xy":
            graph.declare(name, encoding.dtype, [1, 1, 1, size], is_input=name == "x")
        lower_block(graph, block, "probe", {"x": "x", "y": "y"})
    file = folder / "probe.onnx"
    file.write_bytes(graph.model.SerializeToString())
    return file
