"""Writes a tower as one QDQ ONNX graph, with the input and the output that Genie looks for."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from qexport.genie.interface import ENCODER_GRAPH, FEATURES, PIXELS
from qexport.ir.block import QuantizedBlock
from qexport.lower.builder import WEIGHTS_FILE, GraphBuilder, Value, WeightFile
from qexport.lower.ops import lower_block
from qexport.model.tower import TowerSpec


def lower_tower(blocks: Iterable[QuantizedBlock], tower: TowerSpec, folder: Path) -> dict[str, Any]:
    """Lower the blocks, and return the graph's inputs and outputs, with their encodings."""
    side, ports = tower.tiling.side, {}
    with (folder / WEIGHTS_FILE).open("wb") as stream:
        graph, last = GraphBuilder(ENCODER_GRAPH, WeightFile(stream)), PIXELS
        for number, block in enumerate(blocks):
            (source,), (result,) = block.inputs, block.outputs
            if not number:
                ports["inputs"] = PIXELS, [1, 3, side, side], block.encodings[source]
            lower_block(graph, block, f"block{number}", {source: last, result: f"patches_{number}"})
            last, encoding = f"patches_{number}", block.encodings[result]
        shape = [1, tower.tiling.tokens, tower.text_size]
        ports["outputs"] = FEATURES, shape, encoding
        graph.op(
            "Reshape", [Value(last, encoding), graph.integers(shape)], [Value(FEATURES, encoding)]
        )
    interface = {}
    for kind, (name, sizes, own) in ports.items():
        graph.declare(name, own.dtype, sizes, is_input=kind == "inputs")
        interface[kind] = {name: {"shape": sizes, "dtype": own.dtype, "encoding": asdict(own)}}
    (folder / f"{ENCODER_GRAPH}.onnx").write_bytes(graph.model.SerializeToString())
    return {ENCODER_GRAPH: interface}
