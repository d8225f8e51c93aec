"""The checks that stop a bad model from being packaged, and what they advise."""

import math
from collections.abc import Callable, Mapping

from qexport.config.schema import Config
from qexport.errors import QualityError
from qexport.genie.interface import Split, Variant, block_ports
from qexport.model.spec import ModelSpec
from qexport.report import compare, verdict
from qexport.report.results import GraphCheck, Report, decibels

# The lowest signal-to-noise ratio of a compiled graph's output against the simulation's, in dB.
# The two round a few values differently and that grows from layer to layer, so the limit falls with
# depth. docs/accuracy.md has the measurements behind it.
_MIN_DB, _DB_PER_TENFOLD_DEPTH, _CACHE_ALLOWANCE_DB = 32.0, 11.0, 6.0


def check_quality(
    config: Config, report: Report, baseline: Report | None, warn: Callable[[str], None]
) -> None:
    """The gates on KL, on lost answers, and against a baseline."""
    tasks = {label: own.task for label, own in report.by_adapter().items() if own.task}
    for label, task in tasks.items():
        if task.lost and report.max_lost is None:
            warn(
                f"{label}Quantization lost {task.lost:,} of the {task.float_correct:,} answers "
                "that are right in float. Set evaluation.max_lost to make that a gate."
            )
    if tasks and not any(task.float_correct for task in tasks.values()):
        warn(
            "The float model gets no expected answer right, so the task score says nothing. Check "
            "evaluation.match, evaluation.answer_tokens and chat.system_prompt."
        )
    if baseline:
        for note in compare.caveats(baseline, report):
            warn(f"evaluation.baseline: {note}")
        report.regressions = compare.regressions(baseline, report)
    checks = verdict.quality_checks(report)
    faults = [
        "".join(check.name.rpartition(": ")[:2]) + check.detail  # with the adapter's name, if any
        for check in checks
        if check.status == "failed"
    ]
    if not faults:
        return
    lines = [f"The quality gate failed: {'; '.join(faults)}. Nothing was compiled."]
    worst = sorted(report.layers, key=lambda layer: -layer["error"])[:3]
    named = ", ".join(f"model.layers.{w['layer']} ({decibels(w['error']):.0f} dB)" for w in worst)
    lines += [f"Worst layers, by signal-to-noise ratio: {named}."] if worst else []
    lines.append(f"Most likely to help: {_advice(config, int(worst[0]['layer']) if worst else 0)}")
    raise QualityError("\n".join(lines))


def _advice(config: Config, worst_layer: int) -> str:
    """The first change on a ladder that is ordered by how much each was measured to gain."""
    recipe, four_bit = config.quantizer, any(form.bits == 4 for form in config.quantizer.formats)
    widen = f'{{match: "model.layers.{worst_layer}.*", weights: {{bits: 8}}}}'
    ladder = [
        (four_bit and recipe.rounding == "nearest", "quantizer.rounding: gptq"),
        (not recipe.rotate, "quantizer.rotate: true"),
        (config.calibration.tokens < 2048, "calibration.tokens: 16384"),
        (recipe.head.bits == 4, "quantizer.head.bits: 8"),
        (four_bit and config.calibration.tokens < 16384, "calibration.tokens: 16384"),
        (
            recipe.weights.bits == 4 and not recipe.weights.block_size,
            "quantizer.preset: w4a16-block",
        ),
        (
            four_bit,
            f"quantizer.average_bits: {min((recipe.average_bits or 4) + 0.5, 8):g}, "
            f"or quantizer.rules: [{widen}]",
        ),
        (recipe.kv_cache.bits == 8, "quantizer.kv_cache.bits: 16"),
        (recipe.embedding.bits == 8, "quantizer.embedding.bits: 16"),
        (recipe.rounding == "nearest", "quantizer.rounding: gptq"),
        (True, "calibration.data: text like the evaluation's"),
    ]
    return next(change for applies, change in ladder if applies)


def judge_graph(
    soc: str, spec: ModelSpec, split: Split, variant: Variant, ratios: Mapping[str, float]
) -> GraphCheck:
    """The output that is nearest its limit, or furthest below it."""
    checks = []
    for depth, block in enumerate(split.blocks, 1):
        for port in block_ports(spec, split, variant, block):
            if not port.is_input:
                limit = _MIN_DB - _DB_PER_TENFOLD_DEPTH * math.log10(depth)
                limit -= _CACHE_ALLOWANCE_DB if port.role in ("key", "value") else 0
                graph = variant.graph_name(split)
                checks.append(GraphCheck(soc, graph, port.name, ratios[port.name], round(limit, 1)))
    return min(checks, key=lambda check: check.sqnr_db - check.min_db)


def check_graphs(checks: list[GraphCheck]) -> None:
    if failed := [check for check in checks if not check.passed]:
        lines = [
            f"  {c.graph}: {c.tensor} is at {c.sqnr_db:g} dB, and must be at least {c.min_db:g}"
            for c in failed
        ]
        raise QualityError(
            "\n".join(
                ["Verification failed: the compiled graphs disagree with the simulation.", *lines]
            )
            + "\nNo bundle was written. Try quantizer.kv_cache.bits: 16 or another "
            "quantizer.preset, and report this with the config and the log."
        )
