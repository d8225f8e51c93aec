"""The stages in order.

    plan -> load -> export -> prepare -> calibrate -> convert -> evaluate
         -> lower -> compile -> verify -> package

Each step looks in the cache first, and sends what is missing to a child process or a cluster.
"""

import json
from typing import Any

from qexport.bundle.publish import write_failure_report
from qexport.config.schema import Config
from qexport.data.advice import data_warnings
from qexport.data.prepared import CALIBRATION_FILE, DOCUMENTS_FILE, Texts
from qexport.errors import InputError, QualityError
from qexport.evaluate import gates
from qexport.execution.session import Options, Session, open_session
from qexport.plan.planner import Plan, make_plan
from qexport.report.results import Report
from qexport.steps import binaries, inputs, model, package
from qexport.steps.targets import Targets


def run(config: Config, **options: Any) -> Report:
    """Export a model. The keyword arguments are the fields of `qexport.execution.session.Options`.

    Raises a QexportError, with the command's `exit_code` and the `report` so far.
    """
    try:
        with open_session(config, Options(**options)) as session:
            plan, targets = inputs.plan(session, config)
            with targets.together():
                _export(session, plan, targets)
    except QualityError as error:
        error.args = (f"{error}\nReport: {write_failure_report(config.output, error.report)}",)
        raise
    return session.report


def read_text(config: Config, options: Options) -> dict[str, Any]:
    """What `qexport data` shows. It needs neither the weights nor the compiler."""
    with open_session(config, options) as session:
        plan = make_plan(config, options.memory, publishing=False)
        if config.model.adapter and not plan.adapter:
            raise InputError(plan.faults[0])
        entry, job = inputs.tokenize(session, plan)
        if job:
            job.result()
        texts = Texts.load(entry.path)
        for warning in data_warnings(plan.config, plan.spec, texts):
            session.warn(warning)
        calibration = json.loads((entry.path / CALIBRATION_FILE).read_text())
        return dict(json.loads((entry.path / DOCUMENTS_FILE).read_text())) | {
            "windows": {"calibration": calibration, "evaluation": texts.evaluation},
            "sample_prompt": texts.sample_prompt,
            "stop_tokens": texts.stop_tokens,
            "warnings": session.report.warnings,
        }


def _export(session: Session, plan: Plan, targets: Targets) -> None:
    if session.stops_before("load"):
        return
    loaded = inputs.load(session, plan)

    if session.stops_before("export"):
        return
    # export and prepare each distinct block once; calibrate and convert a layer at a time
    quantized = model.quantize(session, plan, loaded, targets)

    if quantized is None or session.stops_before("evaluate"):
        return
    model.evaluate(session, plan, loaded, quantized)
    gates.check_quality(plan.config, session.report)

    if session.stops_before("lower"):
        return
    lowered = binaries.lower(session, plan, quantized)

    if session.stops_before("compile"):
        return
    compiled = binaries.compile_and_verify(session, plan, loaded, quantized, lowered, targets)

    if session.stops_before("package"):
        return
    for target in targets:
        with targets.guard(target):
            tasks, bundle = compiled[target.soc.id], targets.bundle(target)
            package.package(session, plan, loaded, quantized, target, tasks, bundle)
