"""The ops that adapt a graph to the inputs that GenieX's drivers write."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from qexport.genie.interface import Variant, layer_cache
from qexport.ir.block import Array, Encoding, Op, QuantizedBlock
from qexport.lower.builder import GraphBuilder, Value
from qexport.model.spec import ModelSpec

SLIDING_MASK = "sliding_mask"
COUNTS = Encoding(16, 1.0, 0)  # holds whole numbers of tokens exactly


def derive_mask(
    block: QuantizedBlock, spec: ModelSpec, variant: Variant, layer: int
) -> QuantizedBlock:
    """Rewrite a sliding layer to take the full-length mask, and to work out its own from that."""
    past = layer_cache(spec, variant, layer)[1] - variant.tokens
    sizes = spec.sliding_windows[layer], past, variant.context
    ops = [
        replace(op, args=(op.args[0], SLIDING_MASK)) if op.target == "masked_softmax" else op
        for op in block.ops
    ]
    derived = replace(block, ops=(Op(SLIDING_MASK, ("mask", *sizes), (SLIDING_MASK,)), *ops))
    return derived.with_encoding(SLIDING_MASK, block.encodings["mask"])


def sliding_mask_name(spec: ModelSpec, variant: Variant, layer: int) -> str:
    """Name the derived mask, which all layers with a cache of the same length share."""
    return f"{SLIDING_MASK}_{layer_cache(spec, variant, layer)[1]}"


def lower_sliding_mask(
    graph: GraphBuilder, out: Sequence[Value], mask: Value, window: int, past: int, context: int
) -> None:
    """Make a mask, [1, 1, T, past + T], from the full-length one, [1, 1, T, context].

    A cache holds its n tokens in its first slots, the oldest first, and the full mask tells n. The
    step's token r sees slot c if c < n and n + r - c < window.
    """
    if not graph.is_new(name := out[0].name):
        return
    assert mask.encoding is not None
    tokens, slots = graph.tokens, np.arange(past)

    def counts(part: str, values: Array) -> Value:
        data = COUNTS.quantize(values)
        key = f"{name}.{part}.{tokens}.{context}"
        return Value(graph.stored(key, data, TensorProto.UINT16, data.shape), COUNTS)

    def is_less(part: str, left: Value, right: Value) -> str:
        graph.node("Less", [graph.dequantized(left), graph.dequantized(right)], [f"{name}.{part}"])
        return f"{name}.{part}"

    numbered, held, reach = (Value(f"{name}.{n}", COUNTS) for n in ("numbered", "held", "reach"))
    near, old, new = (Value(f"{name}.{part}", mask.encoding) for part in ("near", "old", "new"))
    numbers = np.pad(np.arange(1, context - tokens + 1).clip(max=past), (0, tokens))
    choices = counts("numbers", numbers), graph.constant(0, COUNTS)
    graph.op("Where", [graph.is_visible(mask), *choices], [numbered])
    graph.op("ReduceMax", [numbered, graph.integers([-1])], [held], keepdims=1)
    graph.op("Add", [held, counts("rows", np.arange(tokens)[:, None])], [reach])
    seen, hidden = (graph.constant(value, mask.encoding) for value in (0, -math.inf))
    is_near = is_less("is_near", reach, counts("ends", slots + window))
    graph.op("Where", [is_near, seen, hidden], [near])
    graph.op("Where", [is_less("is_held", counts("slots", slots), held), near, hidden], [old])
    graph.op("Slice", [mask, *(graph.integers([n]) for n in (context - tokens, context, 3))], [new])
    graph.op("Concat", [old, new], out, axis=3)


def spread_rows(graph: GraphBuilder, packed: Value, mask: str, name: str) -> None:
    """Put the first rows of `packed`, [1, T, C], where `mask`, [1, T], is 1, and zeros elsewhere.

    The result is [1, 1, T, C]. The other rows of `packed` may hold anything.
    """
    assert packed.encoding is not None
    flags, index = f"{mask}.flags", f"{mask}.index"
    if graph.is_new(index):
        graph.node("Cast", [mask], [flags], to=TensorProto.INT32)
        graph.node("CumSum", [flags, graph.integers(1, "int32")], [f"{mask}.count"])
        graph.node("Mul", [f"{mask}.count", flags], [index])
    padded = Value(f"{name}.padded", packed.encoding)
    zero = graph.constant(0, packed.encoding)
    graph.op("Pad", [packed, graph.integers([0, 1, 0, 0, 0, 0]), zero], [padded])
    graph.op("Gather", [padded, index], [Value(name, packed.encoding)], axis=1)


def keep_inputs(graph: GraphBuilder, inputs: Sequence[Value], output: Value) -> None:
    """Copy each input's first value to an output, since the compiler drops an unread input."""
    firsts = [Value(f"{value.name}.first", value.encoding) for value in inputs]
    for value, first in zip(inputs, firsts, strict=True):
        corner = Value(f"{value.name}.corner", value.encoding)
        graph.op("Slice", [value, *map(graph.integers, ([0, 0], [1, 1], [-2, -1]))], [corner])
        graph.op("Reshape", [corner, graph.integers([1, 1])], [first])
    graph.op("Concat", firsts, [output], axis=1)
