"""A task graph: steps that name their inputs, and the loop that runs them in order.

A step is a function in the parent process. It makes its tasks from the results of earlier steps,
since a task's cache key is a hash of those results, and hands them to the session, which runs them
in the local pool or on Dask. A step that returns a `Pending` leaves its tasks running, so
independent steps run side by side.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any, Generic, cast, overload

from qexport.execution.session import Pending, Session
from qexport.execution.task import Result


@dataclass(frozen=True, eq=False)
class Step(Generic[Result]):
    graph: "Graph"
    stage: str  # the earliest `--until` that includes it
    function: Callable[..., object]  # returns a Result, or a Pending one
    arguments: tuple[object, ...]
    needs: tuple["Step[Any]", ...]

    def result(self) -> Result:
        """Run this step and those that it needs, unless they have run already."""
        self.graph.run([self])
        return cast(Result, self.graph.results[self])


Steps = Sequence[Step[Any]]


class Graph:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.steps: list[Step[Any]] = []
        self.results: dict[Step[Any], object] = {}

    @overload
    def add(
        self,
        stage: str,
        function: Callable[..., Pending[Result]],
        *arguments: object,
        after: Steps = (),
    ) -> Step[Result]: ...

    @overload
    def add(
        self, stage: str, function: Callable[..., Result], *arguments: object, after: Steps = ()
    ) -> Step[Result]: ...

    def add(
        self, stage: str, function: Callable[..., object], *arguments: object, after: Steps = ()
    ) -> Step[Any]:
        """Add a step that calls `function(session, *arguments)`.

        An argument that is a step is replaced by its result. The new step needs those steps, and
        also the ones in `after`, whose results it does not read.
        """
        inputs = [argument for argument in arguments if isinstance(argument, Step)]
        step: Step[Any] = Step(self, stage, function, arguments, (*after, *inputs))
        self.steps.append(step)
        return step

    def run(self, goals: Iterable[Step[Any]]) -> None:
        """Run the goals and the steps that they need. Each starts as soon as its needs are met."""
        steps = self._unfinished(goals)
        sorter = TopologicalSorter({s: [n for n in s.needs if n in steps] for s in steps})
        sorter.prepare()
        # Results are awaited in the order in which steps use them, not as they arrive, so that a
        # run in which two steps fail always reports the same error.
        awaiting_order = [*(need for step in steps for need in step.needs), *steps]
        running: dict[Step[Any], Pending[object]] = {}
        while sorter.is_active():
            if ready := sorter.get_ready():
                for step in sorted(ready, key=steps.index):
                    if isinstance(outcome := self._start(step), Pending):
                        running[step] = outcome
                    else:
                        self.results[step] = outcome
                        sorter.done(step)
            else:
                step = min(running, key=awaiting_order.index)
                self.results[step] = running.pop(step).result()
                sorter.done(step)

    def _unfinished(self, goals: Iterable[Step[Any]]) -> list[Step[Any]]:
        """List the goals and their ancestors that have no result yet, in the order of `steps`."""
        wanted = set(goals) - self.results.keys()
        for step in reversed(self.steps):
            if step in wanted:
                wanted |= set(step.needs) - self.results.keys()
        return [step for step in self.steps if step in wanted]

    def _start(self, step: Step[Any]) -> object:
        arguments = [self.results[a] if isinstance(a, Step) else a for a in step.arguments]
        return step.function(self.session, *arguments)
