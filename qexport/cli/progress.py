"""Progress on standard error: bars on a terminal, plain lines anywhere else."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from qexport.cli.output import print_line, print_note, printable, stderr
from qexport.execution.events import Event, Listener, Notice, Piece, Progress

_LINE_EVERY_S = 10


@dataclass
class _Task:
    first: Progress
    last: Progress
    started: float = field(default_factory=time.monotonic)
    updated: float = field(default_factory=time.monotonic)
    printed: float = 0.0

    @property
    def finished(self) -> bool:
        return self.last.done >= self.last.total

    def status(self) -> str:
        last, now = self.last, time.monotonic()
        count = (
            f"{last.done / last.total:.0%}" if last.total > 9999 else f"{last.done}/{last.total}"
        )
        if self.finished:
            return f"{count}, {_clock(self.updated - self.started)}"
        expected = last.expected_s
        if expected is None and last.done > self.first.done:
            pace = (self.updated - self.started) / (last.done - self.first.done)
            expected = pace * (last.total - self.first.done)
        left = (expected or 0) - (now - self.started)
        return f"{count}, {_clock(now - self.started)}" + (
            f", about {_clock(left)} left" * (left >= 1)
        )


def _clock(seconds: float) -> str:
    return f"{seconds // 60:.0f}:{int(seconds % 60):02}"


class _Display:
    def __init__(self, prefix: str, bars: bool) -> None:
        self._prefix, self._tasks = prefix, dict[str, _Task]()
        self._live = None
        if bars:
            self._live = Live(
                console=stderr, get_renderable=self._bars, transient=True, redirect_stdout=False
            )
            self._live.start()

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice):
            print_note(f"{self._prefix}Warning", event.text, "bold yellow")
        elif isinstance(event, Piece):
            self.close()
            print(printable(event.text), end="", flush=True)
        elif isinstance(event, Progress):
            task = self._tasks.setdefault(event.label, _Task(event, event))
            was_finished = task.finished and task.printed
            task.last, task.updated = event, time.monotonic()
            due = task.finished or not task.printed or task.updated - task.printed > _LINE_EVERY_S
            if due and not self._live and not was_finished:
                task.printed = task.updated
                print_line(f"{self._prefix}{event.label}: {task.status()}", console=stderr)

    def _bars(self) -> Table:
        grid = Table.grid(padding=(0, 2))
        for label, task in list(self._tasks.items()):
            bar = ProgressBar(task.last.total, task.last.done, width=30, pulse=not task.last.done)
            grid.add_row(Text(label), bar, Text(task.status()))
        return grid


@contextlib.contextmanager
def show_progress(prefix: str = "") -> Iterator[Listener]:
    """With a prefix, several runs share the screen, so each prints lines."""
    bars = stderr.is_terminal and not stderr.is_dumb_terminal and not prefix
    with contextlib.closing(_Display(prefix, bars)) as display:
        yield display
