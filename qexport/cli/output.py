"""Printing. Whatever it holds, text is shown as it is: no markup, no control codes."""

import json

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from qexport.errors import QexportError
from qexport.execution.redact import redact
from qexport.report.markdown import printable
from qexport.report.tables import Table

_UNWRAPPED = 160


def _console(stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED
    return console


stdout, stderr = _console(False), _console(True)


def print_line(text: str = "", style: str = "", console: Console = stdout) -> None:
    console.print(Text(printable(text), style), soft_wrap=True)


def print_note(label: str, text: str, style: str) -> None:
    stderr.print(Text.assemble((f"{label}: ", style), printable(redact(text))), soft_wrap=True)


def print_error(error: QexportError) -> None:
    log = error.report.log if error.exit_code == 1 and error.report else None
    print_note(
        "Error", f"{error}\nLog: {log}" if log and log not in str(error) else str(error), "bold red"
    )


def print_table(table: Table, console: Console = stdout, numbers: bool = True) -> None:
    console.print()
    console.print(rich_table(table, console, numbers))


def rich_table(table: Table, console: Console, numbers: bool) -> RichTable:
    """Lay out a table. `numbers` aligns every column but the first to the right."""
    header, *rows = table
    lines = box.SIMPLE_HEAD if console.is_terminal else None
    shown = RichTable(box=lines, show_edge=False, pad_edge=False)
    for position, name in enumerate(header):
        shown.add_column(
            Text(printable(name)),
            justify="right" if position and numbers else "left",
            overflow="fold",
        )
    for row in rows:
        shown.add_row(*(Text(printable(cell)) for cell in row))
    return shown


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))
