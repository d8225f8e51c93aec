"""Runs the stages of an export in order.

    plan -> load -> export -> prepare -> calibrate -> convert -> evaluate
         -> lower -> compile -> verify -> package

Each looks in the cache first, and sends what is missing to a child process or a cluster.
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
from qexport.checkpoint.source import fetch_text
from qexport.config.schema import Config
from qexport.data.checks import data_faults
from qexport.data.prepared import CALIBRATION_FILE, DOCUMENTS_FILE
from qexport.errors import InputError, QexportError, QualityError
from qexport.evaluate.gates import check_float
from qexport.execution.events import STAGES
from qexport.execution.session import Options, Session, open_session
from qexport.plan.planner import Plan, make_plan
from qexport.report.results import Report
from qexport.stages.compile import finish_compiles, start_compiles
from qexport.stages.evaluate import FloatSides, check_float_answers, evaluate, start_float
from qexport.stages.float_check import start_float_check
from qexport.stages.genie_run import run_in_genie
from qexport.stages.load import Loaded, LoadTask, load, read_texts
from qexport.stages.lower import lower
from qexport.stages.package import package_all
from qexport.stages.plan import plan as plan_stage
from qexport.stages.plan import settle_cache
from qexport.stages.quantize import Quantized, start_quantize
from qexport.stages.sample import SampleTask
from qexport.stages.targets import Targets
from qexport.stages.verify import start_reference


def run(config: Config, **options: Any) -> Report:
    """Export a model. The keyword arguments are the fields of `Options`.

    Raises a QexportError, with the command's `exit_code` and the `report` so far.
    """
    settings, output = Options(**options), config.output
    scores, replaces_results = STAGES.index(settings.until) >= STAGES.index("evaluate"), False
    try:
        with session_for(config, settings) as session:
            replaces_results = scores and mark_unfinished(output, session.report)
            plan, targets = plan_stage(session, config)
            with targets.together():
                _export(session, plan, targets)
                session.watch.check()
    except QexportError as error:
        report: Report = error.report
        with contextlib.suppress(QexportError, OSError):  # the first failure is the one to tell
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


def _export(session: Session, plan: Plan, targets: Targets) -> None:
    """Run the stages after the plan, as far as `--until` allows."""
    if session.stops_before("load"):
        return
    loaded = load(session, plan)

    if session.stops_before("export"):
        return
    model, float_sides = quantize_checked(session, plan, loaded, targets)
    if model is None:
        return
    settle_cache(session, plan, model)

    if session.stops_before("evaluate"):
        return
    if float_sides:
        evaluate(session, plan, loaded, model, float_sides)

    if session.stops_before("lower"):
        return
    lowered = lower(session, plan, model)

    if session.stops_before("compile"):
        return
    verifier, simulating = start_reference(session, plan, loaded, model)
    compiling = start_compiles(session, plan, lowered, targets, verifier)
    # The sample comes last, for a core that would otherwise wait for the longest compile.
    sample = SampleTask(**SampleTask.fields(session, plan, loaded, model))
    answering = None if session.stops_before("package") else session.start(sample)
    compiled = finish_compiles(session, targets, compiling, simulating)

    if plan.config.target.verify_in_genie and not session.stops_before("verify"):
        run_in_genie(session, plan, loaded, model, lowered, targets, compiled)

    if answering:
        package_all(session, plan, loaded, model, targets, compiled, answering.result())


def quantize_checked(
    session: Session, plan: Plan, loaded: Loaded, targets: Targets
) -> tuple[Quantized | None, FloatSides]:
    """Export and prepare each distinct block, then calibrate and convert each layer.

    What needs only the float model runs beside that, and can stop a run that would be in vain.
    """
    quantizing = start_quantize(session, plan, loaded, targets)
    checking = start_float_check(session, plan, loaded)
    float_sides = start_float(session, plan, loaded)
    session.report.float_check = checking.result()
    check_float(session.report.float_check)
    check_float_answers(plan, loaded, float_sides)
    return quantizing.result(), float_sides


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
