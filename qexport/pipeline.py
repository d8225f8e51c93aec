"""The export as one task graph, from which every command takes the steps that it needs.

    plan -> load -> export -> prepare -> calibrate -> convert -> evaluate
         -> speculate (on request) -> lower -> compile -> verify -> package

Each step looks in the cache first, and sends what is missing to a child process or a cluster.
"""

import contextlib
import json
import time
from typing import Any

from qexport.bundle.reports import (
    FAILED,
    PRIVATE,
    mark_unfinished,
    remove_beside,
    write_beside,
)
from qexport.checkpoint.sentence_transformers import is_embedder
from qexport.checkpoint.source import fetch_text
from qexport.config.schema import Config
from qexport.data.checks import data_faults
from qexport.data.prepared import CALIBRATION_FILE, DOCUMENTS_FILE
from qexport.errors import InputError, QexportError, QualityError
from qexport.execution.events import STAGES
from qexport.execution.graph import Graph, Step
from qexport.execution.session import Options, Session, open_session
from qexport.plan.needs import has_idle_cores
from qexport.plan.planner import Plan, locate_model, make_plan
from qexport.report.results import Report
from qexport.stages import compile, evaluate, lower, package, quantize, speculate, vision
from qexport.stages.embedder.pipeline import open_pipeline
from qexport.stages.float_check import start_float_check
from qexport.stages.genie_run import run_in_genie
from qexport.stages.load import LoadTask, load, read_texts
from qexport.stages.plan import plan as plan_stage
from qexport.stages.plan import report_kv_cache_width
from qexport.stages.prefill import lower_representatives, start_prefill_checks
from qexport.stages.targets import Targets
from qexport.stages.verify import start_verifier


class Pipeline:
    """The steps of an export. Nothing runs until a step's `result()` is asked for.

    Without `gated`, no step waits for a quality gate, so a model that fails one can be examined.
    """

    def __init__(self, session: Session, plan: Plan, targets: Targets, gated: bool = True) -> None:
        self.graph = Graph(session)
        step = self.graph.add

        # Fetch the checkpoint and tokenize the text.
        self.loaded = loaded = step("load", load, plan)

        # Quantize with PT2E, a layer at a time. A vision encoder's layers come before the decoder.
        features = step("export", vision.start_encoder, plan, loaded)
        quantizing = step("export", quantize.start_quantize, plan, loaded, targets, features)

        # Meanwhile, check the float model against transformers and run it on the evaluation text.
        # Either can stop the run long before a large model is quantized.
        float_errors = step("export", start_float_check, plan, loaded)
        gates = [step("export", evaluate.check_float_model, float_errors)]
        float_outputs = step("evaluate", evaluate.start_float, plan, loaded)
        gates += [step("evaluate", evaluate.check_float_answers, plan, loaded, float_outputs)]

        # The quantized model, which is None if `--until` stops it early.
        decoder = step("export", quantize.whole_decoder, quantizing)
        model = step("export", vision.add_projectors, plan, loaded, features, decoder)
        self.quantized = model
        inputs: tuple[object, ...] = (plan, loaded, model)

        # Score it against the float one, following the calibration layer by layer if the decoder
        # is all there is, and stop a bad one here.
        growing = step("evaluate", quantize.growing_decoder, plan, quantizing)
        sides = (plan, loaded, model if plan.encoders else growing, float_outputs)
        self.evaluation = step("evaluate", evaluate.start_evaluation, *sides, after=gates * gated)
        kv_width = step("calibrate", report_kv_cache_width, plan, model)
        self.scores = step(
            "evaluate", evaluate.report_scores, *inputs, self.evaluation, after=[kv_width]
        )
        passed = [step("evaluate", evaluate.check_quality, *inputs, after=[self.scores])] * gated

        # On request, train speculative decoding. What it gains decides the decode graphs.
        self.final_plan: Plan | Step[Plan] = plan
        if plan.config.target.speculation:
            forecast = step("speculate", speculate.start_training, *inputs, after=passed)
            timed = step("speculate", speculate.lower_timed_blocks, plan, model, after=passed)
            step_ms = step("speculate", speculate.start_timing, plan, timed)
            choice = (*inputs, targets, forecast, step_ms)
            self.final_plan = step("speculate", speculate.choose_dialog, *choice, after=passed)
            model = step("speculate", speculate.with_forecast, self.final_plan, model, forecast)
        self.final_model = model
        final, inputs = self.final_plan, (self.final_plan, loaded, model)

        # Write each split as QDQ ONNX, and meanwhile simulate the outputs that it must reproduce.
        # Then compile it for each chip, and verify it. With cores to spare, a split starts as soon
        # as its layers are quantized; otherwise the time is better spent on reaching the gate.
        early = has_idle_cores(plan, session.options)
        waits = [] if early else passed
        verifier = step("compile", start_verifier, *inputs, after=gates * gated)
        alone = step("compile", lower_representatives, final, verifier, after=waits)
        lowerings, compiles = [], []
        for split in plan.graphs:
            blocks, reference = model, verifier
            if early and split in plan.splits[:-1]:
                blocks = step("lower", quantize.decoder_up_to, quantizing, split.blocks[-1])
                reference = step("compile", start_verifier, plan, loaded, blocks)
            lowerings += [step("lower", lower.start_lowering, final, blocks, split, after=waits)]
            compiles += [
                step("compile", compile.start_compiles, final, lowerings[-1], targets, reference)
            ]
        self.lowered = lowered = step("lower", lower.by_split, *lowerings)
        # The sample prompt is queued behind the compiles, which take longest.
        answer = step("package", package.start_sample, *inputs, after=compiles)
        prefill = step(
            "compile",
            start_prefill_checks,
            final,
            targets,
            verifier,
            lowered,
            alone,
            after=compiles,
        )
        compiled = step(
            "compile", compile.finish_compiles, targets, prefill, *compiles, after=passed
        )
        self.compiled = compiled

        # On request, hold a conversation in Genie. Then write each chip's bundle.
        built = (*inputs, targets, compiled)
        in_genie = step("verify", run_in_genie, *built, lowered)
        step("package", package.package_all, *built, answer, after=[in_genie])


def _graph_for(session: Session, config: Config) -> tuple[Graph, Targets]:
    """Plan the export, and list the steps that its kind of model takes."""
    with session.meter.stage("plan"):
        repository = locate_model(config)
        session.watch.add([repository.folder / "config.json"])
    if is_embedder(repository):
        pipeline = open_pipeline(session, config, repository)
        return pipeline.graph, pipeline.targets
    plan, targets = plan_stage(session, config, repository)
    return Pipeline(session, plan, targets).graph, targets


def run(config: Config, **options: Any) -> Report:
    """Export a model. The keyword arguments are the fields of `Options`.

    Raises a QexportError, with the command's `exit_code` and the `report` so far.
    """
    settings, output = Options(**options), config.output
    scores, replaces_results = STAGES.index(settings.until) >= STAGES.index("evaluate"), False
    try:
        with session_for(config, settings) as session:
            replaces_results = scores and mark_unfinished(output, session.report)
            graph, targets = _graph_for(session, config)
            stages = STAGES[: STAGES.index(settings.until) + 1]
            with targets.together():
                graph.run(step for step in graph.steps if step.stage in stages)
                session.watch.check()
    except QexportError as error:
        report: Report = error.report
        with contextlib.suppress(QexportError, OSError):  # report the first failure, not this
            if any(bundle.written for bundle in report.bundles):
                write_beside(output, PRIVATE, report)
            if isinstance(error, QualityError):
                error.args = (f"{error}\nReport: {write_beside(output, FAILED, report)}",)
            elif replaces_results:
                write_beside(output, FAILED, report)
        raise
    if scores:
        write_beside(output, PRIVATE, session.report)
        remove_beside(output, FAILED)
    return session.report


def read_text(config: Config, options: Options) -> dict[str, Any]:
    """Gather what `qexport data` shows. That needs neither the weights nor the compiler."""
    with session_for(config, options) as session:
        plan = make_plan(config, options.memory, publishing=False)
        if plan.lacks_adapters:
            raise InputError(plan.faults[0])
        fetch_text(plan.repository)
        entry = session.ensure(LoadTask.of(plan))
        texts = read_texts(session, plan, entry)
        for fault in data_faults(plan.config, texts):  # this command is how to look into them
            session.warn(f"A run would stop: {fault}")
        calibration = json.loads((entry.path / CALIBRATION_FILE).read_text())
        return dict(json.loads((entry.path / DOCUMENTS_FILE).read_text())) | {
            "windows": {"calibration": calibration, "evaluation": texts.evaluation},
            "sample_prompt": texts.sample_prompt,
            "stop_tokens": texts.stop_tokens,
            "warnings": session.report.warnings,
        }


def session_for(config: Config, options: Options) -> contextlib.AbstractContextManager[Session]:
    """Open a session with a new, empty report."""
    return open_session(
        Report(config.model.id, config.quantizer.preset, started=time.time()), options
    )
