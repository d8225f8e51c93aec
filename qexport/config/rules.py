"""Which weight format each linear gets, from the recipe and its rules."""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from qexport.config.schema import Recipe, Rule
from qexport.model.layout import stored_module
from qexport.model.spec import HEAD, LINEARS, ModelSpec, module_name


@dataclass(frozen=True, slots=True)
class Format:
    bits: int
    block_size: int | None = None


@dataclass(frozen=True, slots=True)
class Module:
    name: str
    shape: tuple[int, int]
    format: Format
    rules: tuple[int, ...]  # those that match it, by position; the last one decided

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]


def linear_modules(spec: ModelSpec, recipe: Recipe) -> dict[str, Module]:
    """Every linear by its Hugging Face name, the head last."""
    return {module.name: module for module in _modules(spec, recipe)}


def _modules(spec: ModelSpec, recipe: Recipe) -> Iterator[Module]:
    def module(names: list[str], shape: tuple[int, int], default: Format) -> Module:
        matching = tuple(n for n, rule in enumerate(recipe.rules) if _matches(rule, names))
        form = recipe.rules[matching[-1]].weights if matching else default
        # One block a row is per-channel quantization, and the compiler must be told it that way.
        block_size = form.block_size if form.bits == 4 and form.block_size != shape[1] else None
        return Module(names[0], shape, Format(form.bits, block_size), matching)

    decoder = Format(recipe.weights.bits, recipe.weights.block_size)
    for layer in range(spec.num_hidden_layers):
        for linear in LINEARS:
            names = [module_name(layer, linear), stored_module(spec, layer, linear)[0]]
            yield module(names, spec.linear_shapes[linear], decoder)
    head = Format(recipe.head.bits, recipe.weights.block_size)
    yield module([HEAD], (spec.vocab_size, spec.hidden_size), head)


def _matches(rule: Rule, names: list[str]) -> bool:
    if names == [HEAD] and "head" not in rule.match:
        return False  # so that "*" means the decoder
    return any(fnmatchcase(name, rule.match.lower()) for name in names)
