"""Writes a run's results to a GitHub Actions step summary.

Anyone who can see the repository reads that page, so it gets only what a bundle may hold. Errors
and warnings can quote prompts, answers and file names, and are only pointed to.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qexport.bundle.private import hidden, public_report
from qexport.cli.output import print_note
from qexport.config.loader import sections
from qexport.execution.redact import redact
from qexport.report import markdown, tables, verdict
from qexport.report.results import Report


def append_step_summary(file: Path, reports: Sequence[tuple[str, Report]]) -> None:
    """Append the verdicts, scores and timings of these runs, each under its config's name."""

    def table(rows: tables.Table) -> str:
        return markdown.table([[redact(cell) for cell in row] for row in rows])

    public = [(hidden(name), _without_private_text(report)) for name, report in reports]
    parts = ["## qexport", table(tables.outcomes(public))]
    for name, report in public:
        parts.append(f"### {markdown.escaped(name)}: {verdict.headline(report)}")
        notes = filter(None, (report.error, *report.warnings))
        parts += [f"> {markdown.escaped(note)}" for note in notes]
        parts += [table(tables.checks(report))] if report.stages else []
        parts += [table(rows)] if (rows := tables.task_parts(report)) else []
        parts += [table(tables.quality(report))] if report.quality else []
        parts += [table(tables.stages(report))] if report.stages else []
    try:
        with file.open("a", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write("\n\n".join(parts) + "\n\n")
    except OSError as error:
        print_note(
            "Warning", f"GITHUB_STEP_SUMMARY: cannot write {file}: {error.strerror}.", "yellow"
        )


def _without_private_text(report: Report) -> Report:
    def pointer(kind: str, message: str) -> str:
        return f"{kind}{_about_key(message)}: see the job's log."

    bundles = [
        replace(
            bundle,
            output=hidden(bundle.output),
            error=bundle.error and pointer("Error", bundle.error),
        )
        for bundle in report.bundles
    ]
    return replace(
        public_report(report),
        bundles=bundles,
        error=report.error and pointer(f"Error (exit code {report.exit_code})", report.error),
        warnings=list(dict.fromkeys(pointer("Warning", text) for text in report.warnings)),
    )


def _about_key(message: str) -> str:
    """Name the config key that a message begins with, if any."""
    *path, key = (first_word := message.partition(" ")[0].removesuffix(":")).split(".")
    section = sections().get(tuple(path))
    return f" about {first_word}" if section and key in section.model_fields else ""
