"""Each lowered op against the simulation of that op."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from qexport.config.rules import Format
from qexport.ir.block import MOVES, REQUANTIZE, Encoding, Op, QuantizedBlock, Weight
from qexport.ir.simulate import Simulation
from qexport.lower.builder import WEIGHTS_FILE, GraphBuilder, WeightFile
from qexport.lower.cache import SCATTER, WINDOW
from qexport.lower.ops import RULES, lower_block
from qexport.quantize.weights.rounding import round_nearest_
from tests.lower.runtime import CPU, run_onnx

WIDE, NARROW = Encoding(16, 1 / 1024, 30000), Encoding(8, 1 / 32, 128)
ENCODINGS = {"narrow": NARROW, "mask": Encoding(16, 1 / 512, 65535)}
SQUARE = (1, 1, 6, 6)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def matrix(rows, columns, form):
    weight = random(rows, columns) * columns**-0.5
    scales = round_nearest_(weight, form).scales
    integers = (weight.view(*scales.shape, -1) / scales[..., None]).round().to(torch.int8)
    return Weight.signed(integers.flatten(1).numpy(), form.bits, scales.numpy())


def table(*shape):
    return Weight(WIDE.quantize(random(*shape).numpy()), 16)


def linear(columns, form, name="weight", heads=1):
    """An odd number of rows, so that a transposed 4-bit row does not end on a byte."""
    return "linear", ("x", name), {"x": (1, heads, 5, columns), name: matrix(33, columns, form)}


# The op, its arguments, and a shape for each input or a Weight for each constant.
CASES = {
    "requantize": (REQUANTIZE, ("x",), {"x": SQUARE}),
    "add": ("add", ("x", "bias"), {"x": SQUARE, "bias": table(6)}),
    "sub": ("sub", ("x", "y"), {"x": SQUARE, "y": SQUARE}),
    "mul": ("mul", ("x", "y"), {"x": (1, 3, 6, 6), "y": SQUARE}),
    "gelu": ("gelu", ("x",), {"x": SQUARE}),
    "sigmoid": ("sigmoid", ("x",), {"x": SQUARE}),
    "rms_norm": ("rms_norm", ("x", [6], "gain", 0.5), {"x": SQUARE, "gain": table(6)}),
    "layer_norm": (
        "layer_norm",
        ("x", [6], "gain", None, 0.5),
        {"x": SQUARE, "gain": table(6)},
    ),
    "softmax": ("softmax", ("x", -1), {"x": SQUARE}),
    "masked_softmax": ("masked_softmax", ("x", "mask"), {"x": SQUARE, "mask": SQUARE}),
    "matmul 16x8": ("matmul", ("x", "narrow"), {"x": SQUARE, "narrow": SQUARE}),
    "matmul 16x16": ("matmul", ("x", "y"), {"x": SQUARE, "y": SQUARE}),
    "embedding": ("embedding", ("table", "input_ids"), {"table": table(9, 6), "input_ids": (1, 4)}),
    "cat": ("cat", (["x", "y"], 2), {"x": SQUARE, "y": SQUARE}),
    "permute": ("permute", ("x", [2, 0, 3, 1]), {"x": (1, 3, 4, 5)}),
    "reshape": ("reshape", ("x", [1, -1, 4, 3]), {"x": SQUARE}),
    "slice": ("slice", ("x", 3, 2, 5), {"x": SQUARE}),
    "split": ("split_with_sizes", ("x", [2, 4], -1), {"x": SQUARE}),
    "linear 8-bit": linear(64, Format(8)),
    "linear 4-bit": linear(64, Format(4)),
    "linear on heads": linear(24, Format(8), "mix.weight", heads=3),
    "linear, blocks of 32": linear(320, Format(4, 32)),
    "linear, blocks of 48": linear(96, Format(4, 48)),
    "linear, rows of 80": linear(80, Format(4, 16)),
}


def one_op(target, args, operands):
    weights = {name: item for name, item in operands.items() if isinstance(item, Weight)}
    inputs = {}
    for seed, (name, shape) in enumerate(operands.items()):
        if name == "input_ids":
            inputs[name] = torch.tensor([[8, 0, 3, 3]], dtype=torch.int32)
        elif name == "mask":  # not causal, and just one 8-bit step deep
            inputs[name] = (torch.block_diag(torch.ones(2, 2), torch.ones(4, 4)) - 1).view(
                shape
            ) / 2
        elif name not in weights:
            inputs[name] = random(*shape, seed=seed)
    outputs = ("out", "rest") if target == "split_with_sizes" else ("out",)
    encodings = {name: ENCODINGS.get(name, WIDE) for name in operands if name != "input_ids"}
    encodings |= dict.fromkeys(outputs, WIDE if target in MOVES else Encoding(16, 1 / 2000, 32000))
    op = Op(target, args, outputs)
    return QuantizedBlock(tuple(inputs), outputs, (op,), encodings, weights), inputs


def steps_apart(simulated, lowered, inputs, folder):
    """The largest difference between the integers of one block's simulation and another's ONNX."""
    wanted = Simulation(simulated, CPU)(*inputs.values())
    wanted = dict(zip(simulated.outputs, wanted, strict=True))
    encodings = simulated.encodings
    with (folder / WEIGHTS_FILE).open("wb") as stream:
        graph = GraphBuilder("op", WeightFile(stream))
        for name, tensor in (inputs | wanted).items():
            dtype = encodings[name].dtype if name in encodings else "int32"
            graph.declare(name, dtype, tensor.shape, is_input=name in inputs)
        lower_block(graph, lowered, "block", {name: name for name in inputs | wanted})
    (folder / "op.onnx").write_bytes(graph.model.SerializeToString())
    integers = {
        name: encodings[name].quantize(x.numpy()) if name in encodings else x.numpy()
        for name, x in (inputs | wanted).items()
    }
    got = run_onnx(folder / "op.onnx", {name: integers[name] for name in inputs})
    assert all(got[name].shape == wanted[name].shape for name in wanted)
    return max(np.abs(got[name].astype(int) - integers[name]).max() for name in wanted)


def test_every_rule_has_a_case():
    on_the_emulator = {SCATTER, WINDOW, "delta_rule", "patch_linear"}  # in tests of their own
    on_the_emulator |= {"route", "switched_experts", "sliding_mask"}
    assert {target for target, _, _ in CASES.values()} == set(RULES) - on_the_emulator


@pytest.mark.parametrize("case", CASES)
def test_an_op_is_within_one_step_of_its_simulation(case, tmp_path):
    block, inputs = one_op(*CASES[case])
    assert steps_apart(block, block, inputs, tmp_path) <= 1

    first = block.ops[0].inputs[0]
    wrong = replace(block.encodings[first], scale=1.1 * block.encodings[first].scale)
    assert steps_apart(block, block.with_encoding(first, wrong), inputs, tmp_path) > 10
