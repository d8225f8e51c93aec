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

    def warm_up(self, warm_up: WarmUp, log: Path) -> None:
        """Start it now, if there is room, in a child that a job of its stage will take over."""

    def dismiss(self, stage: str) -> None:
        """End a child that is warming up for a job that will not come."""

    def close(self) -> None:
        """Drop what waits and end what runs."""


class LocalPool:
    """At most `jobs` children at once, whose expected peaks together fit `memory`."""

    def __init__(self, jobs: int, memory: int, unset: Collection[str] = ()) -> None:
        self._jobs, self._memory, self._unset = jobs, memory, unset
        self._threads = ThreadPoolExecutor(jobs)
        self._running: dict[Child, int] = {}  # and each one's memory
        self._warm: dict[Child, WarmUp] = {}
        self._changed = threading.Condition()
        self._closed = False

    def warm_up(self, warm_up: WarmUp, log: Path) -> None:
        with self._changed:
            if self._jobs > 1 and self._has_room(warm_up.memory):
                self._warm[Child(log, self._unset, warm_up)] = warm_up

    def dismiss(self, stage: str) -> None:
        with self._changed:
            if child := self._take_warm(stage):
                child.dismiss()

    def submit(self, job: Job[Result], log: Path, listener: Listener) -> Future[Result]:
        return self._threads.submit(self._run, job, log, listener)

    def _run(self, job: Job[Result], log: Path, listener: Listener) -> Result:
        def may_start() -> bool:
            used = sum(self._running.values())
            return self._closed or not self._running or used + job.memory <= self._memory

        with self._changed:
            self._changed.wait_for(may_start)
            if self._closed:
                raise CancelledError
            child = self._take_warm(job.stage) or Child(log, self._unset)
            self._running[child] = job.memory
            while self._warm and not self._has_room(0):  # real work comes first
                self._warm.popitem()[0].dismiss()
        try:
            return child.run(job, listener)
        finally:
            with self._changed:
                del self._running[child]
                self._changed.notify_all()

    def _has_room(self, memory: int) -> bool:
        waiting = sum(warm_up.memory for warm_up in self._warm.values())
        return sum(self._running.values()) + waiting + memory <= self._memory

    def _take_warm(self, stage: str) -> Child | None:
        child = next((child for child, own in self._warm.items() if own.stage == stage), None)
        if child:
            del self._warm[child]
        return child

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for child in self._running:
                child.kill()
            while self._warm:
                self._warm.popitem()[0].dismiss()
            self._changed.notify_all()
        self._threads.shutdown(cancel_futures=True)
