"""Puts reports side by side, and decides whether a later one is worse than an earlier."""

import contextlib
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from qexport import units
from qexport.cache.digests import digest_of
from qexport.errors import InputError
from qexport.report import tables, verdict
from qexport.report.results import Answer, Quality, Report, urgency

# KL regresses if it rises by more than both this fraction and this many nats. The task regresses if
# its correct answers fall by more than this share.
KL_SHARE, KL_NATS, TASK_SHARE = 0.1, 0.001, 0.01

_NO_SETTINGS = ("output", "evaluation.baseline")


def task_digest(asked: Iterable[tuple[str, str | None]], match: str) -> str:
    """Hash the prompts with their expected answers, in any order."""
    return digest_of([sorted(digest_of(pair) for pair in asked), match])[:16]


def task_pictures_digest(answers: Iterable[Answer]) -> str | None:
    """Hash which pictures go with which prompts, in any order; None if the task has none."""
    shown = [(a["prompt"], a.get("expected"), a["pictures"]) for a in answers if a.get("pictures")]
    return digest_of(sorted(map(digest_of, shown)))[:16] if shown else None


def caveats(first: Report, last: Report) -> Iterator[str]:
    """Say why some of the two runs' scores are not compared."""
    yield from _gaps(first, last)
    for name in sorted(last.adapters.keys() - first.adapters.keys()):
        yield f"Only the last has the adapter {name}, so that is not compared."
    for label, before, after in _pairs(first, last):
        if before.quality and after.quality and _is_other_float_model(before, after):
            yield f"{label}Their float models differ, so their KL is not compared."
    if first.pictures and last.pictures and _differ_on_pictures(first, last):
        yield "Their float models differ on pictures, so their KL on pictures is not compared."


def regressions(first: Report, last: Report) -> list[str]:
    """List what got worse. A run that failed is worse than any, whatever its scores."""
    if verdict.passed(last):
        return worse_scores(first, last)
    found = [f"it did not pass ({verdict.headline(last)})"]
    with contextlib.suppress(InputError):
        found += worse_scores(first, last)
    return found


def worse_scores(first: Report, last: Report) -> list[str]:
    """List the quality scores that got worse.

    Size and speed do not count, since they are what quality is traded for. Raise an InputError if
    nothing is known to be worse but some scores could not be compared.
    """
    found, compared = list[str](), False
    for label, before, after in _pairs(first, last):
        if has_comparable_kl(before, after):
            compared = True
            found += [label + rise for rise in _kl_rises(before, after)]
        if _has_same_task(before, after):
            compared = True
            found += [label + fall for fall in _task_falls(before, after)]
    if _has_comparable_pictures(first, last):
        compared = True
        found += _picture_rises(first, last)
    if _has_same_retrieval(first, last):
        compared = True
        found += _retrieval_falls(first, last)
    gaps = list(_gaps(first, last))
    if found or (compared and not gaps):
        return found
    if gaps:
        raise InputError(
            f"The two cannot be compared. {' '.join(gaps)} Score both on the same evaluation.data, "
            "evaluation.images and evaluation.prompts."
        )
    raise InputError(
        "Nothing can be compared: the two have no task score, and no KL from the same float model. "
        "Score both on the same evaluation.prompts."
    )


def _has_same_retrieval(first: Report, last: Report) -> bool:
    texts = first.scored_on.get("retrieval")
    return bool(first.retrieval and last.retrieval) and texts == last.scored_on.get("retrieval")


def _retrieval_falls(first: Report, last: Report) -> Iterator[str]:
    """Name a mean error that has doubled, and a top ten that has lost over two points."""
    before, after = first.retrieval, last.retrieval
    assert before and after
    if 1 - after.mean_cosine > 2 * (1 - before.mean_cosine) + 1e-5:
        yield f"the mean cosine fell from {before.mean_cosine:.5f} to {after.mean_cosine:.5f}"
    if after.top_ten < before.top_ten - 0.02:
        yield f"the top ten kept fell from {before.top_ten:.1%} to {after.top_ten:.1%}"


def float_model_regressed(first: Report, last: Report) -> bool:
    """Tell whether the last run's float model already has every regression."""
    rises = _picture_rises(first, last) if _has_comparable_pictures(first, last) else ()
    causes = [False for _ in rises]
    for _, before, after in _pairs(first, last):
        if has_comparable_kl(before, after):
            causes += [False for _ in _kl_rises(before, after)]
        if _has_same_task(before, after):
            causes += [_float_fell(before, after) for _ in _task_falls(before, after)]
    return bool(causes) and all(causes)


def _pairs(first: Report, last: Report) -> Iterator[tuple[str, Report, Report]]:
    """Pair the base models, and each adapter that both runs have."""
    earlier, later = first.by_adapter(), last.by_adapter()
    return ((label, scored, later[label]) for label, scored in earlier.items() if label in later)


def _gaps(first: Report, last: Report) -> Iterator[str]:
    """Describe the first run's scores that the last run cannot be compared with."""
    for name in sorted(first.adapters.keys() - last.adapters.keys()):
        yield f"Only the first has the adapter {name}."
    if first.retrieval and not _has_same_retrieval(first, last):
        yield "Their retrieval scores are not of the same queries and passages."
    if first.task and not last.task:
        yield "Only the first has a task score."
    elif first.task and not _has_same_task(first, last):
        yield (
            "Their task scores are of different text (other prompts, pictures, expected answers "
            "or match)."
        )
    if first.quality and not _is_other_float_model(first, last):
        if not last.quality:
            yield "Only the first has a KL."
        elif not _same_tokens(first, last):
            yield "Their KL is of different text (other held-out tokens)."
    if first.pictures and not _differ_on_pictures(first, last):
        if not last.pictures:
            yield "Only the first has a KL of answers about pictures."
        elif not _same_pictures(first, last):
            yield "Their KL of answers about pictures is from different pictures or tiles."


def _kl_rises(first: Report, last: Report) -> Iterator[str]:
    yield from _rise("KL", first.quality, last.quality)
    yield from _rise("KL over the assistant's tokens", first.assistant, last.assistant)


def _picture_rises(first: Report, last: Report) -> Iterator[str]:
    return _rise("KL of the answers about pictures", first.pictures, last.pictures)


def _rise(name: str, before: Quality | None, after: Quality | None) -> Iterator[str]:
    if before and after and after.kl - before.kl > max(KL_SHARE * before.kl, KL_NATS):
        yield f"{name} rose from {before.kl:.4g} to {after.kl:.4g}"


def _task_falls(first: Report, last: Report) -> Iterator[str]:
    assert first.task and last.task
    was, now = first.task.quantized_correct, last.task.quantized_correct
    if was - now > TASK_SHARE * last.task.total:
        cause = (
            f", and the float model itself got worse, from {first.task.float_correct:,} to "
            f"{last.task.float_correct:,}"
        )
        fall = f"right answers fell from {was:,} to {now:,} of {last.task.total:,}"
        yield fall + cause * _float_fell(first, last)


def _float_fell(first: Report, last: Report) -> bool:
    assert first.task and last.task
    return first.task.float_correct - last.task.float_correct > TASK_SHARE * last.task.total


def has_comparable_kl(first: Report, last: Report) -> bool:
    return _same_tokens(first, last) and not _is_other_float_model(first, last)


def _is_other_float_model(first: Report, last: Report) -> bool:
    """Tell whether the float models differ.

    On the same tokens their perplexities show it, even if the checkpoint was saved again.
    """
    if _same_tokens(first, last):
        return not _same_float_perplexity(first.quality, last.quality)
    weights = first.scored_on.get("weights"), last.scored_on.get("weights")
    return all(weights) and weights[0] != weights[1]


def _same_tokens(first: Report, last: Report) -> bool:
    return _same_input(first, last, "evaluation", first.quality, last.quality)


def _same_pictures(first: Report, last: Report) -> bool:
    return _same_input(first, last, "pictures", first.pictures, last.pictures)


def _same_input(
    first: Report, last: Report, key: str, before: Quality | None, after: Quality | None
) -> bool:
    """Tell whether two scores are of the same tokens: by digest, or else by float's perplexity."""
    if not (before and after):
        return False
    if key in first.scored_on and key in last.scored_on:
        return first.scored_on[key] == last.scored_on[key]
    return _same_float_perplexity(before, after)


def _same_float_perplexity(before: Quality | None, after: Quality | None) -> bool:
    assert before and after
    return math.isclose(before.float_ppl, after.float_ppl, rel_tol=1e-4)


def _has_comparable_pictures(first: Report, last: Report) -> bool:
    return _same_pictures(first, last) and not _differ_on_pictures(first, last)


def _differ_on_pictures(first: Report, last: Report) -> bool:
    """Tell whether the float models differ on pictures, as when only the encoder was trained."""
    if _is_other_float_model(first, last):
        return True
    has_other_weights = first.scored_on.get("weights") != last.scored_on.get("weights")
    return (
        has_other_weights
        and _same_pictures(first, last)
        and not _same_float_perplexity(first.pictures, last.pictures)
    )


def _has_same_task(first: Report, last: Report) -> bool:
    # A report that has neither answers nor their digest does not say which pictures its task had.
    pictures = {
        task_pictures_digest(report.answers) or report.scored_on.get("task_pictures")
        for report in (first, last)
        if report.answers or "task_pictures" in report.scored_on
    }
    same_prompts = first.scored_on.get("prompts") == last.scored_on.get("prompts")
    return bool(first.task and last.task) and same_prompts and len(pictures) <= 1


def differing_settings(reports: Sequence[Report]) -> dict[str, list[Any]]:
    """Compare the keys that every report has; one from an earlier release lacks the newer keys."""
    flat = [dict(flattened(r.config or {"model": {"id": r.model}})) for r in reports]
    for settings in flat:
        settings.setdefault("target.soc", None)
    keys = dict.fromkeys(key for settings in flat for key in settings if key not in _NO_SETTINGS)
    found = {
        key: [settings.get(key) for settings in flat] for key in keys if all(key in s for s in flat)
    }
    return {key: values for key, values in found.items() if any(v != values[0] for v in values)}


def flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        whole = key in ("template_options", "genie", "sampler", "grammar", "soc", "adapters")
        if isinstance(value, Mapping) and not whole:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _by_prompt(answers: Iterable[Answer]) -> dict[tuple[str, int], Answer]:
    found: dict[tuple[str, int], Answer] = {}
    repeats: Counter[str] = Counter()
    for answer in sorted(
        answers, key=lambda answer: (answer.get("id") or "", answer.get("number", 0))
    ):
        asked = digest_of([answer["prompt"], answer.get("pictures", [])])
        repeats[asked] += 1
        found[asked, repeats[asked]] = answer
    return found


def add_baseline_answers(baseline: Report, report: Report) -> None:
    """Put the baseline's answer beside each of the report's, and those that got worse first."""
    for _, before, after in _pairs(baseline, report):
        earlier = _by_prompt(before.answers)
        for key, answer in _by_prompt(after.answers).items():
            if key in earlier and earlier[key].get("expected") == answer.get("expected"):
                answer["baseline"] = earlier[key]["quantized"]
                answer["baseline_correct"] = earlier[key].get("quantized_correct")
        after.answers.sort(key=urgency)


def changed_answers(reports: Sequence[Report]) -> list[dict[str, Any]]:
    """List the prompts whose quantized answers differ, with those that got worse first."""
    asked = [_by_prompt(report.answers) for report in reports]
    rows = [[answers[key] for answers in asked] for key in asked[0] if all(key in a for a in asked)]
    rows = [row for row in rows if len({answer["quantized"] for answer in row}) > 1]
    rows.sort(
        key=lambda row: (
            not row[0].get("quantized_correct") or bool(row[-1].get("quantized_correct"))
        )
    )
    return [
        {
            "id": row[-1].get("id"),
            "prompt": row[0]["prompt"],
            "expected": row[-1].get("expected"),
            "answers": [answer["quantized"] for answer in row],
            "correct": [answer.get("quantized_correct") for answer in row],
        }
        for row in rows
    ]


def figures(report: Report) -> dict[str, Any]:
    """Give what `compare --json` has for each run."""
    bundle = report.bundles[0] if report.bundles else None
    return {
        "model": report.model,
        "preset": report.preset,
        "soc": bundle and bundle.soc,
        "passed": verdict.passed(report),
        "bytes": bundle and (bundle.bytes or bundle.estimated_bytes),
        "speed": [asdict(speed) for speed in report.speed],
        "kl": report.quality and report.quality.kl,
        "assistant_kl": report.assistant and report.assistant.kl,
        "picture_kl": report.pictures and report.pictures.kl,
        "retrieval": report.retrieval and asdict(report.retrieval),
        "task": report.task and asdict(report.task),
        "adapters": {
            name: {
                "kl": scores.quality and scores.quality.kl,
                "task": scores.task and asdict(scores.task),
            }
            for name, scores in report.adapters.items()
        },
    }


def figures_table(names: Sequence[str], reports: Sequence[Report]) -> tables.Table:
    def size(report: Report) -> str | None:
        if not report.bundles:
            return None
        bundle = report.bundles[0]
        return (
            units.size(bundle.bytes)
            if bundle.bytes
            else f"about {units.size(bundle.estimated_bytes)}"
        )

    def speeds(report: Report) -> str:
        known = {
            speed.soc: f"{tables.speed_range(speed)} in {tables.RUNTIME_NAMES[speed.runtime]}"
            + ("" if speed.rates else ", by an earlier release's estimate, which is too high")
            for speed in report.speed
        }
        return "\n".join(f"{b.soc}: {known.get(b.soc, 'no figures')}" for b in report.bundles)

    rows: dict[str, Callable[[Report], object]] = {
        "Verdict": verdict.headline,
        "Chip": lambda r: ", ".join(bundle.soc for bundle in r.bundles),
        "Size": size,
        "Estimated tokens/s, full context": lambda r: not r.embedder and speeds(r),
        "Worst cosine": lambda r: r.retrieval and f"{r.retrieval.worst_cosine:.5f}",
        "Top ten kept": lambda r: r.retrieval and f"{r.retrieval.top_ten:.1%}",
        "KL, pictures": lambda r: r.pictures and f"{r.pictures.kl:.4f}",
    }
    scores: dict[str, Callable[[Report], object]] = {
        "KL": lambda r: r.quality and f"{r.quality.kl:.4f}",
        "KL, assistant's tokens": lambda r: r.assistant and f"{r.assistant.kl:.4f}",
        "KL, the task's answers": lambda r: r.on_answers and f"{r.on_answers.kl:.4f}",
        "Task: right": lambda r: r.task and f"{r.task.quantized_correct:,} of {r.task.total:,}",
        "Task: right in float": lambda r: r.task and f"{r.task.float_correct:,}",
        "Task: lost": lambda r: r.task and f"{r.task.lost:,}",
    }
    cells = {label: [cell(report) for report in reports] for label, cell in rows.items()}
    scored = [report.by_adapter() for report in reports]
    for prefix in dict.fromkeys(prefix for by_label in scored for prefix in by_label):
        for label, cell in scores.items():
            cells[prefix + label] = [
                prefix in by_label and cell(by_label[prefix]) for by_label in scored
            ]
    shown = [[label, *(str(c or "-") for c in row)] for label, row in cells.items() if any(row)]
    return [["", *names], *shown]


def settings_table(names: Sequence[str], reports: Sequence[Report]) -> tables.Table:
    def shown(value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return text if len(text) <= 80 else f"{text[:38]} ... {text[-37:]}"

    rows = [[key, *map(shown, values)] for key, values in differing_settings(reports).items()]
    return [["Setting", *names], *rows]
