"""Which weight format each linear gets, from the recipe and its rules."""

import fnmatch
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial

from qexport.checkpoint.layout import stored_module
from qexport.config.presets import preset_with
from qexport.config.recipe import Recipe
from qexport.model.embedder import EmbedderSpec, EncoderSpec
from qexport.model.spec import HEAD, ModelSpec
from qexport.model.sublayers.experts import ROUTER

# A glob without one of these words leaves the vision encoder alone.
_VISION_WORDS = re.compile("vision|visual|connector|projector")


@dataclass(frozen=True, slots=True)
class Format:
    bits: int
    block_size: int | None = None


@dataclass(frozen=True, slots=True)
class Module:
    name: str
    shape: tuple[int, int]
    format: Format
    rules: tuple[int, ...]  # the position of the rule that decided it; empty if none matches

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]


def linear_modules(spec: ModelSpec, recipe: Recipe) -> dict[str, Module]:
    """List every linear by its Hugging Face name, the head last."""
    module = partial(_module, recipe, _match(spec, recipe).last_match)
    decoder = Format(recipe.weights.bits, recipe.weights.block_size)
    defaults: dict[str, Format] = {}
    for sublayer in (each for kind in spec.layer_kinds for each in kind.sublayers):
        defaults |= dict.fromkeys(sublayer.delicate, Format(max(decoder.bits, 8)))
        # With blocks, a step would have to read every expert.
        defaults |= dict.fromkeys(sublayer.stacked, Format(decoder.bits))
    modules = [
        module(names, shape, defaults.get(names[0].rpartition(".")[2], decoder))
        for shape, names in _decoder_linears(spec)
    ]
    # A coarser router would send tokens to other experts, and saves nothing.
    modules = [
        replace(m, format=Format(8)) if m.name.endswith(ROUTER) and m.format.bits < 8 else m
        for m in modules
    ]
    head = Format(recipe.head.bits, recipe.weights.block_size)
    modules.append(module((HEAD,), (spec.vocab_size, spec.hidden_size), head))
    return {module.name: module for module in modules}


def vision_modules(spec: ModelSpec, recipe: Recipe) -> dict[str, Module]:
    """List the vision encoder's linears. They are 8-bit unless a rule names them.

    No rule applies to the stem.
    """
    module = partial(_module, recipe, _match(spec, recipe).last_match)
    shapes = spec.vision.named_linears if spec.vision else {}
    return {name: module((name,), shape, Format(8)) for name, shape in shapes.items()}


def embedder_modules(spec: EmbedderSpec, recipe: Recipe) -> tuple[dict[str, Module], list[int]]:
    """List the linears of an embedding model's layers, and the rules that match none of them."""
    if not isinstance(body := spec.body, EncoderSpec):
        modules = {name: m for name, m in linear_modules(body, recipe).items() if name != HEAD}
        return modules, unmatched_rules(body, recipe)
    shapes = {
        body.module_name(layer, linear): shape
        for layer, kind in enumerate(body.layer_kinds)
        for linear, shape in kind.linears.items()
    }
    matches = _match_globs(frozenset(shapes), tuple(rule.match for rule in recipe.rules))
    module = partial(_module, recipe, matches.last_match)
    usual = Format(recipe.weights.bits, recipe.weights.block_size)
    return {n: module((n,), shape, usual) for n, shape in shapes.items()}, sorted(matches.unmatched)


def _module(
    recipe: Recipe,
    last_match: dict[str, int],
    names: tuple[str, ...],
    shape: tuple[int, int],
    default: Format,
) -> Module:
    rules = tuple(sorted(last_match[name] for name in names if name in last_match)[-1:])
    form = recipe.rules[rules[0]].weights if rules else default
    # One block per row is per-channel quantization, and the compiler needs it declared as such.
    block_size = form.block_size if form.bits == 4 and form.block_size != shape[1] else None
    return Module(names[0], shape, Format(form.bits, block_size), rules)


def default_max_kl(spec: ModelSpec, recipe: Recipe) -> float:
    """Compute the default KL limit.

    The modules' errors add up, so each weight format contributes its preset's limit, in proportion
    to its share of the model.
    """
    # Every preset's gate allows for an 8-bit head.
    modules = linear_modules(spec, recipe).values()
    counted = [module for module in modules if module.name != HEAD or module.format.bits == 4]
    allowed = sum(preset_with(m.format.bits, m.format.block_size).max_kl * m.size for m in counted)
    return round(allowed / sum(module.size for module in counted), 3)


def unmatched_rules(spec: ModelSpec, recipe: Recipe) -> list[int]:
    """Give the positions of the rules that match no module."""
    return sorted(_match(spec, recipe).unmatched)


def _decoder_linears(spec: ModelSpec) -> Iterator[tuple[tuple[int, int], tuple[str, str]]]:
    """Yield each linear's shape, its name, and the name of the possibly fused module it is in."""
    for layer, kind in enumerate(spec.layer_kinds):
        for linear, shape in kind.linears.items():
            yield shape, (spec.module_name(layer, linear), stored_module(spec, layer, linear)[0])


@dataclass(frozen=True)
class _Matches:
    last_match: dict[str, int]  # by module name, a rule's position
    unmatched: list[int]


def _match(spec: ModelSpec, recipe: Recipe) -> _Matches:
    names = frozenset(name for _, names in _decoder_linears(spec) for name in names)
    names |= set(list(spec.vision.named_linears)[1:] if spec.vision else ())
    return _match_globs(names | {HEAD}, tuple(rule.match for rule in recipe.rules))


@lru_cache(maxsize=2)  # a plan asks several times
def _match_globs(names: frozenset[str], globs: tuple[str, ...]) -> _Matches:
    """Match globs to names. There may be thousands of each, so few pairs are tested."""
    containing = cache(lambda text: frozenset([name for name in names if text in name]))
    matches, undecided = _Matches({}, []), set(names)
    for position, written in reversed(list(enumerate(globs))):
        glob = written.lower().removesuffix(".weight")  # as `explain` names a linear
        # A name can match only if it holds all the plain text between the glob's wildcards.
        plain = re.split(r"(?s)\[.*\]|[*?]", glob)
        candidates = frozenset.intersection(*sorted(map(containing, plain), key=len))
        if "head" not in glob:
            candidates -= {HEAD}  # so that "*" means the decoder
        if not _VISION_WORDS.search(glob):
            candidates = frozenset(name for name in candidates if not _VISION_WORDS.search(name))
        decided = fnmatch.filter(candidates & undecided, glob)
        matches.last_match.update(dict.fromkeys(decided, position))
        undecided.difference_update(decided)
        if not decided and not any(fnmatch.fnmatchcase(name, glob) for name in candidates):
            matches.unmatched.append(position)
    return matches
