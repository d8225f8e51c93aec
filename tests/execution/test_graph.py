"""The order in which a graph starts its steps and waits for them."""

import pytest

from qexport.execution.graph import Graph
from qexport.execution.session import Pending


def background(log, name, *inputs):
    """A step that leaves its work running. The list `log` stands in for the session."""

    def wait():
        log.append(f"wait {name}")
        if name.startswith("bad"):
            raise ValueError(name)
        return name + "".join(inputs)

    log.append(f"start {name}")
    return Pending(None, wait)


def test_independent_steps_all_start_before_any_is_awaited():
    graph = Graph(log := [])
    a = graph.add("load", background, "a")
    b, c = (graph.add("load", background, name, a) for name in "bc")
    assert graph.add("load", background, "d", b, c).result() == "dbaca"
    assert log[:6] == ["start a", "wait a", "start b", "start c", "wait b", "wait c"]


def test_only_what_a_goal_needs_runs_and_nothing_runs_twice():
    graph = Graph(log := [])
    a, unused = (graph.add("load", background, name) for name in "au")
    b = graph.add("load", background, "b", a)
    assert (a.result(), b.result(), b.result()) == ("a", "ba", "ba")
    assert log == ["start a", "wait a", "start b", "wait b"]
    assert unused not in graph.results


def test_a_failing_gate_ends_the_run_without_waiting_for_the_long_step():
    graph = Graph(log := [])
    long, check = (graph.add("load", background, name) for name in ("long", "bad check"))
    gate = graph.add("load", lambda session, checked: None, check)
    with pytest.raises(ValueError, match="bad check"):
        graph.add("load", background, "next", long, after=[gate]).result()
    assert log == ["start long", "start bad check", "wait bad check"]
