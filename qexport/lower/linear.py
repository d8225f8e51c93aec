"""Lowers a linear to the ONNX form whose weights onnxruntime-qnn has to rearrange least.

A 1x1 convolution runs just as fast on the NPU, but the execution provider transposes its weights
byte by byte, which takes longer than the compile itself.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from qexport.ir.block import Array, Weight
from qexport.lower.builder import GraphBuilder, Value

# With QAIRT 2.51, blocks of 48 compute wrong values, and blocks of 64 or more can crash once
# loaded. So a large block is written as several blocks of 32 or 16 with the same scale.
_LARGEST_BLOCK = 32
# The one linear whose input can be [1, heads, T, D]. All others read [1, 1, T, C].
_HEAD_WISE = ".mix.weight"
# The NPU drops the lowest 8 bits of a linear's accumulator. That is negligible in a sum of many
# terms. But a side linear may have only one, and would be off by several quantization steps of the
# residual stream, so its terms are repeated.
_SIDE, _SIDE_REPEATS = ".side.weight", 16
_WEIGHT_TYPES = {4: TensorProto.INT4, 8: TensorProto.INT8, 16: TensorProto.INT16}
_STRIP = 128  # bytes of each row that are transposed at a time


@dataclass(frozen=True, slots=True)
class Matrix:
    """A linear's weight."""

    name: str
    weight: Weight


def lower_linear(graph: GraphBuilder, out: Sequence[Value], x: Value, matrix: Matrix) -> None:
    """Multiply `x`, [1, 1, T, inputs], by a weight, [outputs, inputs], to [1, 1, T, outputs]."""
    if matrix.name.endswith(_SIDE):
        x, matrix = _repeated(graph, x, matrix)
    matrix = Matrix(matrix.name, _compilable(matrix.weight))
    assert matrix.weight.scales is not None
    scales, (rows, columns) = matrix.weight.scales, matrix.weight.shape
    if (blocks := scales.shape[1]) > 1:
        size = math.gcd(columns // blocks, _LARGEST_BLOCK)
        scales = scales.T.repeat(columns // blocks // size, axis=0)
        kernel = _kernel(graph, matrix, scales, transpose=True, axis=0, block_size=size)
        graph.op("MatMul", [x, kernel], out)
    elif matrix.name.endswith(_HEAD_WISE):
        graph.op("MatMul", [x, _kernel(graph, matrix, scales[:, 0], transpose=True, axis=1)], out)
    else:
        kernel = _kernel(graph, matrix, scales[:, 0], transpose=False, axis=0)
        flat = Value(f"{x.name}.flat", x.encoding)
        product = Value(f"{out[0].name}.out", out[0].encoding)
        if graph.is_new(flat.name):
            graph.op("Reshape", [x, graph.integers([-1, columns])], [flat])
        graph.op("Gemm", [flat, kernel], [product], transB=1)
        graph.op("Reshape", [product, graph.integers([1, 1, -1, rows])], out)


def lower_convolution(
    graph: GraphBuilder, out: Value, x: Value, matrix: Matrix, label: str
) -> None:
    """Multiply `x`, [1, inputs, 1, 1], as a convolution, whose weight the NPU can switch."""
    scales, shape = matrix.weight.scales, (*matrix.weight.shape, 1, 1)
    assert scales is not None and scales.shape[1] == 1, "QNN switches no block weights"
    kernel = _kernel(graph, matrix, scales[:, 0], transpose=False, shape=shape, axis=0)
    graph.op("Conv", [x, kernel], [out], kernel_shape=[1, 1], label=label)


def lower_patch_linear(
    graph: GraphBuilder, out: Sequence[Value], pixels: Value, matrix: Matrix, patch: int, blank: int
) -> None:
    """Lower a patch embedding to a convolution, from [1, 3, H, W] to [1, 1, patches, outputs].

    The weight is [outputs, 3 x patch x patch]. `blank` rows of zero patches pad the image's bottom.
    """
    weight, rows = matrix.weight, matrix.weight.shape[0]
    assert weight.scales is not None
    filters = Weight(weight.data.reshape(rows, 3, patch, patch), weight.bits)
    kernel = _kernel(
        graph, Matrix(matrix.name, filters), weight.scales[:, 0], transpose=False, axis=0
    )
    grid, by_patch = (Value(f"{out[0].name}.{part}", out[0].encoding) for part in ("grid", "last"))
    sizes: dict[str, Any] = {"strides": [patch] * 2, "pads": [0, 0, blank * patch, 0]}
    graph.op("Conv", [pixels, kernel], [grid], kernel_shape=[patch] * 2, **sizes)
    graph.op("Transpose", [grid], [by_patch], perm=[0, 2, 3, 1])
    graph.op("Reshape", [by_patch, graph.integers([1, 1, -1, rows])], out)


def _repeated(graph: GraphBuilder, x: Value, matrix: Matrix) -> tuple[Value, Matrix]:
    """Rewrite a matmul as an equal but longer sum, with each term repeated at a smaller scale."""
    weight, copies = matrix.weight, Value(f"{x.name}.repeated", x.encoding)
    assert weight.scales is not None
    # A Concat or a Tile upsets the compiler's schedule, and slows Granite's prefill by 7%.
    columns = graph.integers([*range(weight.shape[1])] * _SIDE_REPEATS)
    graph.op("Gather", [x, columns], [copies], axis=3)
    integers = np.tile(weight.integers(), _SIDE_REPEATS)
    longer = Weight.signed(integers, weight.bits, weight.scales / _SIDE_REPEATS)
    return copies, Matrix(matrix.name, longer)


def _kernel(
    graph: GraphBuilder,
    matrix: Matrix,
    scales: Array,
    transpose: bool,
    shape: Sequence[int] = (),
    **fields: Any,
) -> str:
    """Add the dequantized weights, [outputs, inputs] or transposed."""
    name, weight = matrix.name, matrix.weight
    kind = _WEIGHT_TYPES[weight.bits]
    # Without explicit zero points, int4 weights compile and then compute garbage.
    zeros = np.zeros((scales.size * weight.bits + 7) // 8, np.uint8)
    data = (lambda: _transposed(weight)) if transpose else weight.data
    parts = [
        graph.stored(
            name, data, kind, shape or (weight.shape[::-1] if transpose else weight.shape)
        ),
        graph.stored(f"{name}.scales", scales, TensorProto.FLOAT, scales.shape),
        graph.stored(f"zeros.{kind}.{scales.shape}", zeros, kind, scales.shape),
    ]
    graph.node("DequantizeLinear", parts, [kernel := graph.temporary()], **fields)
    return kernel


def _transposed(weight: Weight) -> Array:
    """Transpose a weight and pack it as one row, since ONNX does not pad odd-length rows."""
    strips = []
    for start in range(0, weight.data.shape[1], _STRIP):
        integers = Weight(weight.data[:, start : start + _STRIP], weight.bits).integers()
        strips.append(Weight.signed(integers.T.reshape(1, -1), weight.bits, None).data)
    return np.concatenate(strips, 1)


def _compilable(weight: Weight) -> Weight:
    """Convert a blockwise weight to int8 if its row length is not a multiple of 32.

    The compiled graph would compute wrong values for such a weight, which is rare. The int8 values
    are those that LPBQ expands it to, so the result is the same at twice the size.
    """
    scales = weight.scales
    if scales is None or scales.shape[1] == 1 or weight.shape[1] % _LARGEST_BLOCK == 0:
        return weight
    integers, channel = weight.to_int8()
    return Weight(integers, 8, channel[:, None])
