"""The table of ATen op -> ONNX op, and the loop that applies it to a block."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from qexport.ir.block import LPBQ_LEVELS, REQUANTIZE, QuantizedBlock, Weight
from qexport.lower.builder import GraphBuilder, Value, element_type

# With QAIRT 2.51, blocks of 48 compute wrong values and blocks of 64 or more can crash once
# loaded. So a block is written as several of 32 or 16 that repeat its scale: the same weights.
_LARGEST_BLOCK = 32


@dataclass(frozen=True, slots=True)
class Matrix:
    """A linear's weight."""

    name: str
    weight: Weight


Rule = Callable[..., None]  # (graph, outputs, *ATen's arguments)


def _same(op: str, **fields: Any) -> Rule:
    return lambda graph, out, *inputs: graph.op(op, inputs, out, **fields)


def _compilable(weight: Weight) -> Weight:
    """Block weights compute wrong values unless a row is a multiple of 32 long. Such a rare one is
    written as the 8-bit integers that LPBQ expands it to: the same values, at twice the size."""
    scales = weight.scales
    if scales is None or scales.shape[1] == 1 or weight.shape[1] % _LARGEST_BLOCK == 0:
        return weight
    channel = scales.max(1, keepdims=True) / LPBQ_LEVELS
    levels = np.rint(scales / channel).astype(np.int8)
    expanded = weight.integers().reshape(*scales.shape, -1) * levels[..., None]
    return Weight(expanded.reshape(weight.shape), 8, channel)


def _linear(graph: GraphBuilder, out: Sequence[Value], x: Value, matrix: Matrix) -> None:
    """A 1x1 convolution. The transposes cancel against the compiler's own change of layout."""
    name, weight = matrix.name, _compilable(matrix.weight)
    assert weight.scales is not None
    rows, columns = weight.shape
    scales, blocks = weight.scales, weight.scales.shape[1]
    kind = TensorProto.INT4 if weight.bits == 4 else TensorProto.INT8
    shape, fields = [rows], {"axis": 0}
    if blocks > 1:
        size = math.gcd(columns // blocks, _LARGEST_BLOCK)
        scales = scales.repeat(columns // blocks // size, axis=1)
        shape, fields = [*scales.shape, 1, 1], {"axis": 1, "block_size": size}
    # Without explicit zero points, int4 weights compile and then compute garbage.
    zeros = np.zeros((scales.size * weight.bits + 7) // 8, np.uint8)
    parts = [
        graph.stored(name, weight.data, kind, [rows, columns, 1, 1]),
        graph.stored(f"{name}.scales", scales, TensorProto.FLOAT, shape),
        graph.stored(f"{name}.zeros", zeros, kind, shape),
    ]
    channels_first = Value(f"{out[0].name}.in", x.encoding)
    product = Value(f"{out[0].name}.out", out[0].encoding)
    graph.op("Transpose", [x], [channels_first], perm=[0, 3, 1, 2])
    graph.node("DequantizeLinear", parts, [kernel := graph.temporary()], **fields)
    graph.op("Conv", [channels_first, kernel], [product], kernel_shape=[1, 1])
    graph.op("Transpose", [product], out, perm=[0, 2, 3, 1])


def _matmul(graph: GraphBuilder, out: Sequence[Value], left: Value, right: Value) -> None:
    # onnxruntime-qnn silently narrows a MatMul's second uint16 operand to 8 bits, which would undo
    # a 16-bit KV cache. An Einsum becomes the same QNN op, with both operands left alone.
    if right.encoding and right.encoding.bits == 16:
        graph.op("Einsum", [left, right], out, equation="bhij,bhjk->bhik")
    else:
        graph.op("MatMul", [left, right], out)


RULES: dict[str, Rule] = {
    REQUANTIZE: lambda graph, out, x: graph.quantize(graph.dequantized(x), out[0]),
    "add": _same("Add"),
    "cat": lambda graph, out, parts, axis=0: graph.op("Concat", parts, out, axis=axis),
    "embedding": _same("Gather"),
    "gelu": _same("Gelu", approximate="tanh"),
    "linear": _linear,
    "matmul": _matmul,
    "mul": _same("Mul"),
    "permute": lambda graph, out, x, order: graph.op("Transpose", [x], out, perm=order),
    "reshape": lambda graph, out, x, shape: graph.op("Reshape", [x, graph.integers(shape)], out),
    "rms_norm": lambda graph, out, x, _, gain, eps: graph.op(
        "RMSNormalization", [x, gain], out, axis=-1, epsilon=eps
    ),
    "sigmoid": _same("Sigmoid"),
    "slice": lambda graph, out, x, axis, start, stop: graph.op(
        "Slice", [x, *(graph.integers([n]) for n in (start, stop, axis))], out
    ),
    "softmax": lambda graph, out, x, axis: graph.op("Softmax", [x], out, axis=axis),
    "split_with_sizes": lambda graph, out, x, sizes, axis=0: graph.op(
        "Split", [x, graph.integers(sizes)], out, axis=axis
    ),
    "sub": _same("Sub"),
}


def lower_block(
    graph: GraphBuilder, block: QuantizedBlock, prefix: str, bound: Mapping[str, str]
) -> None:
    """Append a block. `bound` gives the graph's names for its inputs and outputs."""

    def resolve(arg: Any) -> Any:
        if isinstance(arg, list):
            return [resolve(item) for item in arg]
        if not isinstance(arg, str):
            return arg
        name = bound.get(arg) or f"{prefix}.{arg}"
        if (weight := block.weights.get(arg)) is not None:
            if weight.scales is not None:
                return Matrix(name, weight)
            graph.stored(name, weight.data, element_type(weight.data.dtype.name), weight.shape)
        return Value(name, block.encodings.get(arg))

    for op in block.ops:
        RULES[op.target](graph, [resolve(name) for name in op.outputs], *map(resolve, op.args))
