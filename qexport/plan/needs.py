"""What a plan asks of the device, of this machine's memory, and of its disks."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from qexport import host, units
from qexport.execution.session import Options
from qexport.host import PARENT_MEMORY
from qexport.plan import estimates
from qexport.plan.planner import ChipPlan, Plan

_TOKENIZER_BYTES_PER_ENTRY = 32
_SMALL_FILES_BYTES = 60_000


@dataclass(frozen=True)
class Needs:
    kv_cache_bytes: int
    least_host_memory_bytes: int  # with one job at a time
    cache_bytes: int
    disk_bytes: int


def bundle_bytes(plan: Plan, target: ChipPlan) -> int:
    tokenizer = plan.spec.vocab_size * _TOKENIZER_BYTES_PER_ENTRY
    table = plan.sizes[plan.spec.blocks[0]].bytes if plan.has_table else 0
    table = 4 * plan.sizes[plan.spec.blocks[0]].parameters if plan.has_float_table else table
    table += estimates.token_table_bytes(plan.spec, plan.config.quantizer)
    beside = table + 4 * estimates.lora_values(plan.spec) * len(plan.switchable) + tokenizer
    return sum(binary.bytes for binary in target.binaries) + beside + _SMALL_FILES_BYTES


def device_memory(plan: Plan, target: ChipPlan) -> int:
    """Add up the binaries, the KV cache and the logits of one prefill step."""
    logits = 2 * plan.config.target.prefill_length * plan.spec.vocab_size
    return (
        bundle_bytes(plan, target)
        + estimates.kv_cache_bytes(plan.spec, plan.config, plan.variants[-1])
        + logits
    )


def needs(plan: Plan) -> Needs:
    compiles = [binary.compile_memory for target in plan.targets for binary in target.binaries]
    bundles = sum(bundle_bytes(plan, target) for target in plan.targets)
    # The cache has the weights as converted, as lowered, and in each binary.
    weights = sum(block.bytes for block in plan.sizes.values())
    cache = 2 * weights + bundles + estimates.activation_bytes(plan.spec, plan.config)
    cache += estimates.speculation_bytes(plan.spec, plan.config)
    reading = estimates.load_memory(plan.spec, plan.config)
    encoding = [encoder.quantize_memory for encoder in plan.encoders.values()]
    training = estimates.speculation_memory(plan.spec, plan.config)[0]
    encoding += [training] * plan.config.target.speculation
    return Needs(
        kv_cache_bytes=estimates.kv_cache_bytes(plan.spec, plan.config, plan.variants[-1]),
        least_host_memory_bytes=max(plan.quantize_memory, reading, *compiles, *encoding)
        + PARENT_MEMORY,
        cache_bytes=cache,
        disk_bytes=cache + bundles,
    )


def answering_memory(plan: Plan, options: Options) -> tuple[int, int]:
    """Give the least memory that running the model needs, and how much more answering can have."""
    least = estimates.evaluate_memory(plan.spec, plan.config)
    spare = min(estimates.answers_memory(plan.spec), options.memory - PARENT_MEMORY - least)
    return least, max(spare, 0)


def training_memory(plan: Plan, options: Options) -> tuple[int, int]:
    """Give the least memory that training the forecast needs, and how much more it can have."""
    least, layer = estimates.speculation_memory(plan.spec, plan.config)
    spare = min(layer * len(plan.spec.layers), options.memory - PARENT_MEMORY - least)
    return least, max(spare, 0)


def has_idle_cores(plan: Plan, options: Options) -> bool:
    """Tell whether a job can run beside the one that quantizes and any that evaluates."""
    evaluates = bool(plan.config.evaluation.tokens or plan.config.evaluation.prompts)
    is_idle = bool(options.scheduler) or options.parallel_jobs > 1 + evaluates
    return is_idle and not plan.config.target.speculation  # the graphs depend on its training


def peak_memory(plan: Plan, options: Options) -> int:
    """Bound a cold run's memory, by the largest jobs that may run together."""
    spec, config, (least, spare) = plan.spec, plan.config, answering_memory(plan, options)
    scoring = least + spare * bool(config.evaluation.prompts or spec.vision)
    quantizing = [plan.quantize_memory, *(each.quantize_memory for each in plan.encoders.values())]
    # Each of these may get several shares of memory, to run more windows at once.
    before_the_gate = [
        host.useful_shares() * memory
        for memory in (max(quantizing), *[scoring] * (1 + len(plan.switchable) + bool(spec.vision)))
    ]
    before_the_gate += [estimates.float_check_memory(spec)]
    binaries = [binary for target in plan.targets for binary in target.binaries]
    compiles = sorted(binary.compile_memory for binary in binaries if plan.backend.RUNS_HERE)
    together = min(
        sum(compiles[-options.parallel_jobs :]), max([options.compile_memory, *compiles])
    )
    # They count as their largest, and the rest of what may run beside it.
    after_it = compiles[-1:]
    for memory in reversed(compiles[:-1]):
        after_it.append(min(memory, max(together - sum(after_it), 0)))
    after_it += [least + min(spare, estimates.SAMPLE_SPARE_MEMORY), *[least] * len(plan.splits)]
    phases = (
        [before_the_gate + after_it]
        if has_idle_cores(plan, options)
        else [before_the_gate, after_it]
    )
    phases += [[sum(training_memory(plan, options)), least]] * config.target.speculation
    peak = max(sum(sorted(jobs)[-options.parallel_jobs :]) for jobs in phases) + PARENT_MEMORY
    return max(min(peak, options.memory), needs(plan).least_host_memory_bytes)


def disk_warnings(plan: Plan, cache: Path) -> Iterator[str]:
    wanted = needs(plan).cache_bytes
    free = shutil.disk_usage(next(p for p in (cache, *cache.parents) if p.exists())).free
    if free < wanted:
        yield (
            f"--cache-dir: a cold run writes about {units.size(wanted)} to {cache}, whose disk has "
            f"{units.size(free)} free. Free some, or choose another folder."
        )
