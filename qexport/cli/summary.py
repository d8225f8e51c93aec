"""The summary of a finished run. It fits one screen, and the verdict follows it.

The checks, the bundles and the path of the report are always shown. The other sections take the
lines that are left, in order of importance. report.html has them all in full.
"""

import os
import shlex
from collections.abc import Iterator

from rich.cells import cell_len, set_cell_size
from rich.console import Console, RenderableType
from rich.text import Text

from qexport import units
from qexport.bundle.manifest import README_FILE
from qexport.bundle.platforms import PLATFORMS
from qexport.cli.output import print_line, rich_table
from qexport.execution.events import STAGES
from qexport.report import tables, verdict
from qexport.report.markdown import printable
from qexport.report.results import Bundle, Report, got_worse, is_lost

Section = list[RenderableType]

_SCREEN_LINES = 40
_MAX_ANSWERS, _MAX_TASK_PARTS, _MAX_CHIPS = 3, 8, 6
_MAX_DETAIL_WIDTH, _MAX_LABEL_WIDTH = 200, 28
_COLUMN_GAP = 3
_STATUS_ORDER = ("failed", "skipped", "no gate", "passed")


def print_summary(report: Report, console: Console) -> None:
    """Print the summary, and leave room on the screen for the run's error and its verdict."""
    if _failed_early(report):
        return
    outcome = _outcome(report, console)
    ending = [_line(text) for text in ("", report.error, _verdict(report)) if text is not None]
    room = _SCREEN_LINES - _height(outcome + ending, console)
    checks = _checks(report, console, room) if _verdict(report) else []
    room -= _height(checks, console)

    optional = {  # in the order in which they are printed
        "task": _table(tables.task_parts(report), console, _MAX_TASK_PARTS),
        "answers": _answers(report, console),
        "quality": _table(tables.quality(report), console) if report.quality else [],
        "stages": _table(tables.stages(report), console),
    }
    by_importance = ["stages", "task", "answers", "quality"]
    if any(is_lost(answer) or got_worse(answer) for _, answer in tables.labelled_answers(report)):
        by_importance = ["answers", "task", "stages", "quality"]
    for name in by_importance:
        if (height := _height(optional[name], console)) <= room:
            room -= height
        else:
            del optional[name]

    for section in (checks, *optional.values(), outcome):
        for item in section:
            console.print(item, soft_wrap=isinstance(item, Text))


def print_verdict(report: Report, console: Console) -> None:
    if headline := _verdict(report):
        colour = "green" if headline == "PASSED" else "yellow" if verdict.passed(report) else "red"
        print_line(f"\n{headline}", f"bold {colour}", console)


def _failed_early(report: Report) -> bool:
    """Tell whether the run failed before it did anything that is worth a table."""
    return bool(report.error) and len(report.stages) <= 2


def _verdict(report: Report) -> str | None:
    is_checked = STAGES.index(report.until) >= STAGES.index("evaluate")
    return verdict.headline(report) if is_checked and not _failed_early(report) else None


def _checks(report: Report, console: Console, room: int) -> Section:
    """Make the table of checks. If it needs more than `room` lines, those that passed go first."""
    header, *rows = tables.checks(report)
    rows = [[name, status, _clipped(detail, _MAX_DETAIL_WIDTH)] for name, status, detail in rows]
    section = _table([header, *rows], console, numbers=False)
    rows.sort(key=lambda row: _STATUS_ORDER.index(row[1]))
    for count in range(len(rows) - 1, 0, -1):
        if _height(section, console) <= room:
            break
        section = _table([header, *rows], console, count, numbers=False)
    return section


def _answers(report: Report, console: Console) -> Section:
    """Show the first answers, each on one line. Those that got worse or were lost come first."""
    if not report.answers:
        return []
    columns = [
        column
        for column in zip(*tables.answers(report, _MAX_ANSWERS), strict=True)
        if column[0] not in ("Category", "Baseline")
    ]
    labels = [
        [_clipped(cell, _MAX_LABEL_WIDTH) for cell in column]
        for column in columns
        if column[0] in ("Result", "Id")
    ]
    texts = columns[len(labels) :]
    taken = sum(max(map(cell_len, column)) for column in labels) + _COLUMN_GAP * len(columns)
    width = (console.width - taken) // len(texts)
    clipped = [[_clipped(cell, width) for cell in column] for column in texts]
    rows = [list(row) for row in zip(*labels, *clipped, strict=True)]
    omitted = len(tables.labelled_answers(report)) - _MAX_ANSWERS
    return _table(rows, console, numbers=False) + _more(omitted)


def _outcome(report: Report, console: Console) -> Section:
    """Say what the run wrote, and where."""
    section, written = [], [bundle for bundle in report.bundles if bundle.written]
    if len(report.bundles) > 1:
        section += _table(_chips(report, console.width), console, _MAX_CHIPS, numbers=False)
    section += map(_line, ["", *tables.routing_lines(report), *tables.speculation_lines(report)])
    section += map(_line, tables.embedder_lines(report.embedder))
    work = [stage for stage in report.stages if stage.name not in ("plan", "package")]
    if work and not report.error and all(stage.cached for stage in work):
        section.append(_line("Nothing was recomputed: every result came from the cache."))
    if len(report.bundles) > 1 and written:
        section.append(_line(f"Each bundle's {README_FILE} says what it needs and how to run it."))
    elif len(report.bundles) == 1 and not report.error:
        section += _one_chip(report, report.bundles[0])
    if not report.error and not written:
        section.append(_line(f"Stopped after {report.until}, as asked; no bundle was written."))
    if report.page and not report.error:
        section.append(_line(f"Report: {_short(report.page)}"))
    return section


def _chips(report: Report, width: int) -> tables.Table:
    """Make a row for each chip, with those that failed first."""
    speeds = {speed.soc: tables.speed_range(speed) for speed in report.speed}
    rows = [["SoC", "Result", "Size", "Est. tokens/s", "Bundle or cause"]]
    for bundle in sorted(report.bundles, key=lambda bundle: not bundle.error):
        if bundle.error:
            rows.append([bundle.soc, "failed", "", "", _clipped(bundle.error, width // 2)])
        elif bundle.written:
            size, speed = units.size(bundle.bytes), speeds.get(bundle.soc, "")
            rows.append([bundle.soc, "ok", size, speed, _short(bundle.output)])
        else:
            rows.append([bundle.soc, "no bundle", "", speeds.get(bundle.soc, ""), ""])
    return rows


def _one_chip(report: Report, bundle: Bundle) -> Iterator[Text]:
    for speed in report.speed:
        yield _line(
            f"Estimate for {speed.soc} in {tables.RUNTIME_NAMES[speed.runtime]}: decoding at "
            f"{tables.speed_range(speed)} tokens/s at a full context."
        )
    if not bundle.written:
        return
    place = f"{_short(bundle.output)} ({units.size(bundle.bytes)})"
    yield _line(f"Bundle: {place}, with its {README_FILE}", "bold green")
    vtcm = f", {bundle.vtcm_mb} MB VTCM" if bundle.vtcm_mb else ""
    memory = units.size(bundle.device_memory_bytes)
    yield _line(
        f"It needs {bundle.soc} (HTP v{bundle.htp_arch}{vtcm}), about {memory} of memory, and "
        f"QAIRT {report.least_qairt} or newer."
    )
    if report.embedder:
        yield _line(
            f"It is for Genie. To try it here: qexport embed {_quoted(bundle)} TEXT --compiled"
        )
    elif not bundle.runs_in_genie:
        yield _line(f"It is for GenieX alone. Its {README_FILE} has the commands.")
    elif bundle.runtimes:
        names = " and ".join(tables.RUNTIME_NAMES[name] for name in bundle.runtimes)
        how = f", add the SDK's files that {README_FILE} lists"
        commands = PLATFORMS[bundle.platform].commands
        if bundle.platform == "android":
            how = " on a phone"
            commands = (f"qexport deploy {_quoted(bundle)} --sdk QAIRT_SDK",)
        yield _line(f"It is for {names}. To try it{how}:")
        yield from (_line(f"  {command}") for command in commands)


def _table(
    table: tables.Table, console: Console, max_rows: int | None = None, numbers: bool = True
) -> Section:
    if not table:
        return []
    header, *rows = table
    shown = rows[:max_rows]
    laid_out = rich_table([header, *shown], console, numbers)
    return [_line(""), laid_out, *_more(len(rows) - len(shown))]


def _more(omitted: int) -> Section:
    return [_line(f"... and {omitted:,} more in the report.", "dim")] if omitted > 0 else []


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _height(section: Section, console: Console) -> int:
    return sum(len(console.render_lines(item, pad=False)) for item in section)


def _clipped(text: str, width: int) -> str:
    """Put a text on one line of at most `width` terminal columns."""
    text = printable(" ".join(text.split()))
    return text if cell_len(text) <= width else f"{set_cell_size(text, max(width - 3, 1))}..."


def _quoted(bundle: Bundle) -> str:
    return shlex.quote(_short(bundle.output))


def _short(path: str) -> str:
    relative = os.path.relpath(path)
    return path if relative.startswith(("..", "-")) else relative
