"""Makes an embedding model's masks, RoPE tables and pooling from the inputs that Genie writes.

Genie puts the padding before the text. It gives integers alone, so each tensor is looked up in a
small table. Genie's own RoPE tables would start at the padding, and are not used.
"""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from qexport.ir.block import Array, Encoding, QuantizedBlock
from qexport.lower.builder import GraphBuilder, Value
from qexport.model.embedder import EmbedderSpec, EncoderSpec
from qexport.model.sublayers.declarations import MASK_ENCODING

_MASK = Encoding(16, *MASK_ENCODING)
_HIDDEN = -60.0  # a score that softmax takes to zero


def bind_inputs(graph: GraphBuilder, spec: EmbedderSpec, block: QuantizedBlock) -> dict[str, str]:
    """Add those of a block's inputs that the graph lacks, and return all their names."""
    names = {"mask", "cos", "sin", "shares"} & {name for op in block.ops for name in op.inputs}
    for name in filter(graph.is_new, sorted(names)):
        result = Value(name, block.encodings[name])
        if name == "shares":
            _shares(graph, spec, result)
        elif name == "mask" and isinstance(spec.body, EncoderSpec):
            _look_up(graph, np.array([_HIDDEN, 0]), "attention_mask", result)
        elif name == "mask":
            padding = _look_up(graph, np.array([_HIDDEN, 0]), "attention_mask", Value("pad", _MASK))
            later = np.triu(np.full((1, 1, spec.length, spec.length), _HIDDEN), 1)
            graph.op("Add", [padding, _constant(graph, later, Value("causal", _MASK))], [result])
        else:
            assert not isinstance(spec.body, EncoderSpec)
            frequencies = [frequency for rope in spec.body.ropes for frequency in rope.frequencies]
            table = getattr(np, name)(np.outer(range(spec.length), frequencies))
            _look_up(graph, table, "position_ids", result)
    return {name: name for name in names}


def without_cache(block: QuantizedBlock) -> QuantizedBlock:
    """Rewrite a decoder's layer to attend to the new tokens alone."""
    past, renamed, ops = {"past_key", "past_value"}, dict[str, str](), []
    for op in block.ops:
        if op.inputs[0] not in past:
            args = (renamed.get(arg, arg) if isinstance(arg, str) else arg for arg in op.args)
            ops.append(replace(op, args=tuple(args)))
        elif op.target == "cat":
            renamed[op.outputs[0]] = op.inputs[1]
        else:
            past.update(op.outputs)
    return replace(block, ops=tuple(ops))


def _shares(graph: GraphBuilder, spec: EmbedderSpec, result: Value) -> None:
    """Make the tokens' shares of the vector, [1, 1, 1, T], as a softmax of 0 for those pooled."""
    scores = np.full(spec.length, 0 if spec.pooling.mode == "mean" else _HIDDEN)
    if spec.pooling.mode == "lasttoken":
        scores[-1] = 0
        total = _constant(graph, scores.reshape(1, 1, 1, -1), Value("pooled", _MASK))
    else:
        scores[0] = 0
        total = _look_up(graph, scores, "position_ids", Value("pooled", _MASK))
    # Genie insists on the token types, which are all 0.
    for index, table in (("attention_mask", [_HIDDEN, 0]), ("token_type_ids", [0, 0])):
        term = _look_up(graph, np.array(table), index, Value(f"{index}.scores", _MASK))
        graph.op("Add", [total, term], [total := Value(f"{index}.total", _MASK)])
    graph.op("Softmax", [total], [result], axis=-1)


def _constant(graph: GraphBuilder, values: Array, like: Value) -> Value:
    assert like.encoding
    data = like.encoding.quantize(values)
    name = graph.stored(f"{like.name}.table", data, TensorProto.UINT16, data.shape)
    return Value(name, like.encoding)


def _look_up(graph: GraphBuilder, table: Array, index: str, result: Value) -> Value:
    """Gather by an input, [1, T]: numbers into [1, 1, 1, T], or rows into [1, 1, T, C]."""
    rows = Value(f"{result.name}.rows", result.encoding)
    graph.op("Gather", [_constant(graph, table.reshape(len(table), -1), result), index], [rows])
    shape = [1, 1, -1, table.shape[1]] if table.ndim > 1 else [1, 1, 1, -1]
    graph.op("Reshape", [rows, graph.integers(shape)], [result])
    return result
