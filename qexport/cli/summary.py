"""What a finished run says: on the terminal, and in a CI job's summary."""

import os
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from qexport import units
from qexport.bundle.manifest import README_FILE, REPORT_HTML
from qexport.bundle.platforms import PLATFORMS
from qexport.cli.output import print_line, print_note, print_table
from qexport.execution.events import STAGES
from qexport.execution.redact import redact
from qexport.qairt import release
from qexport.report import markdown, tables, verdict
from qexport.report.results import Bundle, Report

_SHOWN_ANSWERS = 10


def print_summary(report: Report, console: Console) -> None:
    if report.error and len(report.stages) <= 2:
        return  # nothing ran that is worth a table
    if STAGES.index(report.until) >= STAGES.index("evaluate"):
        headline = verdict.headline(report)
        colour = "green" if headline == "PASSED" else "yellow" if verdict.passed(report) else "red"
        print_line(headline, f"bold {colour}", console)
        print_table(tables.checks(report), console, numbers=False)
    if parts := tables.task_parts(report):
        print_table(parts, console)
    if report.answers:
        print_table(tables.answers(report, _SHOWN_ANSWERS), console, numbers=False)
        if (more := len(tables.labelled_answers(report)) - _SHOWN_ANSWERS) > 0:
            print_line(f"{REPORT_HTML} has {more:,} more answers.", console=console)
    if report.quality:
        print_table(tables.quality(report), console)
    print_table(tables.stages(report), console)
    print_line(console=console)
    for line, style in _closing_lines(report):
        print_line(line, style, console)


def _closing_lines(report: Report) -> Iterator[tuple[str, str]]:
    work = [stage for stage in report.stages if stage.name not in ("plan", "package")]
    if work and not report.error and all(stage.cached for stage in work):
        yield "Nothing was recomputed: every result came from the cache.", ""
    if not report.error:
        yield from ((line, "") for line in tables.chip_speed_lines(report))
    for bundle in report.bundles:
        if bundle.written:
            place = f"{_short(bundle.output)} ({units.size(bundle.bytes)})"
            yield f"Bundle: {place}, with its {README_FILE}", "bold green"
            yield from ((line, "") for line in _how_to_run(bundle, report.qairt))
    if not report.error and not any(bundle.written for bundle in report.bundles):
        yield f"Stopped after {report.until}, as asked; no bundle was written.", ""
    if report.page and not report.error:
        yield f"Report: {_short(report.page)}", ""


def _short(path: str) -> str:
    relative = os.path.relpath(path)
    return path if relative.startswith(("..", "-")) else relative


def _how_to_run(bundle: Bundle, qairt: str | None) -> Iterator[str]:
    vtcm = f", {bundle.vtcm_mb} MB VTCM" if bundle.vtcm_mb else ""
    memory = units.size(bundle.device_memory_bytes)
    yield (
        f"It needs {bundle.soc} (HTP v{bundle.htp_arch}{vtcm}), about {memory} of memory, and "
        f"QAIRT {release(qairt or '')} or newer."
    )
    if bundle.runtimes:
        runtimes = " and ".join(tables.RUNTIME_NAMES[name] for name in bundle.runtimes)
        yield f"It is for {runtimes}. To try it, add the SDK's files that {README_FILE} lists:"
        yield from (f"  {command}" for command in PLATFORMS[bundle.platform].commands)


def append_markdown(file: Path, reports: list[tuple[str, Report]]) -> None:
    def table(rows: tables.Table) -> str:
        return markdown.table([[redact(cell) for cell in row] for row in rows])

    parts = ["## qexport", table(tables.outcomes(reports))]
    for name, report in reports:
        parts.append(f"### {markdown.escaped(name)}: {verdict.headline(report)}")
        notes = filter(None, (report.error, *report.warnings))
        parts += [f"> {markdown.escaped(redact(note))}" for note in notes]
        parts += [table(tables.checks(report))] if report.stages else []
        parts += [table(rows)] if (rows := tables.task_parts(report)) else []
        parts += [table(tables.answers(report, _SHOWN_ANSWERS))] if report.answers else []
        parts += [table(tables.quality(report))] if report.quality else []
        parts += [table(tables.stages(report))] if report.stages else []
    try:
        with file.open("a", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write("\n\n".join(parts) + "\n\n")
    except OSError as error:
        print_note(
            "Warning", f"GITHUB_STEP_SUMMARY: cannot write {file}: {error.strerror}.", "yellow"
        )
