"""Describes tensors that another library stored in its own layout, under transformers' names."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qexport.checkpoint.tensors import StoredTensor, are_equal

Shape = tuple[int, ...]
Rows = tuple[str, range]  # a module of transformers' model, and some of its outputs

# transformers stores these norms' gains less 1. MLX adds the 1 when it transposes the model's
# convolutions, so a transposed convolution shows that the norms were changed too.
_MLX_SHIFTED_NORMS = {
    "qwen3_5_text": re.compile(r"model\.(norm|layers\..*(_layernorm|\.[qk]_norm))\.weight"),
}
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,5})\.((?:gate|up|down)_proj|w[123])\.weight")
_GRANITE_EXPERTS = {
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
    "router.layer.weight": "router.weight",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Converted(StoredTensor):
    """A tensor that is made from the rows of stored ones. It is named after the first of them."""

    parts: tuple[tuple[StoredTensor, slice], ...]
    channels_last: bool  # a convolution's input channels are its last axis, not its second
    offset: float  # to add to every value


def is_same(first: StoredTensor, second: StoredTensor) -> bool:
    """Tell whether two tensors are known to hold the same values."""
    if isinstance(first, Converted) or isinstance(second, Converted):
        return first == second
    return are_equal(first, second)


def regrouped(
    tensors: Mapping[str, StoredTensor], others: Mapping[str, Sequence[Rows]]
) -> dict[str, StoredTensor]:
    """Split or join the projections that are fused otherwise than in transformers' model."""
    result = dict(tensors)
    pieces: dict[str, list[tuple[int, StoredTensor, slice]]] = defaultdict(list)
    for name, tensor in tensors.items():
        module, _, parameter = name.rpartition(".")
        places = [(f"{target}.{parameter}", rows) for target, rows in others.get(module, ())]
        fits = tensor.shape[:1] == (sum(len(rows) for _, rows in places),)
        if places and fits and not any(target in tensors for target, _ in places):
            del result[name]
            start = 0
            for target, rows in places:
                pieces[target].append((rows.start, tensor, slice(start, start + len(rows))))
                start += len(rows)
    for name, found in pieces.items():
        parts = [(tensor, rows) for _, tensor, rows in sorted(found, key=lambda piece: piece[0])]
        if len(widths := {tensor.shape[1:] for tensor, _ in parts}) == 1:
            height = sum(rows.stop - rows.start for _, rows in parts)
            result[name] = _converted(parts, (height, *widths.pop()))
    return result


def stacked_experts(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Give the experts as transformers holds them: [experts, outputs, inputs], gate before up."""
    result, pieces = {}, defaultdict[str, dict[tuple[int, bool], StoredTensor]](dict)
    for name, tensor in tensors.items():
        if match := _ONE_EXPERT.fullmatch(name):
            stack = "down_proj" if match[3] in ("down_proj", "w2") else "gate_up_proj"
            pieces[f"{match[1]}.{stack}"][int(match[2]), match[3] in ("up_proj", "w3")] = tensor
        else:
            module, found, rest = name.partition(".block_sparse_moe.")
            result[module + found + _GRANITE_EXPERTS.get(rest, rest)] = tensor
    for name, own in pieces.items():
        count, halves = max(own)[0] + 1, 1 + name.endswith("up_proj")
        shapes = {tensor.shape for tensor in own.values()}
        if len(own) == count * halves and len(shapes) == 1 and len(shape := shapes.pop()) == 2:
            parts = [(own[place], slice(None)) for place in sorted(own)]
            result[name] = _converted(parts, (count, halves * shape[0], shape[1]))
    return result


def from_mlx(
    tensors: Mapping[str, StoredTensor], expected: Mapping[str, Shape], model_type: str
) -> dict[str, StoredTensor]:
    """Undo what MLX does to convolutions and norms. Any other checkpoint is left as it is."""
    changed = {
        name: _converted([(tensor, slice(None))], shape, channels_last=True)
        for name, shape in expected.items()
        if len(shape) > 2 and name.endswith(".weight") and (tensor := tensors.get(name))
        if shape != tensor.shape == (shape[0], *shape[2:], shape[1])
    }
    norms = _MLX_SHIFTED_NORMS.get(model_type)
    if norms and changed:
        for name in filter(norms.fullmatch, tensors):
            changed[name] = _converted(
                [(tensors[name], slice(None))], tensors[name].shape, offset=-1
            )
    return {**tensors, **changed}


def _converted(
    parts: Sequence[tuple[StoredTensor, slice]],
    shape: Shape,
    channels_last: bool = False,
    offset: float = 0,
) -> StoredTensor:
    first = parts[0][0]
    return Converted(
        first.file,
        first.name,
        first.dtype,
        shape,
        first.span,
        parts=tuple(parts),
        channels_last=channels_last,
        offset=offset,
    )
