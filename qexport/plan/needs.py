"""What a plan asks of the device, of this machine's memory, and of its disks."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from qexport import units
from qexport.host import PARENT_MEMORY
from qexport.plan import estimates
from qexport.plan.planner import ChipPlan, Plan

_TOKENIZER_BYTES_PER_ENTRY = 32
_SMALL_FILES_BYTES = 60_000


@dataclass(frozen=True)
class Needs:
    kv_cache_bytes: int
    host_memory_bytes: int  # the least that works; parallel compiles use more where there is more
    cache_bytes: int
    disk_bytes: int


def bundle_bytes(plan: Plan, target: ChipPlan) -> int:
    tokenizer = plan.spec.vocab_size * _TOKENIZER_BYTES_PER_ENTRY
    table = plan.sizes[plan.spec.blocks[0]].bytes if plan.has_table else 0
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
    reading = estimates.load_memory(plan.spec, plan.config)
    return Needs(
        kv_cache_bytes=estimates.kv_cache_bytes(plan.spec, plan.config, plan.variants[-1]),
        host_memory_bytes=max(plan.quantize_memory, reading, *compiles) + PARENT_MEMORY,
        cache_bytes=cache,
        disk_bytes=cache + bundles,
    )


def disk_warnings(plan: Plan, cache: Path) -> Iterator[str]:
    wanted = needs(plan).cache_bytes
    free = shutil.disk_usage(next(p for p in (cache, *cache.parents) if p.exists())).free
    if free < wanted:
        yield (
            f"--cache-dir: a cold run writes about {units.size(wanted)} to {cache}, whose disk has "
            f"{units.size(free)} free. Free some, or choose another folder."
        )
