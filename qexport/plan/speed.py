"""Estimates how fast a plan's model decodes on its chips, and how long its first token takes."""

from collections.abc import Mapping

from qexport.genie.interface import layer_cache
from qexport.model.network import BlockKind
from qexport.plan import estimates
from qexport.plan.experts import unchosen_bytes
from qexport.plan.needs import device_memory
from qexport.plan.planner import ChipPlan, Plan
from qexport.qnn.throughput import (
    ENCODER_SPREAD,
    PREFILL_SPREAD,
    PREFILLS,
    PUBLISHED_STEP,
    THROUGHPUTS,
)
from qexport.report.results import Latency, Rate, Speed

_USUAL_PROMPT = 1024


def _weight_bytes(plan: Plan) -> int:
    blocks = (size for size in plan.sizes.values() if size.kind is not BlockKind.EMBEDDING)
    unread = unchosen_bytes(plan.spec, plan.config.quantizer) if plan.switches_experts else 0
    return sum(size.bytes for size in blocks) - unread + 2 * estimates.lora_values(plan.spec)


def bytes_per_token(plan: Plan) -> int:
    """Count what decoding a token reads: its linears, and at worst a full KV cache."""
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
    weights = _weight_bytes(plan)
    rates = [
        Rate(runtime, context, *pace.tokens_per_s(weights, cache, plan.speed_ups.get(runtime, 1)))
        for runtime, pace in THROUGHPUTS.get(target.soc.id, {}).items()
        if runtime in target.runtimes
        for context, cache in caches.items()
    ]
    if not rates:
        return None
    full = rates[len(caches) - 1]
    figures = full.tokens_per_s, full.low_tokens_per_s, full.high_tokens_per_s
    sizes = bytes_per_token(plan), device_memory(plan, target)
    first_token, picture = _latencies(plan, target.soc.id)
    return Speed(
        target.soc.id,
        *figures,
        *sizes,
        runtime=full.runtime,
        rates=rates,
        first_token=first_token,
        picture=picture,
    )


def prompt_ms(step_ms: Mapping[int, float], length: int, start: int, stop: int) -> float:
    """Add up a prompt's steps, each in the shortest graph whose cache can keep its tokens.

    `step_ms` has the time of a step of `length` tokens, by context length.
    """
    ends = (min(at + length, stop) for at in range(start, stop, length))
    contexts = (next((n for n in step_ms if end <= n - length), max(step_ms)) for end in ends)
    return sum(step_ms[context] for context in contexts)


def prefill_step_ms(plan: Plan, soc: str) -> dict[int, float]:
    """Estimate a prefill step's time, by context length.

    In the published steps, half of a 4-bit weight's time is its reading, and half its products.
    """
    spec, length = plan.spec, plan.config.target.prefill_length
    layers, rows = [plan.sizes[block] for block in spec.layers], length / PUBLISHED_STEP
    weights = sum(size.bytes + size.parameters / 2 * rows for size in layers)
    weights += plan.sizes[spec.blocks[-1]].parameters * (1 + rows) / 2
    attending = [n for n, kind in enumerate(spec.layer_kinds) if not kind.has_state]
    columns = {
        variant.context: sum(layer_cache(spec, variant, layer)[1] for layer in attending)
        for variant in plan.variants
    }
    return {
        context: PREFILLS[soc].step_ms(weights, rows * spec.num_attention_heads * count)
        for context, count in columns.items()
    }


def _latencies(plan: Plan, soc: str) -> tuple[list[Latency], Latency | None]:
    """Estimate the time to the first token of a few prompts, and what a picture adds to it."""
    target, step_ms = plan.config.target, prefill_step_ms(plan, soc)

    def latency(tokens: int, spread: float = PREFILL_SPREAD, more_ms: float = 0) -> Latency:
        ms = prompt_ms(step_ms, target.prefill_length, 0, tokens) + more_ms
        return Latency(tokens, *(round(ms * n, 1) for n in (1, 1 - spread, 1 + spread)))

    lengths = (PUBLISHED_STEP, _USUAL_PROMPT, target.longest_prompt)
    prompts = [latency(n) for n in sorted({min(n, target.longest_prompt) for n in lengths})]
    if not (vision := plan.spec.vision):
        return prompts, None
    encoding = vision.tiling.most_tiles * vision.products / PREFILLS[soc].encoder_products_per_ms
    return prompts, latency(vision.tiling.most_tokens, ENCODER_SPREAD, encoding)
