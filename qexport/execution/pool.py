"""Where jobs run: the interface, and the pool on this machine."""

import threading
from collections.abc import Collection
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from qexport.execution.child import Child
from qexport.execution.events import Listener
from qexport.execution.task import Job, Result


class Executor(Protocol):
    def submit(self, job: Job[Result], log: Path, listener: Listener) -> Future[Result]: ...

    def close(self) -> None:
        """Drop what waits and end what runs."""


class LocalPool:
    """At most `jobs` children at once, whose expected peaks together fit `memory`."""

    def __init__(self, jobs: int, memory: int, unset: Collection[str] = ()) -> None:
        self._unset = unset
        self._threads = ThreadPoolExecutor(jobs)
        self._memory = memory
        self._running: set[Child[Any]] = set()
        self._changed = threading.Condition()
        self._closed = False

    def submit(self, job: Job[Result], log: Path, listener: Listener) -> Future[Result]:
        return self._threads.submit(self._run, job, log, listener)

    def _run(self, job: Job[Result], log: Path, listener: Listener) -> Result:
        def may_start() -> bool:
            used = sum(child.job.memory for child in self._running)
            return self._closed or not self._running or used + job.memory <= self._memory

        with self._changed:
            self._changed.wait_for(may_start)
            if self._closed:
                raise CancelledError
            self._running.add(child := Child(job, log, self._unset))
        try:
            return child.wait(listener)
        finally:
            with self._changed:
                self._running.remove(child)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for child in self._running:
                child.kill()
            self._changed.notify_all()
        self._threads.shutdown(cancel_futures=True)
