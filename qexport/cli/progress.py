"""Shows progress on standard error: as bars on a terminal, and as plain lines anywhere else."""

import contextlib
import threading
from collections.abc import Iterator
from datetime import timedelta

from rich import progress
from rich.text import Text

from qexport.cli.output import print_line, print_note, stderr
from qexport.execution.events import Event, Listener, Notice, Progress

_LINE_EVERY_S = 10
_MAX_COUNTED = 9999  # a larger total, such as of bytes, is shown as a share


def _status(task: progress.Task) -> str:
    elapsed = (task.finished_time if task.finished else task.elapsed) or 0
    is_count = 1 < (task.total or 0) <= _MAX_COUNTED
    done = f"{task.completed:.0f}/{task.total:.0f}" if is_count else f"{task.percentage:.0f}%"
    expected = task.fields["expected_s"]
    left = 0 if task.finished else (expected - elapsed if expected else task.time_remaining) or 0
    took, remaining = (timedelta(seconds=round(seconds)) for seconds in (elapsed, left))
    return f"{done}, {took}" + f", about {remaining} left" * (left >= 1)


class _Status(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(_status(task))


class _Display:
    def __init__(self, prefix: str, bars: progress.Progress) -> None:
        self._prefix, self._bars = prefix, bars
        self._tasks: dict[str, progress.Task] = {}

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice):
            print_note(f"{self._prefix}Warning", event.text, "bold yellow")
        elif isinstance(event, Progress):
            if is_new := event.label not in self._tasks:
                done, total = int(event.done), event.total
                self._bars.add_task(event.label, True, total, done, expected_s=event.expected_s)
                self._tasks[event.label] = self._bars.tasks[-1]
            task = self._tasks[event.label]
            was_finished = task.finished
            self._bars.update(task.id, completed=event.done, total=event.total)
            if self._bars.disable and (is_new or task.finished > was_finished):
                self._print(task)

    def keep_printing(self, closed: threading.Event) -> None:
        """Show in a log, too, that a long step is alive."""
        while not closed.wait(_LINE_EVERY_S):
            for task in self._bars.tasks:
                if not task.finished:
                    self._print(task)

    def _print(self, task: progress.Task) -> None:
        print_line(f"{self._prefix}{task.description}: {_status(task)}", console=stderr)


@contextlib.contextmanager
def show_progress(prefix: str = "") -> Iterator[Listener]:
    """Give a listener that shows a run's events. Runs with a prefix share the screen, as lines."""
    bars = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(30),
        _Status(),
        console=stderr,
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=3600,
        disable=not stderr.is_terminal or stderr.is_dumb_terminal or bool(prefix),
    )
    display, closed = _Display(prefix, bars), threading.Event()
    with contextlib.ExitStack() as stack:
        stack.callback(closed.set)
        if bars.disable:
            threading.Thread(target=display.keep_printing, args=(closed,), daemon=True).start()
        else:
            stack.enter_context(bars)
        yield display
