"""Lowers a mixture of experts in its dense form, which computes every expert for every token.

An expert that a token did not choose has a share of 0, so it adds nothing even if it clips.

The NPU rounds a linear's accumulator down to a multiple of 256. An expert's weighted neurons are
small integers, so with 4-bit weights that bias is large, and all experts' and layers' add up. So
every other expert is given its share negated and is subtracted, which makes the biases cancel.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from qexport.ir.block import Encoding, Op, QuantizedBlock, Weight
from qexport.lower.builder import GraphBuilder, Value
from qexport.model.sublayers.experts import Experts

SIGNED_SHARE = Encoding(16, 1 / 32767, 32768)
_GROUP_NEURONS = 4096  # of the experts that run as one wide MLP; more spill from VTCM


def choose(
    graph: GraphBuilder, out: Value, weights: Value, scores: Value, chosen: int, normalizes: bool
) -> tuple[str, Value]:
    """Add the chosen experts' indices and shares, each [T, chosen].

    TopK runs in float16, so its values are not used.
    """
    flat_weights, flat_scores = (
        Value(f"{out.name}.{name}", x.encoding) for name, x in (("all", weights), ("by", scores))
    )
    for x, flat in ((weights, flat_weights), (scores, flat_scores)):
        graph.op("Reshape", [x, graph.integers([graph.tokens, -1])], [flat])
    best, wide, indices = (f"{out.name}.{part}" for part in ("best", "wide", "indices"))
    graph.node("TopK", [graph.dequantized(flat_scores), graph.integers([chosen])], [best, wide])
    graph.node("Cast", [wide], [indices], to=TensorProto.INT32)
    kept = Value(f"{out.name}.kept", weights.encoding)
    graph.op("GatherElements", [flat_weights, indices], [kept], axis=1)
    if not normalizes:
        return indices, kept
    total = Value(f"{out.name}.total", Encoding(16, chosen / 65535, 0))
    graph.op("ReduceSum", [kept, graph.integers([1])], [total], keepdims=1)
    graph.op("Div", [kept, total], [shares := Value(f"{out.name}.shares", out.encoding)])
    return indices, shares


def scatter(graph: GraphBuilder, indices: str, shares: Value, count: int) -> Value:
    """Add every expert's share, [T, experts]."""
    zeros = np.zeros((graph.tokens, count), np.uint16)
    stored = graph.stored(f"no_shares.{graph.tokens}", zeros, TensorProto.UINT16, zeros.shape)
    result = Value(f"{shares.name}.scattered", shares.encoding)
    graph.op("ScatterElements", [Value(stored, shares.encoding), indices, shares], [result], axis=1)
    return result


def lower_route(
    graph: GraphBuilder,
    out: Sequence[Value],
    weights: Value,
    scores: Value,
    chosen: int,
    normalizes: bool,
    count: int,
) -> None:
    flat = scatter(graph, *choose(graph, out[0], weights, scores, chosen, normalizes), count)
    graph.op("Reshape", [flat, graph.integers([1, 1, -1, count])], out)


def expert_ops(block: QuantizedBlock) -> tuple[Sequence[Op], Op, Sequence[Op], Sequence[Op]]:
    """Divide a layer's ops: those before `route`, that op, those of the slots, and the rest."""
    targets = [op.target for op in block.ops]
    first, last = targets.index("route"), targets.index("sum_slots") + 1
    return block.ops[:first], block.ops[first], block.ops[first + 1 : last], block.ops[last:]


def with_every_expert(block: QuantizedBlock, experts: Experts) -> QuantizedBlock:
    """Replace the slots with wide MLPs, each of a group of experts."""
    before, route, (*widening, weigh, down, total), after = expert_ops(block)
    ops, width = [*before, replace(route, args=(*route.args, experts.count))], experts.inner_size
    encodings, weights = dict(block.encodings), dict(block.weights)

    def add(target: str, args: Sequence[object], like: str, *labels: object) -> list[str]:
        names = [f"{like}.{label}" for label in labels]
        encodings.update(dict.fromkeys(names, encodings[like]))
        ops.append(Op(target, tuple(args), tuple(names)))
        return names

    def part(name: str, own: range) -> str:
        height = weights[name].shape[0] // experts.count
        label = f"{name}.{own.start}"
        weights[label] = weights[name].rows(slice(own.start * height, own.stop * height))
        return label

    results, size = [], max(_GROUP_NEURONS // width, 1)
    for first in range(0, experts.count, size):
        group = range(first, min(first + size, experts.count))
        for op in widening:
            if op.target == "expert_linear":
                add("linear", [op.args[0], part(op.args[1], group)], op.outputs[0], first)
            else:
                add(op.target, [f"{name}.{first}" for name in op.args], op.outputs[0], first)
        # A linear of zeros and ones spreads the shares six times as fast as broadcasting does.
        signs = np.resize(np.array([127, -127], np.int8), experts.count)
        ones = np.diag(signs)[group].repeat(width, 0)
        weights[f"spread.{first}"] = Weight(ones, 8, np.full((len(ones), 1), 1 / 127, np.float32))
        spread = add("linear", [route.outputs[0], f"spread.{first}"], route.outputs[0], first)
        encodings[spread[0]] = SIGNED_SHARE
        inner = add("mul", [f"{weigh.args[0]}.{first}", *spread], weigh.outputs[0], f"from{first}")
        if len(group) > 1:
            inner = add(
                "split_with_sizes", [*inner, [width] * len(group), 3], weigh.outputs[0], *group
            )
        for expert, x in zip(group, inner, strict=True):
            own = part(down.args[1], range(expert, expert + 1))
            results += add("linear", [x, own], down.outputs[0], expert)
    for expert in range(1, experts.count):
        results[:2] = add("sub" if expert % 2 else "add", results[:2], total.outputs[0], expert)
    ops[-1] = replace(ops[-1], outputs=total.outputs)
    return replace(block, ops=(*ops, *after), encodings=encodings, weights=weights)
