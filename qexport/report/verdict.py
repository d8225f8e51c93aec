"""Whether a run passed: on which checks, and which it skipped."""

from dataclasses import dataclass, replace
from typing import Literal

from qexport.report.results import Report

# A KL from a single window, or from fewer tokens than this, is noisier and has a looser limit.
_NOISY_SLACK, _STEADY_TOKENS = 2, 256
_FLOAT_MODEL = "float model"
_MAX_LISTED = 5  # in the headline; each adapter may add several


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "failed", "skipped", "no gate"]
    detail: str


def _judged(name: str, passes: bool, detail: str) -> Check:
    return Check(name, "passed" if passes else "failed", detail)


def passed(report: Report) -> bool:
    return not report.error and all(check.status != "failed" for check in checks(report))


def headline(report: Report) -> str:
    found = checks(report)
    if failed := [check.name for check in found if check.status == "failed"]:
        return f"FAILED: {_listed(failed, ', ')}"
    if report.error:
        return "FAILED before the checks were complete"
    if all(check.status != "passed" for check in found if check.name != _FLOAT_MODEL):
        return "NOT CHECKED: every check was skipped"
    doubts = [f"{check.name} skipped" for check in found if check.status == "skipped"]
    doubts = [doubt for doubt in doubts if not doubt.startswith("task")]  # most runs have no task
    for label, scored in report.by_adapter().items():
        if (task := scored.task) and task.lost:
            lost = f"{task.lost:,} of {task.total:,} answers lost"
            doubts.append(f"{label}{lost} ({task.gained:,} gained)")
    return f"PASSED, with {_listed(doubts, ' and ')}" if doubts else "PASSED"


def _listed(items: list[str], separator: str) -> str:
    more = [f"{len(items) - _MAX_LISTED:,} more"] if len(items) > _MAX_LISTED else []
    return separator.join(items[:_MAX_LISTED] + more)


def checks(report: Report) -> list[Check]:
    return [
        *_float_model(report),
        *quality_checks(report),
        _verification(report),
        *_in_genie(report),
    ]


def quality_checks(report: Report) -> list[Check]:
    """List the checks that come before anything is compiled."""
    found = [
        replace(check, name=label + check.name)
        for label, scored in report.by_adapter().items()
        for check in (_retrieval(scored) if scored.embedder else _generation(scored))
        if not label or check.status != "skipped"
    ]
    found += _pictures(report) + _min_correct(report)
    if report.regressions is not None:
        worse = f"worse than evaluation.baseline ({'; '.join(report.regressions)})"
        detail = worse if report.regressions else "no worse than evaluation.baseline"
        found.append(_judged("baseline", not report.regressions, detail))
    return found


def _float_model(report: Report) -> list[Check]:
    if not (found := report.float_check):
        return []
    detail = f"{'matches' if found.passed else 'differs from'} transformers"
    return [_judged(_FLOAT_MODEL, found.passed, f"{detail} ({found.sqnr_db:g} dB in {found.part})")]


def _generation(report: Report) -> list[Check]:
    return [*_divergence(report), *_answer_divergence(report), _task(report), *_categories(report)]


def _answer_divergence(report: Report) -> list[Check]:
    if not (found := report.on_answers) or report.max_kl is None:
        return []
    is_noisy = found.tokens < _STEADY_TOKENS
    passes = found.kl <= report.max_kl * (_NOISY_SLACK if is_noisy else 1)
    gate = f"{'within' if passes else 'over'} {'twice ' * is_noisy}evaluation.max_kl"
    scored = f"KL over {found.tokens:,} tokens of the float model's answers to the task"
    return [
        _judged("answer KL", passes, f"{scored} is {found.kl:.4g}, {gate} of {report.max_kl:g}")
    ]


def _categories(report: Report) -> list[Check]:
    """Check each category with a sign test. The categories share the risk of a false alarm."""
    parts = report.task.categories if report.task else {}
    if report.category_risk is None or len(parts) < 2:
        return []
    fallen = [
        f"{name} fell from {part.float_correct:,} to {part.quantized_correct:,} of {part.total:,}"
        for name, part in parts.items()
        if part.chance_of_fall < report.category_risk / len(parts)
    ]
    detail = f"the category {_listed(fallen, ', and ')}, which is" if fallen else "none fell by"
    return [_judged("categories", not fallen, f"{detail} more than chance allows")]


def _divergence(report: Report) -> list[Check]:
    quality, full, limit = report.quality, report.full_context, report.max_kl
    if quality is None or full is None or limit is None:
        return [Check("KL", "skipped", _unscored(report))]
    held_out, long = quality.kl <= limit, full.kl <= _NOISY_SLACK * limit
    side, gate = {True: "within", False: "over"}, f"evaluation.max_kl of {limit:g}"
    over_context = f"KL over a full context of {full.tokens:,} tokens is {full.kl:.4g}"
    at_length = _judged("full-context KL", long, f"{over_context}, {side[long]} twice {gate}")
    lengths = report.config.get("target", {}).get("context_length", 0)
    # An earlier release's window may be shorter than the context.
    if long and full.tokens < (context := max(lengths) if isinstance(lengths, list) else lengths):
        detail = f"evaluation.data fills only {full.tokens:,} of the context's {context:,} tokens"
        at_length = Check(at_length.name, "skipped", f"{detail}, over which KL is {full.kl:.4g}")
    return [_judged("KL", held_out, f"KL is {quality.kl:.4g}, {side[held_out]} {gate}"), at_length]


def _retrieval(report: Report) -> list[Check]:
    if not (found := report.retrieval):
        return [Check("retrieval", "skipped", _unscored(report))]
    cosine = f"the worst cosine to the float vectors is {found.worst_cosine:.5f}"
    kept = f"{found.top_ten:.1%} of {found.queries} queries' ten best of {found.passages} passages"
    return [
        _floor("cosine", cosine, found.worst_cosine, "min_cosine", found.min_cosine),
        _floor("top ten", f"{kept} are kept", found.top_ten, "min_top_ten", found.min_top_ten),
    ]


def _floor(name: str, detail: str, value: float, key: str, limit: float) -> Check:
    side = "no less than" if value >= limit else "under"
    return _judged(name, value >= limit, f"{detail}, {side} evaluation.{key} of {limit:g}")


def _unscored(report: Report) -> str:
    is_off = report.config.get("evaluation", {}).get("tokens") == 0
    return "evaluation.tokens is 0" if is_off else _unreached(report)


def _pictures(report: Report) -> list[Check]:
    if report.pictures is None or report.max_kl is None:
        return []
    passes = report.pictures.kl <= report.max_kl
    gate = f"{'within' if passes else 'over'} evaluation.max_kl of {report.max_kl:g}"
    detail = f"KL of the answers about pictures is {report.pictures.kl:.4g}, {gate}"
    return [_judged("picture KL", passes, detail)]


def _task(report: Report) -> Check:
    if not (task := report.task):
        has_prompts = report.config.get("evaluation", {}).get("prompts") and not report.answers
        reason = (
            _unreached(report) if has_prompts else "evaluation.prompts gives no expected answers"
        )
        return Check("task", "skipped", reason)
    detail = (
        f"{task.quantized_correct:,} of {task.total:,} right, against {task.float_correct:,} in "
        f"float; {task.changed:,} changed, {task.lost:,} lost, {task.gained:,} gained"
    )
    if not task.float_correct:  # the base model, where only an adapter knows the task
        return Check("task", "no gate", f"{detail}: the float model has no right answer to lose")
    if report.max_lost is not None:
        passes = task.lost <= report.max_lost
        gate = f"{'within' if passes else 'over'} evaluation.max_lost of {report.max_lost:,}"
        return _judged("task", passes, f"{detail}: the loss is {gate}")
    if report.max_fall is None:
        return Check("task", "no gate", detail)
    passes = task.lost - task.gained <= report.max_fall * task.total
    gate = f"{'within' if passes else 'over'} {report.max_fall:.0%} of the task"
    return _judged("task", passes, f"{detail}: the net loss is {gate}")


def _min_correct(report: Report) -> list[Check]:
    """Check `min_correct`. With switchable adapters, the one that is best at the task counts."""
    tasks = [scored.task for scored in report.by_adapter().values() if scored.task]
    if report.min_correct is None or not tasks:
        return []
    task = max(tasks, key=lambda task: (task.float_correct, task.quantized_correct))
    share, original = (count / task.total for count in (task.quantized_correct, task.float_correct))
    passes = share >= report.min_correct
    detail = (
        f"{share:.1%} of the task is right, {'no less than' if passes else 'under'} "
        f"evaluation.min_correct of {report.min_correct:g}"
    )
    if not passes and original < report.min_correct:
        detail += f", and the float model itself has only {original:.1%}"
    return [_judged("task floor", passes, detail)]


def _verification(report: Report) -> Check:
    graphs, target = report.verification, report.config.get("target", {})
    if not graphs:
        reason = _unreached(report)
        if target.get("verify") is False:
            reason = "target.verify is false"
        elif any(bundle.written for bundle in report.bundles):
            reason = "this backend's binaries cannot be run on the host"
        return Check("verification", "skipped", f"no compiled graph was run: {reason}")
    if wrong := [graph for graph in graphs if not graph.passed]:
        detail = f"{len(wrong)} of {len(graphs)} compiled graphs disagree with the simulation"
        return Check("verification", "failed", detail)
    lowest = min(graph.sqnr_db for graph in graphs)
    detail = f"{len(graphs)} compiled graphs match the simulation ({lowest:g} dB at worst); "
    if sampled := [graph.alone for graph in graphs if graph.alone is not None]:
        layers = len({name for names in sampled for name in names if name.startswith("layer")})
        detail += f"prefill ran on the CPU, and {layers} of its layers on the emulator"
    else:
        detail += "each ran whole on the emulator"
    return Check("verification", "passed", detail)


def _in_genie(report: Report) -> list[Check]:
    if not report.config.get("target", {}).get("verify_in_genie"):
        return []
    if not report.in_genie:
        return [Check("Genie", "skipped", _unreached(report))]
    worst = min(report.in_genie, key=lambda check: (check.passed, check.sqnr_db))
    if report.embedder:
        vectors = f"{worst.turns} texts in Genie are at {worst.sqnr_db:g} dB to the simulation's"
        return [_judged("Genie", worst.passed, f"the vectors of {vectors}")]
    turns = "two turns" if worst.turns == 2 else "one turn"
    logits = f"logits at {worst.sqnr_db:g} dB, against a limit of {worst.min_db:g}"
    detail = f"Genie ran the bundle for {turns}, with the simulation's text and {logits}"
    return [_judged("Genie", worst.passed, detail if worst.passed else worst.fault or logits)]


def _unreached(report: Report) -> str:
    return "the run failed before it" if report.error else f"the run stopped after {report.until}"
