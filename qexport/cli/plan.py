"""qexport plan"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from qexport import host
from qexport.checkpoint.sentence_transformers import is_embedder
from qexport.cli import embedder
from qexport.cli.output import print_json, print_line, print_note, print_table
from qexport.commands.survey import cached_stages, check_texts
from qexport.config.loader import load_config
from qexport.config.schema import Config
from qexport.data.prepared import Question
from qexport.errors import InputError
from qexport.execution.session import Options
from qexport.genie.interface import Split
from qexport.model.network import BlockKind
from qexport.pipeline import session_for
from qexport.plan import experts
from qexport.plan.contexts import without_unused_context
from qexport.plan.durations import stage_seconds, ways_to_shorten
from qexport.plan.needs import bundle_bytes, device_memory, disk_warnings, needs, peak_memory
from qexport.plan.planner import Plan, locate_model, make_plan
from qexport.plan.runtimes import why_not_geniex
from qexport.plan.speculation import obstacles
from qexport.plan.speed import bytes_per_token, speeds
from qexport.qairt import FIXES_RESET
from qexport.report.tables import speed_lines
from qexport.stages.plan import probe
from qexport.units import duration, size


def plan(file: Path, overrides: Sequence[str], options: Options, as_json: bool) -> None:
    config = load_config(file, overrides)
    if is_embedder(repository := locate_model(config)):
        embedder.plan(config, options, as_json)
        return
    made = make_plan(config, options.memory, repository=repository)
    faults: list[str] = []
    warnings: list[str] = []
    task: Sequence[Question] = []
    if not made.faults:
        with session_for(made.config, options) as session:
            (faults, task), warnings = check_texts(session, made), session.report.warnings
    if fitted := without_unused_context(config, made.context_lengths, task):
        made = make_plan(fitted, options.memory, repository=repository)
    described = _describe(made, options, task)
    described["experts"] = made.spec.experts and _expert_forms(config, made, options)
    described["violations"] += faults
    described["warnings"] += warnings
    if as_json:
        print_json(described)
    elif not made.faults:
        _print(described, speed_lines([target.soc.id for target in made.targets], speeds(made)))
    for warning in described["warnings"]:
        print_note("Warning", warning, "bold yellow")
    if described["violations"]:
        raise InputError("\n".join(described["violations"]))
    with session_for(made.config, options) as session:
        probe(session, made).raise_failures()


def _describe(made: Plan, options: Options, task: Sequence[Question]) -> dict[str, Any]:
    def holds(split: Split) -> dict[str, Any]:
        kinds = {block.kind for block in split.blocks}
        return {
            "embedding": BlockKind.EMBEDDING in kinds,
            "layers": [block.layer for block in split.blocks if block.kind is BlockKind.LAYER],
            "head": BlockKind.HEAD in kinds,
            "graphs": [variant.graph_name(split) for variant in made.variants],
        }

    seconds = stage_seconds(made, options.parallel_jobs, options.compile_memory, task)
    return {
        "model": made.config.model.id,
        "model_type": made.spec.model_type,
        "preset": made.config.quantizer.preset,
        "longest_prompt_tokens": made.config.target.longest_prompt,
        "picture": (vision := made.spec.vision)
        and {"tiles": vision.tiling.most_tiles, "tokens": vision.tiling.most_tokens},
        "speculation": {
            "requested": made.config.target.speculation,
            "possible": all(t.soc.has_genie for t in made.targets)
            and not any(obstacles(made.config, made.spec)),
        },
        "kv_cache_bits": made.config.quantizer.kv_cache.bits,
        "context_lengths": made.context_lengths,
        "qairt": made.qairt,
        "runtime_left_out": []
        if made.config.target.wants_geniex
        else why_not_geniex(made.config, made.spec),
        "max_kl": made.config.evaluation.max_kl,
        "splits": [holds(split) for split in made.splits],
        "graphs": [v.graph_name(split) for v in made.variants for split in made.splits],
        "bundle_bytes": bundle_bytes(made, made.targets[0]),
        "targets": [
            {
                "soc": target.soc.id,
                "htp_arch": f"v{target.soc.htp_arch}",
                "output": str(target.output),
                "weight_sharing": target.weight_sharing,
                "binaries": {binary.name: binary.bytes for binary in target.binaries},
                "bundle_bytes": bundle_bytes(made, target),
                "device_memory_bytes": device_memory(made, target),
                "platform": target.soc.platform,
                "runtimes": target.runtimes,
            }
            for target in made.targets
        ],
        "speed": [asdict(found) for found in speeds(made)],
        **asdict(needs(made)),
        "host_memory_bytes": peak_memory(made, options),
        "cores": host.threads(),
        "jobs": options.parallel_jobs,
        "memory_budget_bytes": options.memory,
        "stage_seconds": seconds,
        "ways_to_shorten": list(ways_to_shorten(made, seconds)),
        "cached": cached_stages(made, options.cache_root),
        "warnings": [*made.warnings, *disk_warnings(made, options.cache_root)],
        "violations": made.all_faults,
    }


def _expert_forms(config: Config, made: Plan, options: Options) -> dict[str, Any]:
    """Say which form a mixture's decode graphs have, and what each possible one costs."""
    sizes = {}
    for form in ("dense", "switched")[: 2 - any(experts.obstacles(made.config, made.spec))]:
        asked = config.model_copy(deep=True)
        asked.target.experts = "dense" if form == "dense" else "switched"
        other = make_plan(asked, options.memory, repository=made.repository)
        sizes[form] = {
            "bundle_bytes": bundle_bytes(other, other.targets[0]),
            "bytes_per_token": bytes_per_token(other),
        }
    return {"why_dense": experts.why_dense(made.config, made.spec), "forms": sizes}


def _print(plan: dict[str, Any], speed: Iterable[str]) -> None:
    def contents(split: dict[str, Any]) -> str:
        layers = split["layers"] and f"layers {split['layers'][0]}-{split['layers'][-1]}"
        parts = [split["embedding"] and "embedding", layers, split["head"] and "head"]
        return ", ".join(filter(None, parts))

    print_line(f"{plan['model']} ({plan['model_type']}), {plan['preset']}", "bold")
    rows = [[f"{n}", contents(s), "\n".join(s["graphs"])] for n, s in enumerate(plan["splits"], 1)]
    print_table([["Split", "Holds", "Graphs"], *rows], numbers=False)
    rows = [
        [
            f"{target['soc']} ({target['htp_arch']})",
            f"{len(target['binaries'])} {'shared' if target['weight_sharing'] else 'unshared'}",
            *map(
                size,
                (target["bundle_bytes"], plan["kv_cache_bytes"], target["device_memory_bytes"]),
            ),
        ]
        for target in plan["targets"]
    ]
    print_table([["SoC", "Binaries", "Bundle", "KV cache", "Device memory"], *rows])
    print_line(
        f"A prompt can have up to {plan['longest_prompt_tokens']:,} tokens, with the template and "
        "any earlier turns: the context less a prefill step"
        + (" and the forecast prefix." if plan["speculation"]["requested"] else ".")
    )
    if picture := plan["picture"]:
        print_line(
            f"A picture takes up to {picture['tokens']:,} of those. The image encoder runs once "
            f"for each of its tiles, of which there are up to {picture['tiles']}."
        )
    if plan["kv_cache_bits"] == "auto":
        print_line(
            "These figures are for an 8-bit KV cache. Calibration may find that it needs 16."
        )
    if mixture := plan["experts"]:
        reasons = ", and ".join(mixture["why_dense"])
        form = f"every expert, since {reasons}" if reasons else "only the experts that it chooses"
        print_line(f"A decode step reads {form}. Prefill computes every expert.")
        for form, cost in mixture["forms"].items():
            bundle, token = size(cost["bundle_bytes"]), size(cost["bytes_per_token"])
            print_line(
                f"  target.experts: {form} has a bundle of {bundle}, and reads {token} a token."
            )
    if plan["runtime_left_out"]:
        print_line(f"The bundle will not run in GenieX: {'; '.join(plan['runtime_left_out'])}.")
    for line in speed:
        print_line(line)
    if plan["speculation"]["requested"]:
        print_line(
            "The run measures what speculative decoding adds to that speed, and may then choose "
            "shorter decode graphs than those above."
        )
    elif plan["speculation"]["possible"] and not plan["experts"]:
        print_line(
            f"With target.speculation: true, Genie {FIXES_RESET} may decode the same text about "
            "1.4 times as fast."
        )
    seconds = plan["stage_seconds"] | {"total": sum(plan["stage_seconds"].values())}
    rows = [[stage, duration(took)] for stage, took in seconds.items()]
    print_table([["Stage", "Rough estimate, cold"], *rows])
    print_line(f"That assumes {plan['cores']} of this machine's cores, and --jobs {plan['jobs']}.")
    if plan["ways_to_shorten"]:
        print_line("\n  ".join(["\nTo shorten it:", *plan["ways_to_shorten"]]))
    cached = ", ".join(stage for stage, is_cached in plan["cached"].items() if is_cached)
    print_line(
        f"\nHost memory: up to {size(plan['host_memory_bytes'])} of "
        f"{size(plan['memory_budget_bytes'])}; with --max-memory, as little as "
        f"{size(plan['least_host_memory_bytes'])}"
        f"\nDisk: {size(plan['disk_bytes'])} for a cold run, besides the model"
        f"\nCached: {cached or 'nothing'}"
    )
