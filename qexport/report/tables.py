"""A report's figures as rows of plain text, for the terminal, Markdown and HTML alike."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from qexport import units
from qexport.qnn.throughput import BEST_PUBLISHED_TOKENS_PER_S
from qexport.report import verdict
from qexport.report.results import (
    Answer,
    Candidate,
    EmbedderSummary,
    KindError,
    Latency,
    Quality,
    Rate,
    Report,
    Speculation,
    Speed,
    Stage,
    TensorError,
    TreeScore,
    got_worse,
    is_changed,
    is_lost,
    urgency,
)

Table = list[list[str]]  # the first row is the header

RUNTIME_NAMES = {"genie": "Genie", "geniex": "GenieX"}


def stages(report: Report) -> Table:
    def cached(stage: Stage) -> str:
        if stage.cached or not stage.items_cached:
            return "yes" if stage.cached else "no"
        return f"{stage.items_cached} of {stage.items}"

    def row(name: str, wall: float, cpu: float, peak: float, state: str) -> list[str]:
        return [name, f"{wall:,.1f} s", f"{cpu:,.1f} s", f"{peak:,.0f} MiB", state]

    cpu = sum(stage.cpu_s for stage in report.stages)
    return [
        ["Stage", "Wall", "CPU", "Peak memory", "Cached"],
        *(row(s.name, s.wall_s, s.cpu_s, s.peak_rss_mb, cached(s)) for s in report.stages),
        row("total", report.wall_s, cpu, report.peak_rss_mb, ""),
    ]


def quality(report: Report) -> Table:
    def row(name: str, found: Quality) -> list[str]:
        rise = found.quantized_ppl / found.float_ppl - 1
        return [
            name,
            f"{found.tokens:,}",
            f"{found.kl:.4f}",
            f"{found.top1:.1%}",
            f"{found.float_ppl:.2f}",
            f"{found.quantized_ppl:.2f} ({rise:+.1%})",
        ]

    scored = {
        label + name: found
        for label, scored in report.by_adapter().items()
        for name, found in (
            ("held-out", scored.quality),
            ("assistant's tokens", scored.assistant),
            ("full context", scored.full_context),
            ("the task's answers", scored.on_answers),
            ("about pictures", scored.pictures),
        )
    }
    return [
        ["Quality", "Tokens", "KL", "Top-1", "Float ppl", "Simulated ppl"],
        *(row(name, found) for name, found in scored.items() if found),
    ]


def verification(report: Report) -> Table:
    return [
        ["Compiled graph", "SoC", "Nearest its limit", "Run", "SQNR", "Limit"],
        *(
            [c.graph, c.soc, c.tensor, c.ran, f"{c.sqnr_db:g} dB", f"{c.min_db:g} dB"]
            for c in report.verification
        ),
    ]


def checks(report: Report) -> Table:
    rows = [[check.name, check.status, check.detail] for check in verdict.checks(report)]
    return [["Check", "Result", "Detail"], *rows]


def tensors(errors: Sequence[TensorError], measure: str = "KL") -> Table:
    rows = [[e.name + " (clipped)" * e.clipped, str(e.bits), f"{e.kl:.2g}"] for e in errors]
    return [["Tensor", "Bits", measure], *rows]


def kinds(errors: Sequence[KindError], measure: str = "KL") -> Table:
    total = max(sum(error.kl for error in errors), 1e-30)
    rows = [[e.name, str(e.bits), f"{e.kl:.2g}", f"{e.kl / total:.0%}"] for e in errors]
    return [["Kind", "Bits", measure, "Share"], *rows, ["sum", "", f"{total:.2g}", "100%"]]


def labelled_answers(report: Report) -> list[tuple[str, Answer]]:
    """List the answers of the base model and of every adapter, the most urgent first."""
    found = [(label, a) for label, scored in report.by_adapter().items() for a in scored.answers]
    return sorted(found, key=lambda item: urgency(item[1]))


def answer_pictures(report: Report) -> list[list[str]]:
    return [answer.get("pictures", []) for _, answer in labelled_answers(report)]


def answers(report: Report, most: int | None = None) -> Table:
    def outcome(answer: Answer) -> str:
        if answer.get("expected") is None:
            return "changed" if is_changed(answer) else "same"
        if answer["quantized_correct"]:
            return "right" if answer["float_correct"] else "gained"
        result = "WORSE" if got_worse(answer) else "LOST" if is_lost(answer) else "wrong in both"
        return f"{result} ({call})" if (call := answer.get("quantized_call")) else result

    shown = labelled_answers(report)[:most]
    columns = {
        "Id": "id",
        "Category": "category",
        "Prompt": "prompt",
        "Expected": "expected",
        "Baseline": "baseline",
        "Float": "float",
        "Quantized (simulated)": "quantized",
    }
    columns = {
        t: key for t, key in columns.items() if any(a.get(key) is not None for _, a in shown)
    }
    rows = [
        [label + outcome(answer), *(str(answer.get(key) or "") for key in columns.values())]
        for label, answer in shown
    ]
    return [["Result", *columns], *rows]


def task_parts(report: Report) -> Table:
    """Break the task's score down by category, and its tool calls by how far they got."""
    rows: list[list[Any]] = []
    for label, task in ((label, scored.task) for label, scored in report.by_adapter().items()):
        for name, part in task.categories.items() if task else ():
            rows.append([label + name, part.total, part.float_correct, part.quantized_correct])
        if task and task.float_calls and task.quantized_calls:
            for name in ("valid", "right_names", "right_arguments"):
                counts = getattr(task.float_calls, name), getattr(task.quantized_calls, name)
                rows.append(
                    [f"{label}calls: {name.replace('_', ' ')}", task.float_calls.total, *counts]
                )
    header = ["Part of the task", "Prompts", "Float", "Quantized (simulated)"]
    return (
        [header, *([name, *(f"{n:,}" for n in counts)] for name, *counts in rows)] if rows else []
    )


def candidates(tried: Sequence[Candidate]) -> Table:
    rows = [
        {
            "Candidate": str(number),
            "Weights": f"{candidate.average_bits:.2f} bits",
            "Head": f"{candidate.head_bits} bits",
            "Cache": f"{candidate.kv_cache_bits} bits",
            "Size": units.size(candidate.bytes),
            "A token": units.size(candidate.bytes_per_token),
            "Est. tokens/s": f"{candidate.tokens_per_s:,.0f}" if candidate.tokens_per_s else "-",
            "KL": "-" if candidate.kl is None else f"{candidate.kl:.4f}",
            "Task": f"{candidate.task.quantized_correct:,} of {candidate.task.total:,}"
            if candidate.task
            else "-",
            "Result": "CHOSEN"
            if candidate.chosen
            else "passed"
            if candidate.passed
            else f"failed {', '.join(candidate.failed)}",
        }
        for number, candidate in enumerate(tried, 1)
    ]
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def speed_lines(chips: Sequence[str], speeds: Sequence[Speed]) -> Iterator[str]:
    for chip in chips:
        if not (speed := next((speed for speed in speeds if speed.soc == chip), None)):
            yield f"No speed estimate for {chip}: there are no published figures to fit one to."
            continue
        for runtime, rates in groupby(speed.rates, lambda rate: rate.runtime):
            each = " and ".join(
                f"{speed_range(rate)} tokens/s at a context of {rate.context_length:,}"
                for rate in rates
            )
            yield f"Estimate for {chip} in {RUNTIME_NAMES[runtime]}: decoding at {each}."
        if speed.first_token:
            each = "; ".join(
                f"{latency_range(found)} for a prompt of {found.prompt_tokens:,} tokens"
                for found in speed.first_token
            )
            yield f"Estimate for {chip} of the time to the first token: {each}."
        if speed.picture:
            yield f"A picture of the most tiles adds {latency_range(speed.picture)} to that."
        if any(rate.high_tokens_per_s >= BEST_PUBLISHED_TOKENS_PER_S for rate in speed.rates):
            yield (
                f"The estimate stops at {BEST_PUBLISHED_TOKENS_PER_S}, the best published figure "
                "on any NPU."
            )


def chip_speed_lines(report: Report) -> list[str]:
    if report.embedder:
        return list(embedder_lines(report.embedder))
    lines = speed_lines([bundle.soc for bundle in report.bundles], report.speed)
    return [*speculation_lines(report), *lines]


def routing_lines(report: Report) -> Iterator[str]:
    if (share := report.other_experts) is not None:
        yield f"In an average layer, {share:.1%} of the tokens get another expert than in float."


def speculation_lines(report: Report) -> Iterator[str]:
    if (found := report.speculation) and found.used:
        yield (
            f"Speculative decoding gives {found.tokens_per_step:.2f} tokens a step, and is "
            f"estimated to be {found.speed_up:.2f} times as fast."
        )
    elif found:
        yield "Speculative decoding would gain nothing here, so the dialog is the basic one."


def speculation(found: Speculation) -> Table:
    def row(tree: TreeScore) -> list[str]:
        figures = (f"{x:.2f}" for x in (tree.tokens_per_step, tree.step_cost, tree.speed_up))
        name = str(tree.branches) + " (chosen)" * (found.used and tree.branches == found.branches)
        return [name, str(tree.step_length), *figures]

    header = ["Tree of guesses", "Rows", "Tokens a step", "Time of a step", "Speed-up"]
    return [header, *map(row, found.trees)]


def latency_range(latency: Latency) -> str:
    if latency.high_ms < 1000:
        return f"{latency.low_ms:.0f} to {latency.high_ms:.0f} ms"
    return f"{latency.low_ms / 1000:.1f} to {latency.high_ms / 1000:.1f} s"


def speed_range(speed: Speed | Rate) -> str:
    digits = 0 if speed.low_tokens_per_s >= 10 else 1
    return f"{speed.low_tokens_per_s:,.{digits}f} to {speed.high_tokens_per_s:,.{digits}f}"


def outcomes(reports: list[tuple[str, Report]]) -> Table:
    """Make a row for each config and chip."""
    rows = [["Config", "SoC", "Result", "Bundle or cause"]]
    for name, report in reports:
        for bundle in report.bundles:
            if bundle.error:
                rows.append([name, bundle.soc, "failed", bundle.error.splitlines()[0]])
            else:
                rows.append([name, bundle.soc, "ok", bundle.output if bundle.written else ""])
        if not report.bundles:
            rows.append([name, "", "failed", (report.error or "\n").splitlines()[0]])
    return rows


def embedder_lines(summary: EmbedderSummary | None) -> Iterator[str]:
    if not summary:
        return
    yield (
        f"A vector has {summary.vector_size:,} values, from {summary.pooling} pooling over up to "
        f"{summary.longest_text_tokens:,} tokens."
    )
    for soc, time in summary.time_per_text.items():
        yield f"Estimate for {soc}: {time.low_ms:,g} to {time.high_ms:,g} ms for any one text."
