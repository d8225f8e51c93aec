"""Orders quantization recipes from the most accurate to the smallest.

They form a Pareto frontier of bytes against KL. Each point differs from the one before in one
module's format or in the KV cache's width: the change with the least expected KL per byte saved.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from qexport.config.presets import PRESETS
from qexport.config.recipe import Rule
from qexport.config.rules import Format, linear_modules
from qexport.model.spec import HEAD
from qexport.model.sublayers.experts import ROUTER
from qexport.plan import estimates
from qexport.plan.planner import Plan
from qexport.qnn.socs import BLOCK_WEIGHTS_ARCH
from qexport.stages.sensitivity import Sensitivities

_WIDE, _CHANNELS = Format(8), Format(4)
_BLOCK_SIZES = (32, 16)  # the first that divides a module's inputs
_CACHE = "KV cache"
_SEARCHED = {"preset", "weights", "head", "kv_cache", "average_bits", "rules"}


@dataclass(frozen=True)
class FrontierPoint:
    changes: int  # how many of the frontier's changes it applies
    saved_bytes: int  # saved from the bytes that are read per generated token
    expected_kl: float  # in addition to the first point's


@dataclass(frozen=True)
class _Change:
    part: str
    format: Format
    saved_bytes: int
    expected_kl: float


def four_bit_formats(plan: Plan) -> dict[str, list[Format]]:
    """List what each module could be on all the chips. One that a rule names stays as it is."""
    has_blocks = all(target.soc.htp_arch >= BLOCK_WEIGHTS_ARCH for target in plan.targets)
    formats = {}
    for name, module in linear_modules(plan.spec, plan.config.quantizer).items():
        inputs = module.shape[1]
        sizes = [
            size for size in _BLOCK_SIZES if has_blocks and size < inputs and not inputs % size
        ]
        sizes = [] if _is_stack(plan, name) else sizes
        if plan.keeps_grid and module.format.bits == 4 and not module.rules:
            formats[name] = [module.format]  # any other format would quantize it a second time
        elif not (module.rules or inputs % 2 or name.endswith(ROUTER)):
            formats[name] = [*(Format(4, size) for size in sizes[:1]), _CHANNELS]
    return formats


def _is_stack(plan: Plan, module: str) -> bool:
    return bool(plan.spec.experts and module.rpartition(".")[2] in plan.spec.experts.stacked)


def recipe_for(plan: Plan, formats: Mapping[str, Format], cache_bits: int | str) -> dict[str, Any]:
    """Write a `quantizer` section: the commonest format as its preset, and the rest as rules.

    The user's rules come last, where they win.
    """
    given, spec = plan.config.quantizer, plan.spec
    modules = linear_modules(spec, given)
    chosen = {
        name: m.format if m.rules else formats.get(name, _WIDE) for name, m in modules.items()
    }
    sizes = Counter[Format]()
    for name in chosen.keys() - {HEAD}:
        sizes[chosen[name]] += modules[name].size
    presets = {Format(preset.bits, preset.block_size): name for name, preset in PRESETS.items()}
    usual = max(presets, key=sizes.__getitem__)
    rules = [(HEAD, chosen[HEAD])] * (chosen[HEAD] != _WIDE and not modules[HEAD].rules)
    by_linear: dict[str, dict[str, Format]] = {}
    for layer, kind in enumerate(spec.layer_kinds):
        for linear in kind.linears:
            name = spec.module_name(layer, linear)
            if not modules[name].rules:
                by_linear.setdefault(f"*.{linear}", {})[name] = chosen[name]
    for glob, layers in by_linear.items():
        common = Counter(layers.values()).most_common(1)[0][0]
        rules += [(glob, common)] * (common != usual)
        rules += [(name, form) for name, form in layers.items() if form != common]
    is_coarse = any(form.bits == 4 for form in chosen.values())
    return {
        "preset": presets[usual],
        "embedding": {"bits": given.embedding.bits},
        "kv_cache": {"bits": cache_bits},
        "rounding": "gptq" if is_coarse else "nearest",
        **given.model_dump(exclude=_SEARCHED, exclude_unset=True),
        "rules": [
            *({"match": match, "weights": asdict(form)} for match, form in rules),
            *map(_standalone, given.rules),
        ],
    }


def _standalone(rule: Rule) -> dict[str, Any]:
    """Write a rule so that it means the same under any preset."""
    unused = set() if rule.weights.bits == 4 else {"block_size"}
    return {"match": rule.match, "weights": rule.weights.model_dump(exclude=unused)}


class ParetoFrontier:
    def __init__(self, plan: Plan, sensitivities: Sensitivities, cache_kl: float | None) -> None:
        """`cache_kl` is what an 8-bit cache costs; None if the chips have no other."""
        self._plan, self._top_bits = plan, 8 if cache_kl is None else 16
        changes = list(_module_changes(plan, sensitivities))
        if cache_kl is not None:
            narrow = plan.config.model_copy(deep=True)
            narrow.quantizer.kv_cache.bits = 8
            saved = estimates.kv_cache_bytes(plan.spec, narrow, plan.variants[-1])
            changes.append(_Change(_CACHE, _WIDE, saved, cache_kl))
        self._changes = sorted(changes, key=_kl_per_byte)
        self.points = [FrontierPoint(0, 0, 0.0)]
        for number, change in enumerate(self._changes, 1):
            last = self.points[-1]
            saved, kl = last.saved_bytes + change.saved_bytes, last.expected_kl + change.expected_kl
            self.points.append(FrontierPoint(number, saved, kl))

    def recipe(self, point: FrontierPoint) -> dict[str, Any]:
        formats = {change.part: change.format for change in self._changes[: point.changes]}
        return recipe_for(self._plan, formats, 8 if _CACHE in formats else self._top_bits)

    def eight_bit(self, cache_bits: int) -> FrontierPoint:
        """Place the recipe with 8-bit weights. With a narrowed cache it is off the frontier."""
        narrowed = [c for c in self._changes if c.part == _CACHE and cache_bits < self._top_bits]
        return FrontierPoint(
            0, sum(c.saved_bytes for c in narrowed), sum(c.expected_kl for c in narrowed)
        )


def _kl_per_byte(change: _Change) -> float:
    return change.expected_kl / change.saved_bytes


def _module_changes(plan: Plan, sensitivities: Sensitivities) -> Iterator[_Change]:
    modules = linear_modules(plan.spec, plan.config.quantizer)
    for name, costs in sensitivities.items():
        experts = plan.spec.experts if plan.switches_experts and _is_stack(plan, name) else None
        read, points = experts.chosen / experts.count if experts else 1, {}
        for form, kl in ({_WIDE: 0.0} | costs).items():
            stored = estimates.stored_bytes(replace(modules[name], format=form), form.bits)
            points[form] = round(read * stored), kl
        size, kl = points[_WIDE]
        # Along the convex hull, so that a module's changes sort in order.
        while steps := [
            _Change(name, form, size - other_size, max(other_kl - kl, 0))
            for form, (other_size, other_kl) in points.items()
            if other_size < size
        ]:
            yield (step := min(steps, key=_kl_per_byte))
            size, kl = points[step.format]
