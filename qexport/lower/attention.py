"""Regroups a layer's query heads into the shapes that the NPU runs fastest at each step size.

From the query projection to the weighted values, each op treats every head of every token
independently, and the heads of a KV group share all encodings. So these rows can be rearranged
without changing any value. Each head becomes a slice of the projection's channels, [1, 1, T, D],
with a separate copy of the norm, RoPE and the Hadamard transform, which removes the transpose of
the queries. Then:

- in a decode step, a group's heads become rows of one matmul, which reads the KV cache only once;
- in a prefill step, each head attends separately, since a whole group's scores overflow VTCM.

The slices are the same at every step size. The compiler partitions the projection's weights along
them, and graphs can share only weights that are partitioned identically.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qexport.ir.block import Encoding, Op, QuantizedBlock
from qexport.model.sublayers.attention import Attention

_MOST_MASK_VALUES = 1 << 19


@dataclass(frozen=True)
class _QueryPath:
    """The ops that depend on the queries, in the order that `Attention.inner` has them."""

    projected: str  # [1, 1, T, heads x D]
    by_head: str  # the same, as [1, T, heads, D]
    shared: list[Op]  # on all heads at once: the norm, a transpose, RoPE and the Hadamard
    split: Op  # into groups
    groups: list[list[Op]]  # for each group, from its scores to its weighted values
    join: Op  # of the groups' results
    attended: str  # [1, 1, T, heads x D]
    before: list[Op]  # the block's other ops
    after: list[Op]


def regroup_attention(block: QuantizedBlock, attention: Attention, tokens: int) -> QuantizedBlock:
    """Rewrite the layer for steps of exactly `tokens`."""
    path, encodings = _find_query_path(block), dict(block.encodings)
    heads, group_size = attention.heads, attention.heads // len(path.groups)
    slices = [f"{path.by_head}.{head}" for head in range(heads)]
    encodings |= dict.fromkeys(slices, encodings[path.by_head])
    ops = [
        Op("split_with_sizes", (path.projected, [attention.head_dim] * heads, -1), tuple(slices))
    ]

    def copy(original: Sequence[Op], source: str, piece: str, number: int) -> str:
        """Append ops that read `piece` in place of `source`, and return their result."""
        names, result = {source: piece}, piece
        for op in original:
            if op.target == "permute":  # to [1, heads, T, D], which one head is already
                names[op.outputs[0]] = names[op.inputs[0]]
                continue
            names |= {name: f"{name}.{number}" for name in op.outputs}
            encodings.update({names[name]: encodings[name] for name in op.outputs})
            ops.append(Op(op.target, _renamed(op.args, names), _renamed(op.outputs, names)))
            result = names[op.outputs[0]]
        return result

    queries = [copy(path.shared, path.by_head, slices[head], head) for head in range(heads)]
    results = []
    for number, (source, group) in enumerate(zip(path.split.outputs, path.groups, strict=True)):
        group_heads = range(number * group_size, (number + 1) * group_size)
        if tokens > 1 or group_size == 1:
            results += [copy(group, source, queries[head], head) for head in group_heads]
        else:
            ops.append(Op("cat", ([queries[head] for head in group_heads], 2), (source,)))
            flatten = Op("reshape", (group[-1].outputs[0], [1, 1, 1, -1]), (path.attended,))
            results.append(copy([*group, flatten], source, source, number))
    ops.append(Op("cat", (results, -1), (path.attended,)))
    return replace(block, ops=(*path.before, *_one_split(ops), *path.after), encodings=encodings)


def batch_groups(block: QuantizedBlock) -> tuple[QuantizedBlock, dict[str, list[Encoding]]]:
    """Rewrite a layer for the host, so that one chain of ops attends for all KV groups.

    The chain's tensors are [groups, heads of a group, T, ...]. Return the block, and for each of
    those tensors the encoding of each group.
    """
    if sum(op.target == "masked_softmax" for op in block.ops) < 2:
        return block, {}
    path, made_by = _find_query_path(block), {name: op for op in block.ops for name in op.outputs}
    (chain, *_), split = path.groups, path.split
    by_group = [len(path.groups), split.args[1][0], 0, 0]  # ONNX keeps a size that is given as 0
    changed = {
        split.outputs: Op("reshape", (split.args[0], by_group), split.outputs[:1]),
        path.join.outputs: Op("reshape", (chain[-1].outputs[0], [1, -1, 0, 0]), path.join.outputs),
    }
    for product in (op for op in chain if op.target == "matmul"):
        cache = made_by[product.args[1]]  # joins one group's past and new keys or values
        unsplit = [made_by[name].args[0] for name in cache.args[0]]
        changed[cache.outputs] = replace(cache, args=(unsplit, cache.args[1]))
    ops, needed = [], set(block.outputs)
    for op in (changed.get(op.outputs, op) for op in reversed(block.ops)):
        if needed.intersection(op.outputs):
            ops.append(op)
            needed.update(op.inputs)
    encodings = {
        same[0].outputs[0]: [block.encodings[op.outputs[0]] for op in same]
        for same in zip(*path.groups, strict=True)
    }
    return replace(block, ops=tuple(reversed(ops))), encodings


def split_constant_mask(block: QuantizedBlock, tokens: int) -> QuantizedBlock:
    """Take each head's softmax a band of queries at a time, if its constant mask is large.

    The compiler cannot prepare a masked softmax whose constant mask has about a million values.
    """
    band = max(_MOST_MASK_VALUES // tokens // 32 * 32, 32)
    bands = [slice(start, min(start + band, tokens)) for start in range(0, tokens, band)]
    if len(bands) == 1:
        return block
    ops, encodings, weights = [], dict(block.encodings), dict(block.weights)

    def parts(name: str) -> list[str]:
        names = [f"{name}.band{rows.start}" for rows in bands]
        encodings.update(dict.fromkeys(names, encodings[name]))
        return names

    for op in block.ops:
        if op.target != "masked_softmax":
            ops.append(op)
            continue
        scores, masks, results = map(parts, (*op.args, *op.outputs))
        whole, sizes = weights[op.args[1]], [rows.stop - rows.start for rows in bands]
        for name, rows in zip(masks, bands, strict=True):
            weights[name] = replace(whole, data=whole.data[:, :, rows])
        ops.append(Op("split_with_sizes", (op.args[0], sizes, 2), tuple(scores)))
        ops += [Op(op.target, (s, m), (r,)) for s, m, r in zip(scores, masks, results, strict=True)]
        ops.append(Op("cat", (results, 2), op.outputs))
    return replace(block, ops=tuple(ops), encodings=encodings, weights=weights)


def _one_split(ops: list[Op]) -> list[Op]:
    """Merge the split into heads with RoPE's split into halves, if one directly follows the other.

    This leaves the compiler fewer ops to merge.
    """
    by_head, *rest = ops
    halvings = [op for op in rest if op.target == by_head.target and op.args[0] in by_head.outputs]
    if not halvings:
        return ops
    sizes = [size for op in halvings for size in op.args[1]]
    halves = tuple(name for op in halvings for name in op.outputs)
    direct = Op(by_head.target, (by_head.args[0], sizes, -1), halves)
    return [direct, *(op for op in rest if op.outputs[0] not in halves)]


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

    after = list(block.ops[stop:])
    while ops[-1].target != "reshape":  # the gate
        after.insert(0, ops.pop())

    to_heads, *middle, join, transpose_back, from_heads = ops
    assert (join.target, transpose_back.target) == ("cat", "permute")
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
        split=middle[at],
        groups=groups,
        join=join,
        attended=from_heads.outputs[0],
        before=before,
        after=after,
    )
