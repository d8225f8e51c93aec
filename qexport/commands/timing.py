"""Times the compiled model on a real device, through Qualcomm AI Hub."""

import tempfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from qexport.cache.store import Entry
from qexport.commands.embedder.ungated import ungated_embedder
from qexport.commands.model_source import ModelSource
from qexport.commands.ungated import ungated
from qexport.execution.events import Meter, Notice
from qexport.execution.session import Options, Session
from qexport.execution.task import Job
from qexport.genie.interface import Split, Variant
from qexport.plan.planner import BasePlan
from qexport.stages.compile import CompileTask, journal_beside
from qexport.stages.lower import Lowered
from qexport.stages.targets import Targets


@dataclass(frozen=True)
class MeasuredSpeed:
    soc: str
    device: str | None
    phase: str  # prefill, decode, an image encoder's tile, or an embedder's text
    context_length: int
    step_ms: float
    tokens_per_s: float


@dataclass(frozen=True, kw_only=True)
class _Profile(Job[dict[str, float]]):
    """Seconds for one run of each of a binary's graphs."""

    stage = "compile"

    task: CompileTask
    entry: Entry

    def run(self, meter: Meter) -> dict[str, float]:
        from qexport.qnn import hub_client

        task, journal = self.task, journal_beside(self.entry.path)
        assert task.qairt
        job = (task.soc, task.qairt, journal, task.timeout_s, lambda t: meter.send(Notice(t)))
        with self.entry.locked():
            if not hub_client.is_linked(*job):  # the service has forgotten it
                with tempfile.TemporaryDirectory(dir=journal.parent) as scratch:
                    task.build(Path(scratch), meter)
            return hub_client.profile_binary([graph.stem for graph in task.graphs], *job)


def on_device(model_source: ModelSource, options: Options) -> list[MeasuredSpeed]:
    """Estimate each chip's speed.

    A step's time is the sum over its splits, without the runtime's own work between them.
    """
    if model_source.embeds():
        with ungated_embedder(model_source, options, "compile", backend="aihub") as opened:
            opened.compile()
            lowered = {opened.plan.encoder.split: opened.pipeline.lowered.result()}
            return _time(opened.session, opened.plan, opened.pipeline.targets, lowered)
    with ungated(model_source, options, "compile", backend="aihub") as run:
        run.compile()
        return _time(run.session, run.plan, run.targets, run.pipeline.lowered.result())


def _time(
    session: Session, plan: BasePlan, targets: Targets, lowered: Mapping[Split, Lowered]
) -> list[MeasuredSpeed]:
    speeds = []
    for target in targets:
        tasks = [CompileTask.of(plan, target, b, lowered[b.split]) for b in target.binaries]
        jobs = [session.submit(_Profile(task=t, entry=session.entry(t))) for t in tasks]
        steps: dict[Variant, float] = defaultdict(float)
        for binary, job in zip(target.binaries, jobs, strict=True):
            for graph, variant in binary.graphs.items():
                steps[variant] += job.result()[graph]
        chip = target.soc.id, target.soc.aihub_device
        speeds += [
            MeasuredSpeed(*chip, v.role.value, v.context, step * 1e3, v.tokens / step)
            for v, step in steps.items()
        ]
    return speeds
