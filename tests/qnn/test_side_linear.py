"""A linear with a single term in each sum, on the emulator, with the encodings of Granite's."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from qexport.ir.block import Encoding, Op, QuantizedBlock, Weight
from qexport.lower.builder import WEIGHTS_FILE, GraphBuilder, WeightFile
from qexport.lower.ops import lower_block
from qexport.qnn.socs import find_soc

ENCODINGS = {"x": Encoding(16, 0.02135, 41893), "y": Encoding(16, 0.01105, 17)}
SCALE = 0.0062


def steps_off(folder, name):
    from qexport.qnn.compiler import compile_binary

    integers = np.zeros((32, 32), np.int8)
    integers[:, 0] = -128
    weight = Weight.signed(integers, 8, np.full((32, 1), SCALE, np.float32))
    block = QuantizedBlock(
        ("x",), ("y",), (Op("linear", ("x", name), ("y",)),), ENCODINGS, {name: weight}
    )
    with (folder / WEIGHTS_FILE).open("wb") as stream:
        graph = GraphBuilder("op", WeightFile(stream))
        for port, encoding in ENCODINGS.items():
            graph.declare(port, encoding.dtype, [1, 1, 16, 32], is_input=port == "x")
        lower_block(graph, block, "block", {"x": "x", "y": "y"})
    (file := folder / "op.onnx").write_bytes(graph.model.SerializeToString())
    x = np.tile(41893 - 37 * np.arange(16, dtype=np.uint16)[:, None], 32)[None, None]
    (got,) = compile_binary([file], find_soc("SM8750"), folder / "op.bin")["op"].run(
        ["y"], {"x": x}
    )
    wanted = ENCODINGS["y"].quantize(ENCODINGS["x"].dequantize(x) * -128 * SCALE)
    return np.abs(got.astype(int) - wanted).max()


def test_a_side_linear_is_within_a_step_where_a_plain_one_is_not(tmp_path):
    def in_a_child(name):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            return child.submit(steps_off, tmp_path, name).result()

    assert in_a_child("down_proj.side.weight") <= 1
    assert in_a_child("down_proj.weight") >= 3
