"""Puts reports side by side, and decides whether a later one is worse than an earlier."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from qexport import units
from qexport.errors import InputError
from qexport.report import tables, verdict
from qexport.report.results import Answer, Report

# A rise in KL is a regression beyond both of these; a fall in right answers, beyond this share.
KL_SHARE, KL_NATS, TASK_SHARE = 0.1, 0.001, 0.01

_MEASURES = {"evaluation": "KL", "prompts": "task score"}
_NO_SETTINGS = ("output", "evaluation.baseline")


def caveats(first: Report, last: Report) -> Iterator[str]:
    """Why some of the two's scores cannot be compared."""
    for name in sorted(first.adapters.keys() ^ last.adapters.keys()):
        yield f"Only one has the adapter {name}, so that is not compared."
    for text, measure in _MEASURES.items():
        if _has(first, text) and not _has(last, text):
            yield f"Only the first has a {measure}, so that is not compared."
        elif _has(first, text) and not _same_text(first, last, text):
            kind = "prompts or expected answers" if text == "prompts" else "held-out tokens"
            yield (
                f"They were scored on different text (other {kind}), so their {measure} cannot "
                "be compared."
            )


def regressions(first: Report, last: Report) -> list[str]:
    """Only quality counts: size and speed are what it is traded for."""
    comparable = [text for text in _MEASURES if _has(first, text) and _has(last, text)]
    comparable = [text for text in comparable if _same_text(first, last, text)]
    found = ["it failed its own gates"] if last.error else []
    if not comparable and not found:
        raise InputError(
            "Nothing can be compared: the two have no KL or task score from the same text. "
            "Score both on the same evaluation.data and evaluation.prompts."
        )
    earlier, later = first.by_adapter(), last.by_adapter()
    for label in (label for label in earlier if label in later):
        found += [label + fault for fault in _worse(earlier[label], later[label], comparable)]
    return found


def _worse(first: Report, last: Report, comparable: Sequence[str]) -> Iterator[str]:
    for name in ("quality", "assistant") if "evaluation" in comparable else ():
        before, after = getattr(first, name), getattr(last, name)
        if before and after and after.kl - before.kl > max(KL_SHARE * before.kl, KL_NATS):
            over = " over the assistant's tokens" * (name == "assistant")
            yield f"KL{over} rose from {before.kl:.4g} to {after.kl:.4g}"
    if "prompts" in comparable and first.task and last.task:
        was, now = first.task.quantized_correct, last.task.quantized_correct
        if was - now > TASK_SHARE * last.task.total:
            yield f"right answers fell from {was:,} to {now:,} of {last.task.total:,}"


def _has(report: Report, text: str) -> bool:
    return (report.quality if text == "evaluation" else report.task) is not None


def _same_text(first: Report, last: Report, text: str) -> bool:
    if text in first.scored_on and text in last.scored_on:
        return first.scored_on[text] == last.scored_on[text]
    # The earliest reports have no digest, but the float model's perplexity is as telling.
    if not (first.quality and last.quality):
        return False
    return math.isclose(first.quality.float_ppl, last.quality.float_ppl, rel_tol=1e-3)


def differing_settings(reports: Sequence[Report]) -> dict[str, list[Any]]:
    """Of the keys that every report has; one from an earlier release lacks the newer keys."""
    flat = [dict(_flattened(r.config or {"model": {"id": r.model}})) for r in reports]
    for settings in flat:
        settings.setdefault("target.soc", None)
    keys = dict.fromkeys(key for settings in flat for key in settings if key not in _NO_SETTINGS)
    found = {
        key: [settings.get(key) for settings in flat] for key in keys if all(key in s for s in flat)
    }
    return {key: values for key, values in found.items() if any(v != values[0] for v in values)}


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        whole = key in ("template_options", "genie", "sampler", "soc", "adapters")
        if isinstance(value, Mapping) and not whole:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def changed_answers(reports: Sequence[Report]) -> list[dict[str, Any]]:
    """The prompts that all were asked, and whose quantized answers differ."""

    def by_prompt(report: Report) -> dict[tuple[str, int], Answer]:
        found: dict[tuple[str, int], Answer] = {}
        repeats: dict[str, int] = {}
        for answer in sorted(report.answers, key=lambda answer: answer.get("number", 0)):
            repeats[answer["prompt"]] = repeats.get(answer["prompt"], 0) + 1
            found[answer["prompt"], repeats[answer["prompt"]]] = answer
        return found

    asked = [by_prompt(report) for report in reports]
    rows = [[answers[key] for answers in asked] for key in asked[0] if all(key in a for a in asked)]
    rows = [row for row in rows if len({answer["quantized"] for answer in row}) > 1]
    rows.sort(
        key=lambda row: (
            not row[0].get("quantized_correct") or bool(row[-1].get("quantized_correct"))
        )
    )
    return [
        {
            "prompt": row[0]["prompt"],
            "expected": row[-1].get("expected"),
            "answers": [answer["quantized"] for answer in row],
            "correct": [answer.get("quantized_correct") for answer in row],
        }
        for row in rows
    ]


def figures(report: Report) -> dict[str, Any]:
    """What `compare --json` has for each run."""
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
        "task": report.task and asdict(report.task),
        "adapters": {
            name: {"kl": own.quality and own.quality.kl, "task": own.task and asdict(own.task)}
            for name, own in report.adapters.items()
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

    rows: dict[str, Callable[[Report], object]] = {
        "Verdict": verdict.headline,
        "Chip": lambda r: ", ".join(bundle.soc for bundle in r.bundles),
        "Size": size,
        "Estimated tokens/s": lambda r: ", ".join(map(tables.speed_range, r.speed)),
    }
    scores: dict[str, Callable[[Report], object]] = {
        "KL": lambda r: r.quality and f"{r.quality.kl:.4f}",
        "KL, assistant's tokens": lambda r: r.assistant and f"{r.assistant.kl:.4f}",
        "Task: right": lambda r: r.task and f"{r.task.quantized_correct:,} of {r.task.total:,}",
        "Task: right in float": lambda r: r.task and f"{r.task.float_correct:,}",
        "Task: lost": lambda r: r.task and f"{r.task.lost:,}",
    }
    cells = {label: [cell(report) for report in reports] for label, cell in rows.items()}
    scored = [report.by_adapter() for report in reports]
    for prefix in dict.fromkeys(prefix for own in scored for prefix in own):
        for label, cell in scores.items():
            cells[prefix + label] = [prefix in own and cell(own[prefix]) for own in scored]
    shown = [[label, *(str(c or "-") for c in row)] for label, row in cells.items() if any(row)]
    return [["", *names], *shown]


def settings_table(names: Sequence[str], reports: Sequence[Report]) -> tables.Table:
    def shown(value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return text if len(text) <= 80 else f"{text[:38]} ... {text[-37:]}"

    rows = [[key, *map(shown, values)] for key, values in differing_settings(reports).items()]
    return [["Setting", *names], *rows]
