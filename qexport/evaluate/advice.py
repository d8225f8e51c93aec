"""Sums the KL by kind of tensor, and suggests settings that reduce the largest contributions.

The error is usually spread over all layers, so a single tensor says little about what would help.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from qexport.checkpoint.layout import EMBEDDING_TENSOR, HEAD_TENSOR
from qexport.config.presets import calibration_tokens
from qexport.config.schema import Config
from qexport.report.results import KindError, TensorError

_LISTED_KINDS = 4
_TIGHT_HEADROOM = 1.05
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_RESIDUAL, _CACHES = "residual stream", {"key_cache": "key cache", "value_cache": "value cache"}


def kind_of(tensor: TensorError) -> str:
    """Name the kind that a tensor counts toward, such as "key cache" or "v_proj weights"."""
    last = tensor.name.rpartition(".")[2]
    if tensor.name == EMBEDDING_TENSOR:
        return "embedding"
    if tensor.name.startswith("lm_head"):
        return "head weights" if tensor.name == HEAD_TENSOR else "logits"
    if tensor.layer is None:
        return f"image encoder {tensor.kind}s"
    if tensor.kind == "weight":
        linear = _module_of(tensor).rpartition(".")[2]
        if linear == "dense":  # BERT has three
            linear = _LAYER_NUMBER.split(_module_of(tensor))[-1][1:]
        return f"{linear} weights" if tensor.bits < 16 else "16-bit weights, norms and biases"
    return (_CACHES | {"residual": _RESIDUAL}).get(last, "other activations")


def by_kind(tensors: Sequence[TensorError]) -> list[KindError]:
    """Sum the losses by kind and width, the largest first."""
    return [
        KindError(name, bits, sum(tensor.kl for tensor in members))
        for (name, bits), members in _grouped(tensors)
    ]


def advise(
    config: Config, tensors: Sequence[TensorError], has_wide_matmul: bool, measure: str = "KL"
) -> Iterator[str]:
    """Say where the loss is, and which setting reaches the largest kind.

    `has_wide_matmul` tells whether all the chips can have 16-bit weights and a 16-bit KV cache.
    """
    kinds, total = by_kind(tensors), max(sum(tensor.kl for tensor in tensors), 1e-30)
    listed = [
        f"{kind.name} {kind.kl:.2g} ({kind.kl / total:.0%})" for kind in kinds[:_LISTED_KINDS]
    ]
    if rest := kinds[_LISTED_KINDS:]:
        listed.append(f"all else {sum(kind.kl for kind in rest):.2g}")
    yield f"The {measure} that each kind of tensor causes, to first order: {', '.join(listed)}."
    worst = max(tensors, key=lambda tensor: tensor.kl)
    cause = "clipping" if worst.clipped else "rounding"
    yield f"Worst tensor: {worst.name}, whose {worst.bits}-bit {cause} causes {worst.kl:.2g}."
    for (name, _), kind in _grouped(tensors):
        is_clipped = sum(t.kl for t in kind if t.clipped) > sum(t.kl for t in kind) / 2
        # A vision encoder's patch embedding is always 8-bit, so no rule may name it.
        reachable = [tensor for tensor in kind if "patch_embed" not in tensor.name] or kind
        typical = replace(max(reachable, key=lambda tensor: tensor.kl), clipped=is_clipped)
        if remedy := _remedy(config, typical, has_wide_matmul):
            yield f"Most likely to help the {name}: {remedy}"
            return
        yield f"These chips have no finer format for the {name}."


def _grouped(tensors: Sequence[TensorError]) -> list[tuple[tuple[str, int], list[TensorError]]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[kind_of(tensor), tensor.bits].append(tensor)
    return sorted(groups.items(), key=lambda group: -sum(tensor.kl for tensor in group[1]))


def _module_of(weight: TensorError) -> str:
    """Return the module name that a rule must match. A side linear uses its main linear's."""
    return weight.name.removesuffix(".weight").removesuffix(".side")


def _remedy(config: Config, tensor: TensorError, has_wide_matmul: bool) -> str | None:
    """Choose the first change that applies. Those that cost nothing on the device come first."""
    recipe, activations = config.quantizer, config.quantizer.activations
    enough = calibration_tokens(recipe.rounding, recipe.effort)
    rotate = not recipe.rotate, "quantizer.rotate: true"
    gptq = recipe.rounding == "nearest", "quantizer.rounding: gptq"
    more_tokens = config.calibration.tokens < enough, f"calibration.tokens: {enough}"
    if tensor.kind == "cache" and tensor.bits == 8:
        changes = [rotate, (has_wide_matmul, "quantizer.kv_cache.bits: 16")]
        changes += [more_tokens] * tensor.clipped
    elif tensor.clipped:
        wider = f"quantizer.activations.headroom: {min(2 * activations.headroom, 16):g}"
        changes = [
            (activations.observer == "mse", "quantizer.activations.observer: minmax"),
            more_tokens,
            (True, f"calibration.data: text like the evaluation's, or {wider}"),
        ]
    elif tensor.kind != "weight":
        is_sinks = kind_of(tensor) == _RESIDUAL and not activations.shrink_sink
        tighter = f"quantizer.activations.headroom: {_TIGHT_HEADROOM}"
        changes = [
            rotate,
            (is_sinks, "quantizer.activations.shrink_sink: true"),
            (activations.headroom > _TIGHT_HEADROOM, tighter),
            (activations.observer == "minmax", "quantizer.activations.observer: mse"),
        ]
    elif tensor.name == EMBEDDING_TENSOR:
        changes = [(tensor.bits == 8, "quantizer.embedding.bits: 16"), rotate]
    elif tensor.bits == 16:
        changes = [rotate]
    else:
        can_widen = tensor.bits == 4 or has_wide_matmul
        glob = _LAYER_NUMBER.sub("*", _module_of(tensor))
        rule = f'quantizer.rules: [{{match: "{glob}", weights: {{bits: {2 * tensor.bits}}}}}]'
        if tensor.name == HEAD_TENSOR:
            changes = [(can_widen, f"quantizer.head.bits: {2 * tensor.bits}"), rotate, gptq]
        elif tensor.layer is None:  # a vision encoder's, which gets GPTQ only at 4 bits
            changes = [rotate, (can_widen, rule)]
        elif tensor.bits == 8:
            changes = [rotate, gptq, (can_widen, rule)]
        else:
            by_channel = recipe.weights.bits == 4 and not recipe.weights.block_size
            blocks = by_channel, f"quantizer.preset: w4a16-block, or {rule}"
            average = f"quantizer.average_bits: {min((recipe.average_bits or 4) + 0.5, 8):g}"
            widen = f"{average}, or {rule}" if recipe.weights.bits == 4 else rule
            widen = widen if config.evaluation.min_cosine is None else rule  # an embedder's
            changes = [gptq, rotate, more_tokens, blocks, (True, widen)]
    return next((change for applies, change in changes if applies), None)
