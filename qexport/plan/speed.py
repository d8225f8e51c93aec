"""Estimates how fast a plan's model decodes on its chips. Decoding is bound by memory."""

from qexport.model.network import BlockKind
from qexport.plan import estimates
from qexport.plan.needs import device_memory
from qexport.plan.planner import ChipPlan, Plan
from qexport.qnn.throughput import THROUGHPUTS
from qexport.report.results import Rate, Speed


def _weight_bytes(plan: Plan) -> int:
    blocks = (size for size in plan.sizes.values() if size.kind is not BlockKind.EMBEDDING)
    return sum(size.bytes for size in blocks) + 2 * estimates.lora_values(plan.spec)


def bytes_per_token(plan: Plan) -> int:
    """Count what decoding one token reads: every linear, and at worst a full KV cache."""
    return _weight_bytes(plan) + estimates.kv_cache_bytes(plan.spec, plan.config, plan.variants[-1])


def speeds(plan: Plan) -> list[Speed]:
    """Estimate the speed of each chip that has published figures for one of its runtimes."""
    return [found for target in plan.targets if (found := _speed(plan, target))]


def _speed(plan: Plan, target: ChipPlan) -> Speed | None:
    # A graph reads its whole cache, however few tokens that holds.
    caches = {
        variant.context: estimates.kv_cache_bytes(plan.spec, plan.config, variant)
        for variant in (plan.variants[0], plan.variants[-1])
    }
    rates = [
        Rate(runtime, context, *pace.tokens_per_s(_weight_bytes(plan), cache))
        for runtime, pace in THROUGHPUTS.get(target.soc.id, {}).items()
        if runtime in target.runtimes
        for context, cache in caches.items()
    ]
    if not rates:
        return None
    full = rates[len(caches) - 1]
    figures = full.tokens_per_s, full.low_tokens_per_s, full.high_tokens_per_s
    sizes = bytes_per_token(plan), device_memory(plan, target)
    return Speed(target.soc.id, *figures, *sizes, runtime=full.runtime, rates=rates)
