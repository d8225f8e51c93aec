"""The table of ATen op -> ONNX op, and the loop that applies it to a block."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qexport.ir.block import MASK_MARGIN, REQUANTIZE, Encoding, QuantizedBlock
from qexport.lower.builder import GraphBuilder, Value, element_type
from qexport.lower.cache import SCATTER, WINDOW, lower_scatter, lower_window
from qexport.lower.delta_rule import lower_delta_rule
from qexport.lower.experts import lower_route
from qexport.lower.geniex import SLIDING_MASK, lower_sliding_mask
from qexport.lower.linear import Matrix, lower_linear, lower_patch_linear
from qexport.lower.switched_experts import SWITCHED, lower_switched

Rule = Callable[..., None]  # (graph, outputs, *ATen's arguments)


def _same(op: str, **fields: Any) -> Rule:
    return lambda graph, out, *inputs: graph.op(op, inputs, out, **fields)


def _masked_softmax(graph: GraphBuilder, out: Sequence[Value], scores: Value, mask: Value) -> None:
    """Write Softmax(Where(visible, scores, min(scores) - 20)), which compiles to one fused op.

    `scores` and the result are [1, heads, queries, keys], and `mask` broadcasts to that shape.
    """
    lowest, floor, masked = (
        Value(f"{out[0].name}.{part}", scores.encoding) for part in ("lowest", "floor", "masked")
    )
    margin = graph.constant(-MASK_MARGIN, Encoding(16, MASK_MARGIN / 65535, 65535))
    graph.op("ReduceMin", [scores, graph.integers([-1])], [lowest], keepdims=1)
    graph.op("Add", [lowest, margin], [floor])
    graph.op("Where", [graph.is_visible(mask), scores, floor], [masked])
    graph.op("Softmax", [masked], out, axis=-1)


def _matmul(graph: GraphBuilder, out: Sequence[Value], left: Value, right: Value) -> None:
    """Multiply [1, heads, I, J] by [1, heads, J, K]."""
    # onnxruntime-qnn silently narrows a MatMul's second uint16 operand to 8 bits, which would undo
    # a 16-bit KV cache. An Einsum becomes the same QNN op, with both operands left alone.
    if right.encoding and right.encoding.bits == 16:
        graph.op("Einsum", [left, right], out, equation="bhij,bhjk->bhik")
    else:
        graph.op("MatMul", [left, right], out)


RULES: dict[str, Rule] = {
    REQUANTIZE: lambda graph, out, x: graph.quantize(graph.dequantized(x), out[0]),
    SCATTER: lower_scatter,
    SLIDING_MASK: lower_sliding_mask,
    SWITCHED: lower_switched,
    WINDOW: lower_window,
    "add": _same("Add"),
    "cat": lambda graph, out, parts, axis=0: graph.op("Concat", parts, out, axis=axis),
    "delta_rule": lower_delta_rule,
    "embedding": _same("Gather"),
    "gelu": _same("Gelu", approximate="tanh"),
    "layer_norm": lambda graph, out, x, _, gain, bias, eps=1e-5, *__: graph.op(
        "LayerNormalization", [x, gain], out, axis=-1, epsilon=eps
    ),
    "linear": lower_linear,
    "masked_softmax": _masked_softmax,
    "matmul": _matmul,
    "mul": _same("Mul"),
    "patch_linear": lower_patch_linear,
    "permute": lambda graph, out, x, order: graph.op("Transpose", [x], out, perm=order),
    "reshape": lambda graph, out, x, shape: graph.op("Reshape", [x, graph.integers(shape)], out),
    "rms_norm": lambda graph, out, x, _, gain, eps: graph.op(
        "RMSNormalization", [x, gain], out, axis=-1, epsilon=eps
    ),
    "route": lower_route,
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
    graph: GraphBuilder,
    block: QuantizedBlock,
    prefix: str,
    bound: Mapping[str, str],
    rules: Mapping[str, Rule] = RULES,
) -> None:
    """Append a block. `bound` gives the graph's names for its inputs and outputs, and for any
    constant that the graph takes as an input."""

    # It is not recursive, since that cycle would keep the weights until a garbage collection.
    def resolve(arg: Any) -> Any:
        if not isinstance(arg, str):
            return arg
        name = bound.get(arg) or f"{prefix}.{arg}"
        if arg not in bound and (weight := block.weights.get(arg)) is not None:
            if weight.scales is not None:
                return Matrix(name, weight)
            kind = element_type(weight.data.dtype.name)
            name = graph.stored(name, weight.data, kind, weight.shape)
        return Value(name, block.encodings.get(arg))

    for op in block.ops:
        outputs = [resolve(name) for name in op.outputs]
        args = ([*map(resolve, arg)] if isinstance(arg, list) else resolve(arg) for arg in op.args)
        rules[op.target](graph, outputs, *args)
