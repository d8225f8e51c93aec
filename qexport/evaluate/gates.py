"""The quality gates that stop a bad model from being packaged, and their error messages."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from qexport.errors import InputError, QualityError
from qexport.genie.interface import Split, Variant, block_ports
from qexport.model.network import EMBEDDER, Network
from qexport.model.spec import ModelSpec
from qexport.report import compare, verdict
from qexport.report.results import FloatCheck, GenieCheck, GraphCheck, Report, decibels
from qexport.runtime.genie_replay import TurnResult

# The minimum SQNR of a compiled graph's output against the simulation, in dB. The two round a few
# values differently, and the difference grows from layer to layer, so the limit falls with depth.
# docs/accuracy.md has the measurements.
_MIN_DB, _DB_PER_TENFOLD_DEPTH, _CACHE_ALLOWANCE_DB = 32.0, 11.0, 6.0
_CONVERSATION_ALLOWANCE_DB = 3.0  # in a conversation, each step reads a cache that the NPU filled
WIDE_CACHE_DB = 3.0  # more is asked of one layer if no 8-bit cache amplifies its roundings
# A cosine of 0.999. In some models, the vectors of unrelated texts agree to 8 dB.
_VECTOR_MIN_DB = 27.0
_FLOAT_MIN_DB = 40.0  # against transformers. Two float32 implementations agree to 60 dB or more.


def judge_float(errors: Mapping[str, float]) -> FloatCheck:
    """Return the first failing check, which is the cause, or else the one with the lowest SQNR."""
    checks = [FloatCheck(part, round(decibels(e), 1), _FLOAT_MIN_DB) for part, e in errors.items()]
    return next((c for c in checks if not c.passed), min(checks, key=lambda c: c.sqnr_db))


def check_float(check: FloatCheck) -> None:
    if not check.passed:
        raise QualityError(
            f"qexport's float model differs from transformers' in {check.part}: they agree to "
            f"{check.sqnr_db:g} dB, and must to {check.min_db:g}. So qexport reads something in "
            "config.json differently, and its bundle would be another model. Remove any key that "
            "does not belong to this model_type, and report this with the config.json."
        )


def quality_failure(report: Report, baseline: Report | None) -> str | None:
    """Say which gate failed, if any: on KL, on the task, or against a baseline."""
    if baseline:
        try:
            report.regressions = compare.worse_scores(baseline, report)
        except InputError as error:
            if not _failed(report):
                raise InputError(f"evaluation.baseline: {error}") from None
    faults = [
        "".join(check.name.rpartition(": ")[:2]) + check.detail  # with the adapter's name, if any
        for check in _failed(report)
    ]
    return (
        f"The quality gate failed: {'; '.join(faults)}. No bundle was written." if faults else None
    )


def blames_quantization(report: Report, baseline: Report | None) -> bool:
    """Tell whether quantization caused a failure, ignoring gates that the float model fails too."""
    tasks = [scored.task for scored in report.by_adapter().values() if scored.task]
    if report.min_correct and all(t.float_correct / t.total < report.min_correct for t in tasks):
        report = replace(report, min_correct=None)
    if baseline and compare.float_model_regressed(baseline, report):
        report = replace(report, regressions=None)
    return bool(_failed(report))


def failing_adapter(report: Report) -> str | None:
    """Name the switchable adapter that the first failed gate is about."""
    adapter = _failed(report)[0].name.rpartition(": ")[0]
    if not adapter and report.regressions:
        adapter = report.regressions[0].partition(": ")[0]
    return adapter if adapter in report.adapters else None


def _failed(report: Report) -> list[verdict.Check]:
    return [check for check in verdict.quality_checks(report) if check.status == "failed"]


def least_decibels(blocks: int) -> float:
    """Return the minimum SQNR after a number of blocks: 32 - 11 log10(blocks) dB."""
    return round(_MIN_DB - _DB_PER_TENFOLD_DEPTH * math.log10(blocks), 1)


def judge_graph(
    soc: str,
    spec: Network,
    split: Split,
    variant: Variant,
    ratios: Mapping[str, float],
    stricter_db: float = 0,
) -> GraphCheck:
    """Return the check of the output that has the smallest margin over its SQNR limit."""
    checks, graph = [], variant.graph_name(split)
    for depth, block in enumerate(split.blocks, 1):
        for port in block_ports(spec, split, variant, block):
            if not port.is_input:
                limit = (
                    least_decibels(depth) + stricter_db - _CACHE_ALLOWANCE_DB * bool(port.tensor)
                )
                limit = _VECTOR_MIN_DB if split.network == EMBEDDER else limit
                checks.append(GraphCheck(soc, graph, port.name, ratios[port.name], round(limit, 1)))
    return min(checks, key=lambda check: check.margin_db)


def judge_genie(soc: str, spec: ModelSpec, turns: Sequence[TurnResult]) -> GenieCheck:
    """Judge a conversation in Genie, where the errors of all the splits add up."""
    limit = least_decibels(len(spec.blocks))
    faults = (f"in turn {n}, {turn.fault}" for n, turn in enumerate(turns, 1) if turn.fault)
    worst = min(turn.sqnr_db for turn in turns)
    return GenieCheck(
        soc, len(turns), worst, limit - _CONVERSATION_ALLOWANCE_DB, next(faults, None)
    )


def judge_vectors(
    soc: str, found: Sequence[Sequence[float]], simulated: Sequence[Sequence[float]]
) -> GenieCheck:
    """Judge the vectors that Genie gave for some texts."""
    pairs = zip(found, simulated, strict=True)
    worst = max(math.dist(vector, wanted) / math.hypot(*wanted) for vector, wanted in pairs)
    return GenieCheck(soc, len(found), round(decibels(worst**2), 1), _VECTOR_MIN_DB, None)


def check_genie(check: GenieCheck) -> None:
    if not check.passed:
        logits = f"its outputs are at {check.sqnr_db:g} dB, and must be at least {check.min_db:g}"
        raise QualityError(
            f"Genie disagrees with the simulation: {check.fault or logits}. No bundle was written. "
            "Remove any target.genie, and report this with the config and the log."
        )


def check_graphs(checks: list[GraphCheck]) -> None:
    if failed := [check for check in checks if not check.passed]:
        lines = [
            f"  {c.graph}: {c.tensor} is at {c.sqnr_db:g} dB {c.ran}, and must be at least "
            f"{c.min_db:g}"
            for c in failed
        ]
        raise QualityError(
            "\n".join(
                ["Verification failed: the compiled graphs disagree with the simulation.", *lines]
            )
            + "\nNo bundle was written. Try quantizer.kv_cache.bits: 16 or another "
            "quantizer.preset, and report this with the config and the log."
        )
