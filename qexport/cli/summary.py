"""What a finished run says on the terminal."""

import os
from collections.abc import Iterator

from rich.console import Console

from qexport import units
from qexport.bundle.manifest import README_FILE, REPORT_HTML
from qexport.bundle.platforms import PLATFORMS
from qexport.cli.output import print_line, print_table
from qexport.execution.events import STAGES
from qexport.qairt import release
from qexport.report import tables, verdict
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
