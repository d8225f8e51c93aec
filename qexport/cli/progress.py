"""Progress on standard error: bars on a terminal, plain lines anywhere else."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from qexport.cli.output import print_line, print_note, stderr
from qexport.execution.events import Event, Listener, Notice, Progress

_LINE_EVERY_S = 10
_GUESSED_S = 30  # for work that has not yet shown its pace


@dataclass
class _Task:
    first: Progress
    last: Progress
    started: float = field(default_factory=time.monotonic)
    updated: float = field(default_factory=time.monotonic)
    printed: float = 0.0
    shown: float = 0.0

    @property
    def finished(self) -> bool:
        return self.last.done >= self.last.total

    @property
    def expected_s(self) -> float | None:
        """From start to finish."""
        first, last = self.first, self.last
        if last.expected_s is None and last.done > first.done:
            pace = (self.updated - self.started) / (last.done - first.done)
            return pace * (last.total - first.done)
        return last.expected_s

    def share(self) -> float:
        """Through a long step it creeps toward the next, which it never reaches."""
        first, last, waited = self.first, self.last, time.monotonic() - self.updated
        if self.finished:
            return 1
        step = 1 if last.total > 1 or not last.done else 0.01 * (1 - last.done)
        pace = (self.expected_s or _GUESSED_S) * step / (last.total - first.done)
        crept = last.done + step * waited / (waited + pace / 2 + 1e-9)
        self.shown = max(self.shown, crept / last.total)
        return self.shown

    def status(self) -> str:
        last, now = self.last, time.monotonic()
        is_count = 1 < last.total <= 9999
        count = f"{last.done}/{last.total}" if is_count else f"{math.floor(100 * self.share())}%"
        if self.finished:
            return f"{count}, {_clock(self.updated - self.started)}"
        left = (self.expected_s or 0) - (now - self.started)
        estimate = f", about {_clock(left)} left" * (left >= 1)
        return f"{count}, {_clock(now - self.started)}{estimate}"


def _clock(seconds: float) -> str:
    return f"{seconds // 60:.0f}:{int(seconds % 60):02}"


class _Display:
    def __init__(self, prefix: str, bars: bool) -> None:
        self._prefix, self._tasks = prefix, dict[str, _Task]()
        self._live, self._closed = None, threading.Event()
        if bars:
            self._live = Live(
                console=stderr, get_renderable=self._bars, transient=True, redirect_stdout=False
            )
            self._live.start()
        else:
            threading.Thread(target=self._keep_printing, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        if self._live:
            self._live.stop()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice):
            print_note(f"{self._prefix}Warning", event.text, "bold yellow")
        elif isinstance(event, Progress):
            task = self._tasks.setdefault(event.label, _Task(event, event))
            was_finished = task.finished and task.printed
            task.last, task.updated = event, time.monotonic()
            if (task.finished or not task.printed) and not self._live and not was_finished:
                self._print(task)

    def _keep_printing(self) -> None:
        """A log, too, shows that a long step is alive."""
        while not self._closed.wait(1):
            for task in list(self._tasks.values()):
                if not task.finished and 0 < task.printed < time.monotonic() - _LINE_EVERY_S:
                    self._print(task)

    def _print(self, task: _Task) -> None:
        task.printed = time.monotonic()
        print_line(f"{self._prefix}{task.last.label}: {task.status()}", console=stderr)

    def _bars(self) -> Table:
        grid = Table.grid(padding=(0, 2))
        for label, task in list(self._tasks.items()):
            grid.add_row(Text(label), ProgressBar(1, task.share(), width=30), Text(task.status()))
        return grid


@contextlib.contextmanager
def show_progress(prefix: str = "") -> Iterator[Listener]:
    """With a prefix, several runs share the screen, so each prints lines."""
    bars = stderr.is_terminal and not stderr.is_dumb_terminal and not prefix
    with contextlib.closing(_Display(prefix, bars)) as display:
        yield display
