"""Writes a tower as one QDQ ONNX graph, with the input and the output that Genie looks for."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from qexport.genie.interface import ENCODER_GRAPH, PIXELS, feature_port
from qexport.ir.block import Encoding, QuantizedBlock
from qexport.lower.builder import WEIGHTS_FILE, GraphBuilder, Value, WeightFile
from qexport.lower.ops import lower_block
from qexport.model.tower import TowerSpec


def lower_tower(blocks: Iterable[QuantizedBlock], tower: TowerSpec, folder: Path) -> dict[str, Any]:
    """Lower the blocks, and return the graph's inputs and outputs, with their encodings."""
    interface: dict[str, dict[str, Any]] = {"inputs": {}, "outputs": {}}

    def declare(side: str, name: str, shape: list[int], encoding: Encoding) -> Value:
        graph.declare(name, encoding.dtype, shape, is_input=side == "inputs")
        interface[side][name] = {
            "shape": shape,
            "dtype": encoding.dtype,
            "encoding": asdict(encoding),
        }
        return Value(name, encoding)

    with (folder / WEIGHTS_FILE).open("wb") as stream:
        graph, rows = (
            GraphBuilder(ENCODER_GRAPH, WeightFile(stream)),
            [tower.tiling.tokens, tower.text_size],
        )
        for number, block in enumerate(blocks):
            (source,), (result,) = block.inputs, block.outputs
            bound = {source: f"patches_{tower.source(number)}", result: f"patches_{number}"}
            if not number:
                bound[source] = PIXELS
                declare("inputs", PIXELS, tower.tiling.input_shape, block.encodings[source])
            lower_block(graph, block, f"block{number}", bound)
            if number in tower.projectors:
                name = feature_port(tower.projectors.index(number))
                shape, encoding = (
                    rows if tower.tiling.patching else [1, *rows],
                    block.encodings[result],
                )
                output = declare("outputs", name, shape, encoding)
                graph.op(
                    "Reshape", [Value(bound[result], encoding), graph.integers(shape)], [output]
                )
    (folder / f"{ENCODER_GRAPH}.onnx").write_bytes(graph.model.SerializeToString())
    return {ENCODER_GRAPH: interface}
