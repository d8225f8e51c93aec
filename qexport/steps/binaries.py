"""lower, compile and verify."""

import json
from concurrent.futures import Future
from typing import Any

from qexport import keys
from qexport.cache.store import Entry
from qexport.evaluate import gates
from qexport.execution.session import Session
from qexport.genie.interface import Split
from qexport.plan.estimates import MIB
from qexport.plan.planner import Binary, Plan, Target
from qexport.stages.tasks import CHECKS_FILE, CompileTask
from qexport.steps.inputs import Inputs
from qexport.steps.model import Quantized
from qexport.steps.targets import Targets

Lowered = dict[Split, Entry]
Compiled = dict[str, dict[Binary, CompileTask]]  # by SoC


def lower(session: Session, plan: Plan, model: Quantized) -> Lowered:
    lowered, jobs = {}, []
    for split in plan.splits:
        entry = lowered[split] = session.cache.entry(keys.lower(model.digest, split, plan.variants))
        if entry.is_whole():
            session.meter.count("lower", len(plan.variants), cached=True)
            continue
        memory = 200 * MIB + 3 * max(plan.blocks[index].worst_bytes for index in split.blocks)
        arguments = (entry, model.task, split, plan.variants)
        jobs.append(session.submit("lower", "lower:lower", *arguments, memory=memory))
    _show_progress(session, "lower", jobs)
    for job in jobs:
        job.result()
    return lowered


def compile_and_verify(
    session: Session,
    plan: Plan,
    inputs: Inputs,
    model: Quantized,
    lowered: Lowered,
    targets: Targets,
) -> Compiled:
    config, reference = plan.config, None
    if (
        config.target.verify
        and config.target.backend == "local"
        and not session.stops_before("verify")
    ):
        reference = _reference(session, plan, inputs, model)

    def task(target: Target, binary: Binary) -> CompileTask:
        source = lowered[binary.split]
        key = keys.binary(config, source.group, target.soc, binary.variants)
        checks = reference and session.cache.entry(keys.verify(key, reference.group))
        entry = session.cache.entry(key)
        return CompileTask(
            plan.spec, target.soc, binary.split, binary.variants, source, entry, checks, reference
        )

    compiled = {t.soc.id: {binary: task(t, binary) for binary in t.binaries} for t in targets}
    # The longest first, so that the last to finish is a short one.
    order = sorted(
        ((target, binary) for target in targets for binary in target.binaries),
        key=lambda pair: -pair[1].compile_seconds,
    )
    jobs = {
        (target, binary): job
        for target, binary in order
        if (job := _submit(session, plan, binary, compiled[target.soc.id][binary]))
    }
    work = sum(binary.compile_seconds for _, binary in jobs) * (2 if reference else 1)
    expected = work / max(min(session.options.parallel_jobs, len(jobs)), 1)
    _show_progress(
        session, "compile and verify" if reference else "compile", list(jobs.values()), expected
    )
    for target in targets:
        with targets.guard(target):
            for binary in target.binaries:
                if (target, binary) in jobs:
                    jobs[target, binary].result()
            _judge(session, target, list(compiled[target.soc.id].values()))
    return compiled


def _reference(session: Session, plan: Plan, inputs: Inputs, model: Quantized) -> Entry:
    ids = inputs.texts.sample_ids
    entry = session.cache.entry(keys.reference(model.digest, ids))
    if not entry.is_whole():
        arguments = ("evaluate:simulate_sample", entry, model.task, ids)
        session.submit("verify", *arguments, memory=plan.quantize_memory).result()
    return entry


def _submit(session: Session, plan: Plan, binary: Binary, task: CompileTask) -> Future[Any] | None:
    if task.binary.is_whole() and (task.checks is None or task.checks.is_whole()):
        for stage in ("compile", "verify") if task.checks else ("compile",):
            session.meter.count(stage, len(task.variants), cached=True)
        return None
    target = plan.config.target
    if target.backend == "aihub":
        return session.submit("compile", "remote:compile_remotely", task, target.aihub_timeout_s)
    function = "build:compile_and_verify"
    return session.submit("compile", function, task, memory=binary.compile_memory, native=True)


def _judge(session: Session, target: Target, tasks: list[CompileTask]) -> None:
    checks = [
        gates.judge_graph(target.soc.id, graph, task.split, ratios)
        for task in tasks
        if task.checks
        for graph, ratios in json.loads((task.checks.path / CHECKS_FILE).read_text()).items()
    ]
    session.report.verification += checks
    gates.check_graphs(checks)


def _show_progress(
    session: Session, label: str, jobs: list[Future[Any]], expected_s: float | None = None
) -> None:
    if jobs:
        step = session.meter.progress(label, len(jobs), expected_s=expected_s)
        for job in jobs:
            job.add_done_callback(lambda done: done.cancelled() or done.exception() or step())
