"""The export of an embedding model as one task graph.

plan -> load -> export -> calibrate -> evaluate -> lower -> compile -> verify -> package
"""

from dataclasses import replace

from qexport.checkpoint.source import Repository
from qexport.config.schema import Config
from qexport.execution.graph import Graph
from qexport.execution.session import Pending, Session
from qexport.plan.checks import host_faults
from qexport.plan.embedder import EmbedderPlan, plan_embedder
from qexport.qairt import release
from qexport.stages import compile
from qexport.stages.embedder import evaluate, package
from qexport.stages.embedder.load import load
from qexport.stages.embedder.quantize import QuantizedEmbedder, quantize
from qexport.stages.lower import Lowered, LowerTask
from qexport.stages.plan import new_bundle, probe_chips, refuse_faults
from qexport.stages.targets import Targets
from qexport.stages.verify import ProbeVerifier


class EmbedderPipeline:
    """The steps of an export. Without `gated`, no step waits for the quality gate."""

    def __init__(
        self, session: Session, plan: EmbedderPlan, targets: Targets, gated: bool = True
    ) -> None:
        self.plan, self.targets, self.graph = plan, targets, Graph(session)
        step = self.graph.add
        self.loaded = loaded = step("load", load, plan)
        original = step("evaluate", evaluate.start_float, plan, loaded)
        self.quantized = model = step("calibrate", quantize, plan, loaded)
        simulated = step("evaluate", evaluate.start_scoring, plan, loaded, model, original)
        self.failure = step("evaluate", evaluate.report_scores, plan, loaded, simulated)
        passed = [step("evaluate", evaluate.check_quality, self.failure)] * gated

        # The one graph compiles on one core, beside the evaluation.
        self.lowered = lowered = step("lower", _lower, plan, model)
        verifier = step("compile", _verifier, plan, model)
        compiling = step("compile", compile.start_compiles, plan, lowered, targets, verifier)
        self.compiled = step(
            "compile", compile.finish_compiles, targets, None, compiling, after=passed
        )
        built = (targets, self.compiled, simulated)
        in_genie = step("verify", package.run_in_genie, plan, loaded, *built)
        step("package", package.package_all, plan, loaded, model, *built, after=[in_genie])


def open_pipeline(
    session: Session, config: Config, repository: Repository, gated: bool = True
) -> EmbedderPipeline:
    """Plan the export. Only work that goes past the evaluation needs a compiler."""
    report, compiles = session.report, not session.stops_before("lower")
    with session.meter.stage("plan"):
        publishing = not session.stops_before("package")
        plan = plan_embedder(config, repository, session.options.memory, publishing, session.watch)
        if not compiles:
            plan = replace(plan, faults=[f for f in plan.faults if f not in host_faults(config)])
        refuse_faults(plan)
    for warning in plan.warnings:
        session.warn(warning)
    report.until, report.config = session.options.until, plan.config.model_dump(mode="json")
    report.embedder, report.least_qairt = plan.summary, release(plan.qairt or "")
    report.bundles = [new_bundle(target, plan.bundle_bytes) for target in plan.targets]
    for bundle in report.bundles:
        bundle.device_memory_bytes = plan.bundle_bytes
    targets = probe_chips(session, plan) if compiles else Targets(plan.targets, report.bundles)
    targets.stop_if_none_left()
    return EmbedderPipeline(session, plan, targets, gated)


def _lower(session: Session, plan: EmbedderPlan, model: QuantizedEmbedder) -> Pending[Lowered]:
    encoder = plan.encoder
    return session.start(LowerTask.of(plan.spec, model, encoder.split, (encoder.variant,)))


def _verifier(
    session: Session, plan: EmbedderPlan, model: QuantizedEmbedder
) -> ProbeVerifier | None:
    verifies = plan.config.target.verify and plan.backend.RUNS_HERE
    return ProbeVerifier(model) if verifies and not session.stops_before("verify") else None
