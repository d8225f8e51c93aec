"""Where jobs run: the interface, and the pool on this machine."""

import threading
from collections.abc import Collection
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from qexport.execution.child import Child
from qexport.execution.events import Listener
from qexport.execution.task import HandOver, HeadStart, Job, Result, WarmUp


class Executor(Protocol):
    def submit(self, job: Job[Result], log: Path, listener: Listener) -> Future[Result]: ...

    def warm_up(self, warm_up: HeadStart, log: Path) -> None:
        """Have a child ready for a job of its stage. A `WarmUp` waits for an idle core."""

    def dismiss(self, stage: str) -> None:
        """Drop a warm-up for a job that will not come."""

    def close(self) -> None:
        """Drop what waits and end what runs."""


class LocalPool:
    """At most `jobs` children at once, whose expected peaks together fit `memory`."""

    def __init__(self, jobs: int, memory: int, unset: Collection[str] = ()) -> None:
        self._jobs, self._memory, self._unset = jobs, memory, unset
        # A child ends with the thread that started it, so these last as long as the pool.
        self._threads, self._watchers = ThreadPoolExecutor(jobs), ThreadPoolExecutor(jobs)
        self._unfinished = 0  # jobs, running or not
        self._running: dict[Child, int] = {}  # and each one's memory
        self._queued: list[tuple[WarmUp, Path]] = []
        self._hand_overs: list[HandOver] = []
        self._warm: dict[Child, HeadStart] = {}  # those that no job has taken over
        self._warming: set[Child] = set()  # whose warm-up is still running
        self._changed = threading.Condition()
        self._closed = False

    def warm_up(self, warm_up: HeadStart, log: Path) -> None:
        if self._jobs == 1:
            return
        with self._changed:
            if isinstance(warm_up, HandOver):
                self._hand_overs.append(warm_up)
            else:
                self._queued.append((warm_up, log))
                self._use_idle_cores()

    def dismiss(self, stage: str) -> None:
        with self._changed:
            if child := self._take_warm(stage):
                child.close()

    def submit(self, job: Job[Result], log: Path, listener: Listener) -> Future[Result]:
        with self._changed:
            self._unfinished += 1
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
                self._warm.popitem()[0].close()
            self._use_idle_cores()
        try:
            return child.run(job, listener)
        finally:
            with self._changed:
                del self._running[child]
                if child.is_alive():
                    self._hand_over(child, job.stage)
                self._unfinished -= 1
                self._use_idle_cores()
                self._changed.notify_all()

    def _hand_over(self, child: Child, after: str) -> None:
        wanted = next((own for own in self._hand_overs if own.after == after), None)
        if wanted and self._has_room(wanted.memory):
            self._hand_overs.remove(wanted)
            self._warm[child] = wanted
        else:
            child.close()

    def _use_idle_cores(self) -> None:
        while self._queued and self._unfinished + len(self._warming & set(self._warm)) < self._jobs:
            warm_up, log = self._queued.pop(0)
            if self._has_room(warm_up.memory):
                child = Child(log, self._unset, warm_up)
                self._warm[child] = warm_up
                self._warming.add(child)
                self._watchers.submit(self._watch, child)

    def _watch(self, child: Child) -> None:
        child.wait_until_warm()
        with self._changed:
            self._warming.remove(child)
            self._use_idle_cores()

    def _has_room(self, memory: int) -> bool:
        waiting = sum(warm_up.memory for warm_up in self._warm.values())
        return sum(self._running.values()) + waiting + memory <= self._memory

    def _take_warm(self, stage: str) -> Child | None:
        """If the stage's warm-up has not begun, it is too late for it."""
        if child := next((child for child, own in self._warm.items() if own.stage == stage), None):
            del self._warm[child]
        elif late := next((item for item in self._queued if item[0].stage == stage), None):
            self._queued.remove(late)
        return child

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._queued.clear()
            self._hand_overs.clear()
            for child in self._running:
                child.kill()
            while self._warm:
                self._warm.popitem()[0].close()
            self._changed.notify_all()
        self._threads.shutdown(cancel_futures=True)
        self._watchers.shutdown()
