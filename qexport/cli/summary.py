"""What a finished run says: on the terminal, and in a CI job's summary."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from qexport import units
from qexport.bundle.manifest import PROMPT_FILE, REPORT_HTML
from qexport.cli.output import print_line, print_note, print_table, printable
from qexport.execution.redact import redact
from qexport.genie.config import GENIE_CONFIG
from qexport.qnn.socs import GENIE_ARCH
from qexport.report import tables
from qexport.report.results import Bundle, Report

_ON_DEVICE = "/data/local/tmp/qexport"


def print_summary(report: Report, console: Console) -> None:
    if report.error and len(report.stages) <= 2:
        return  # nothing ran that is worth a table
    print_table(tables.stages(report), console)
    if report.quality:
        print_table(tables.quality(report), console)
    if report.answers:
        print_table(tables.answers(report), console, numbers=False)
    print_line(console=console)
    for line, style in _closing_lines(report):
        print_line(line, style, console)


def _closing_lines(report: Report) -> Iterator[tuple[str, str]]:
    work = [stage for stage in report.stages if stage.name not in ("plan", "package")]
    if work and not report.error and all(stage.cached for stage in work):
        yield "Nothing was recomputed: every result came from the cache.", ""
    if report.verification and all(check.passed for check in report.verification):
        count, lowest = len(report.verification), min(c.sqnr_db for c in report.verification)
        yield (
            f"{count} compiled graphs match the simulation ({lowest:g} dB at worst).",
            "",
        )
    for bundle in report.bundles:
        if bundle.written:
            yield (
                f"Bundle: {_short(bundle.output)} ({units.size(bundle.bytes)}), with {REPORT_HTML}",
                "bold green",
            )
            yield from ((line, "") for line in _how_to_run(bundle, report.qairt))
    if not report.error and not any(bundle.written for bundle in report.bundles):
        yield f"Stopped after {report.stages[-1].name}, as asked; no bundle was written.", ""


def _short(path: str) -> str:
    relative = os.path.relpath(path)
    return path if relative.startswith(("..", "-")) else relative


def _how_to_run(bundle: Bundle, qairt: str | None) -> Iterator[str]:
    runtime = f"QAIRT {qairt} or newer" if qairt else "the QAIRT of AI Hub's job, or newer"
    vtcm = f", {bundle.vtcm_mb} MB VTCM" if bundle.vtcm_mb else ""
    yield f"It needs {bundle.soc} (HTP v{bundle.htp_arch}{vtcm}) and {runtime}."
    if bundle.htp_arch >= GENIE_ARCH:
        yield "On a device that has those libraries (docs/deployment.md):"
        yield f"  adb push {shlex.quote(f'{_short(bundle.output)}/.')} {_ON_DEVICE}"
        yield f"  adb shell 'cd {_ON_DEVICE} &&"
        yield f"    genie-t2t-run -c {GENIE_CONFIG} --prompt_file {PROMPT_FILE}'"


def append_markdown(file: Path, reports: list[tuple[str, Report]]) -> None:
    parts = ["## qexport", _markdown(tables.outcomes(reports))]
    for name, report in reports:
        parts.append(f"### {_escaped(name)}")
        parts += [f"> {_escaped(note)}" for note in (report.error, *report.warnings) if note]
        parts += [_markdown(tables.quality(report))] if report.quality else []
        parts += [_markdown(tables.stages(report))] if report.stages else []
    try:
        with file.open("a", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write("\n\n".join(parts) + "\n\n")
    except OSError as error:
        print_note(
            "Warning", f"GITHUB_STEP_SUMMARY: cannot write {file}: {error.strerror}.", "yellow"
        )


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~#$@!])", r"\\\1", printable(redact(text))).replace("\n", "<br>")


def _markdown(table: tables.Table) -> str:
    header, *rows = ([_escaped(cell) for cell in row] for row in table)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
