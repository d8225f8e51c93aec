"""Where jobs run: the interface, and the pool on this machine."""

import threading
from collections.abc import Collection
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from qexport.execution.child import Child
from qexport.execution.events import Listener
from qexport.execution.task import Job, Result, WarmUp


class Executor(Protocol):
    def submit(self, job: Job[Result], log: Path, listener: Listener) -> Future[Result]: ...

    def expect(self, warm_up: WarmUp | None) -> None:
        """Have it run beside the next job, if there is room. None withdraws an unused one."""

    def close(self) -> None:
        """Drop what waits and end what runs."""


class LocalPool:
    """At most `jobs` children at once, whose expected peaks together fit `memory`."""

    def __init__(self, jobs: int, memory: int, unset: Collection[str] = ()) -> None:
        self._jobs, self._memory, self._unset = jobs, memory, unset
        self._threads = ThreadPoolExecutor(jobs)
        self._running: dict[Child, int] = {}  # and each one's memory
        self._expected: WarmUp | None = None
        self._warm: Child | None = None  # which runs it
        self._changed = threading.Condition()
        self._closed = False

    def expect(self, warm_up: WarmUp | None) -> None:
        if self._warm:
            self._warm.dismiss()
        fits = warm_up and self._jobs > 1 and warm_up.memory <= self._memory
        self._expected, self._warm = warm_up if fits else None, None

    def submit(self, job: Job[Result], log: Path, listener: Listener) -> Future[Result]:
        child = None
        if self._expected and self._expected.stage == job.stage:
            child, self._expected, self._warm = self._warm, None, None
        elif self._expected and not self._warm:
            self._warm = Child(log, self._unset, self._expected)
        if child:  # it has its memory already, and `close` must find it
            with self._changed:
                self._running[child] = job.memory
        return self._threads.submit(self._run, job, child, log, listener)

    def _run(self, job: Job[Result], child: Child | None, log: Path, listener: Listener) -> Result:
        def may_start() -> bool:
            used = sum(self._running.values())
            return self._closed or not self._running or used + job.memory <= self._memory

        if child is None:
            with self._changed:
                self._changed.wait_for(may_start)
                if self._closed:
                    raise CancelledError
                self._running[child := Child(log, self._unset)] = job.memory
        try:
            return child.run(job, listener)
        finally:
            with self._changed:
                del self._running[child]
                self._changed.notify_all()

    def close(self) -> None:
        self.expect(None)
        with self._changed:
            self._closed = True
            for child in self._running:
                child.kill()
            self._changed.notify_all()
        self._threads.shutdown(cancel_futures=True)
