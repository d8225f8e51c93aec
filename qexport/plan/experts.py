"""Chooses the form of a mixture's decode graphs. Prefill is always dense.

Switched weights are not shared with plain ones, so each graph of a switched bundle has its own
binary. That also lets this host load and verify the very bytes that ship.
"""

from collections.abc import Iterator

from qexport import units
from qexport.config.recipe import Recipe
from qexport.config.rules import Module, linear_modules
from qexport.config.schema import Config
from qexport.model.spec import ModelSpec
from qexport.plan.estimates import stored_bytes
from qexport.qairt import SWITCHES_EXPERTS, release
from qexport.qnn.backends import BACKENDS

_MOST_COPIED_BYTES = 4 << 30  # of all graphs' experts, which leaves room on a phone of 12 GB


def _stacks(spec: ModelSpec, recipe: Recipe) -> list[Module]:
    modules, kinds = linear_modules(spec, recipe), enumerate(spec.layer_kinds)
    names = ((n, name) for n, kind in kinds for each in kind.sublayers for name in each.stacked)
    return [modules[spec.module_name(*name)] for name in names]


def _expert_bytes(spec: ModelSpec, recipe: Recipe) -> int:
    return sum(stored_bytes(module, module.format.bits) for module in _stacks(spec, recipe))


def unchosen_bytes(spec: ModelSpec, recipe: Recipe) -> int:
    """Count the bytes of the experts that a token does not use."""
    assert spec.experts
    return round(_expert_bytes(spec, recipe) * (1 - spec.experts.chosen / spec.experts.count))


def obstacles(config: Config, spec: ModelSpec) -> Iterator[str]:
    """Say why the experts cannot be switched."""
    target, backend = config.target, BACKENDS[config.target.backend]
    if not backend.RUNS_HERE:
        yield "it needs target.backend: local"
    elif release(backend.qairt_version(target.qairt) or "") not in SWITCHES_EXPERTS:
        yield f"it needs the compiler of QAIRT {' or '.join(SWITCHES_EXPERTS)}"
    if spec.experts and spec.experts.chosen == 1:
        yield "the compiler cannot schedule a single slot"
    if target.speculation:
        yield "a step of target.speculation has several tokens"
    if any(m.format.block_size or m.format.bits == 16 for m in _stacks(spec, config.quantizer)):
        yield "the experts must have 4 or 8 bits, and no block_size"


def why_dense(config: Config, spec: ModelSpec) -> list[str]:
    """List the reasons for which a mixture's decode graphs are dense; none if they are switched."""
    target = config.target
    graphs = len(target.context_lengths) * (1 + (target.prefill_length > 1))
    copies = graphs * _expert_bytes(spec, config.quantizer)
    reasons = list(obstacles(config, spec)) + ["target.experts is dense"] * (
        target.experts == "dense"
    )
    if target.experts == "auto" and copies > _MOST_COPIED_BYTES:
        reasons.append(f"the experts' {graphs} copies would take {units.size(copies)}")
    return reasons


def expert_faults(config: Config, spec: ModelSpec) -> Iterator[str]:
    if config.target.experts != "auto" and not spec.experts:
        yield "target.experts: this model is no mixture of experts. Remove it."
    elif config.target.experts == "switched" and (found := list(obstacles(config, spec))):
        yield f"target.experts: switched is not possible, since {', and '.join(found)}. Use auto."
