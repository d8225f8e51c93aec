"""Regroups a layer's query heads into the shapes that the NPU runs fastest at each step size.

From the query projection to the weighted values, each op treats every head of every token on its
own, and the heads of a KV group share all their encodings. So those rows can be arranged in any
way without changing a value. Here they become pieces, [1, 1, rows, D], that each run a copy of
these ops:

- for a step of one token, a piece is a group's heads, which then read their keys and values once;
- for a longer step, a piece is one head's tokens, since a whole group's scores overflow VTCM.

Both are slices of the projection's channels, so the transposes around attention fall away.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qexport.model.spec import ModelSpec
from qexport.quantized import Op, QuantizedBlock


@dataclass(frozen=True)
class _QueryPath:
    """The ops that depend on the queries, in the order that `Block.attend` has them."""

    projected: str  # [1, 1, T, heads x D]
    by_head: str  # the same, as [1, T, heads, D]
    shared: list[Op]  # on all heads at once: the norm, RoPE and the Hadamard
    transpose: Op  # to [1, heads, T, D], somewhere among those
    split: Op  # into groups
    groups: list[list[Op]]  # for each group, from its scores to its weighted values
    attended: str  # [1, 1, T, heads x D]
    before: list[Op]  # the block's other ops
    after: list[Op]


def regroup_attention(block: QuantizedBlock, spec: ModelSpec, tokens: int) -> QuantizedBlock:
    """The same layer, for steps of exactly `tokens`."""
    path, encodings = _find_query_path(block), dict(block.encodings)
    count = spec.num_key_value_heads if tokens == 1 else spec.num_attention_heads
    rows = [1, 1, -1, spec.head_dim]
    ops, inputs, outputs = [], [], []
    for piece in range(count):
        group = piece * spec.num_key_value_heads // count
        original = [*path.shared, *path.groups[group]]
        weighted = original[-1].outputs[0]
        # An output that is the same tensor as an earlier one, now that the piece is rows.
        same = {
            path.transpose.outputs[0]: path.transpose.inputs[0],
            path.split.outputs[group]: path.split.inputs[0],
        }
        if tokens == 1:
            original.insert(0, Op("reshape", (path.projected, rows), (path.by_head,)))
            original.append(Op("reshape", (weighted, [1, 1, 1, -1]), (path.attended,)))
        else:
            same = {path.by_head: path.projected, path.attended: weighted} | same
        own = [path.projected, *(name for op in original for name in op.outputs)]
        names = {name: f"{name}.{piece}" for name in own}
        encodings |= {names[name]: encodings[name] for name in own}
        for later, earlier in same.items():
            names[later] = names[earlier]
        ops += [
            Op(op.target, _renamed(op.args, names), _renamed(op.outputs, names)) for op in original
        ]
        inputs.append(names[path.projected])
        outputs.append(names[path.attended])
    width = spec.num_attention_heads * spec.head_dim // count
    split = Op("split_with_sizes", (path.projected, [width] * count, -1), tuple(inputs))
    join = Op("cat", (outputs, -1), (path.attended,))
    return replace(block, ops=(*path.before, split, *ops, join, *path.after), encodings=encodings)


def _renamed(items: Sequence[Any], names: Mapping[str, str]) -> tuple[Any, ...]:
    def rename(item: Any) -> Any:
        if isinstance(item, list):
            return [rename(part) for part in item]
        return names.get(item, item) if isinstance(item, str) else item

    return tuple(map(rename, items))


def _find_query_path(block: QuantizedBlock) -> _QueryPath:
    start = next(n for n, op in enumerate(block.ops) if "q_proj.weight" in op.inputs)
    stop = next(n for n, op in enumerate(block.ops) if "o_proj.weight" in op.inputs)
    before, dependent = list(block.ops[: start + 1]), set(block.ops[start].outputs)
    ops = []
    for op in block.ops[start + 1 : stop]:
        if dependent.isdisjoint(op.inputs):
            before.append(op)
        else:
            ops.append(op)
            dependent.update(op.outputs)
    while ops[0].target != "reshape":  # the projection's bias
        before.append(ops.pop(0))

    to_heads, *middle, join, transpose_back, from_heads = ops
    assert (join.target, transpose_back.target) == ("cat", "permute")
    (transpose,) = (op for op in middle if op.target == "permute")
    middle.remove(transpose)
    at = max(n for n, op in enumerate(middle) if op.target == "split_with_sizes")
    groups: list[list[Op]] = [[] for _ in middle[at].outputs]
    group_of = dict(zip(middle[at].outputs, groups, strict=True))
    for op in middle[at + 1 :]:
        group = next(group_of[name] for name in op.inputs if name in group_of)
        group.append(op)
        group_of[op.outputs[0]] = group
    return _QueryPath(
        projected=to_heads.inputs[0],
        by_head=to_heads.outputs[0],
        shared=middle[:at],
        transpose=transpose,
        split=middle[at],
        groups=groups,
        attended=from_heads.outputs[0],
        before=before,
        after=list(block.ops[stop:]),
    )
