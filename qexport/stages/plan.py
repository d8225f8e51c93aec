"""Refuse what cannot work, and see that a compiler answers for each chip."""

from dataclasses import dataclass, replace
from pathlib import Path

from qexport.cache.store import Entry
from qexport.checkpoint.source import Repository, fetch_text
from qexport.config.schema import Config
from qexport.data.prepared import Texts
from qexport.errors import InputError
from qexport.execution.events import Meter
from qexport.execution.session import Session
from qexport.execution.task import FileDigest, Task
from qexport.plan.checks import host_faults
from qexport.plan.contexts import has_added_context, without_unused_context
from qexport.plan.needs import bundle_bytes, device_memory, disk_warnings
from qexport.plan.planner import BasePlan, ChipPlan, Plan, make_plan
from qexport.plan.speed import speeds
from qexport.qnn.backends import BACKENDS
from qexport.qnn.socs import Soc
from qexport.report.results import Bundle, Report
from qexport.stages.genie_check import check_genie_config
from qexport.stages.load import LoadTask
from qexport.stages.quantize import Quantized
from qexport.stages.targets import Targets


@dataclass(frozen=True, kw_only=True)
class ProbeTask(Task[None]):
    stage = "plan"

    backend: str
    soc: Soc
    qairt: str | None

    def depends_on(self, digest: FileDigest) -> object:
        return [self.backend, BACKENDS[self.backend].fingerprint(self.soc), self.qairt]

    def build(self, folder: Path, meter: Meter) -> None:
        BACKENDS[self.backend].probe(self.soc, self.qairt, folder)

    def result(self, entry: Entry) -> None:
        pass


def refuse_faults(planned: BasePlan) -> None:
    """Stop for a fault of the config, or for faults of all its chips."""
    if planned.faults or all(target.faults for target in planned.targets):
        raise InputError("\n".join(planned.all_faults))


def plan(
    session: Session, config: Config, repository: Repository | None = None
) -> tuple[Plan, Targets]:
    with session.meter.stage("plan"):
        publishing = not session.stops_before("package")
        planned = make_plan(config, session.options.memory, publishing, session.watch, repository)
        refuse_faults(planned)
    if fitted := _fitted_to_task(session, config, planned):
        planned = make_plan(fitted, session.options.memory, publishing, None, planned.repository)
        refuse_faults(planned)
    for warning in (*planned.warnings, *disk_warnings(planned, session.cache.root)):
        session.warn(warning)
    targets = probe(session, planned)
    targets.stop_if_none_left()
    return planned, targets


def _fitted_to_task(session: Session, config: Config, plan: Plan) -> Config | None:
    """Tokenize the task early, if its prompts may make a context length useless."""
    is_open = config.evaluation.prompts and has_added_context(config, plan.context_lengths)
    if not is_open or session.stops_before("load"):
        return None
    fetch_text(plan.repository)
    task = Texts.load(session.ensure(LoadTask.of(plan)).path).prompts
    return without_unused_context(config, plan.context_lengths, task)


def plan_without_compiler(session: Session, config: Config) -> Plan:
    """Plan work that ends before anything is lowered, on any host."""
    planned = make_plan(config, session.options.memory, publishing=False, watch=session.watch)
    if faults := [fault for fault in planned.faults if fault not in host_faults(config)]:
        raise InputError("\n".join(faults))
    _begin_report(session, planned)
    return planned


def _begin_report(session: Session, plan: Plan) -> None:
    session.report.until = session.options.until
    session.report.bundles = [
        replace(new_bundle(target, bundle_bytes(plan, target)), runs_in_genie=plan.runs_in_genie)
        for target in plan.targets
    ]
    _describe(session.report, plan)


def probe(session: Session, plan: Plan) -> Targets:
    _begin_report(session, plan)
    targets = probe_chips(session, plan)
    check_genie_config(session, plan)
    return targets


def probe_chips(session: Session, plan: BasePlan) -> Targets:
    """See that the compiler answers for each of the report's bundles."""
    report, backend = session.report, plan.config.target.backend
    report.qairt = plan.qairt
    targets = Targets(plan.targets, report.bundles)
    for target in plan.targets:
        if target.faults:
            targets.fail(target, InputError("\n".join(target.faults)))
    native = plan.backend.RUNS_HERE
    started = [
        session.start(ProbeTask(backend=backend, soc=t.soc, qairt=report.qairt, native=native))
        for t in targets
    ]
    for target, pending in zip(targets, started, strict=True):
        with targets.guard(target):
            pending.result()
    return targets


def report_kv_cache_width(session: Session, plan: Plan, model: Quantized) -> None:
    """Bring the report in line with the KV cache's width, if calibration chose that."""
    if model.cache_kl is None:
        return
    session.report.cache_kl = model.cache_kl
    _describe(session.report, _with_cache_of(model, plan))
    if model.recipe.kv_cache.bits == 16:
        session.warn(
            f"The KV cache is 16-bit, since 8 bits alone would cause a KL of {model.cache_kl:.2g}. "
            "That doubles its size and slows decoding. quantizer.kv_cache.bits overrides this."
        )


def describe_speed(report: Report, plan: Plan, model: Quantized) -> None:
    report.speed = speeds(_with_cache_of(model, plan))


def _with_cache_of(model: Quantized, plan: Plan) -> Plan:
    config = plan.config.model_copy(deep=True)
    config.quantizer.kv_cache = model.recipe.kv_cache
    return replace(plan, config=config)


def _describe(report: Report, plan: Plan) -> None:
    report.config = plan.config.model_dump(mode="json")
    report.preset = plan.config.quantizer.preset  # a 4-bit checkpoint changes the default
    report.speed = speeds(plan)
    for bundle, target in zip(report.bundles, plan.targets, strict=True):
        bundle.device_memory_bytes = device_memory(plan, target)


def new_bundle(target: ChipPlan, size: int) -> Bundle:
    soc, runtimes = target.soc, list(target.runtimes)
    place = (soc.id, soc.htp_arch, soc.vtcm_mb, str(target.output))
    return Bundle(*place, platform=soc.platform, estimated_bytes=size, runtimes=runtimes)
