"""export, prepare, calibrate, convert and evaluate."""

import json
from dataclasses import dataclass, replace

from qexport import keys
from qexport.config.schema import Recipe
from qexport.data.prepared import CALIBRATION_FILE
from qexport.execution.session import Session
from qexport.plan.planner import Plan
from qexport.report.results import Quality
from qexport.stages.tasks import EVALUATION_FILE, QuantizeTask, Trial
from qexport.steps.inputs import Inputs
from qexport.steps.targets import Targets

# Weights times tokens, from which a calibration is long enough to be worth a trial compile first.
# Reading and converting a weight costs about as much as this many tokens.
_LONG_CALIBRATION, _TOKENS_OF_OVERHEAD = 3e11, 1000


@dataclass(frozen=True)
class Quantized:
    task: QuantizeTask
    recipe: Recipe  # with the rules that mixed precision chose
    digest: str


def quantize(session: Session, plan: Plan, inputs: Inputs, targets: Targets) -> Quantized | None:
    """None if `--until` stops it short of a model."""
    config, spec, meter = plan.config, plan.spec, session.meter
    key = keys.quantize(config, inputs.files, inputs.data, session.cache.digests.of)
    task = QuantizeTask(
        files=inputs.files,
        spec=spec,
        recipe=config.quantizer,
        calibration=inputs.data.path / CALIBRATION_FILE,
        device=session.options.device,
        rules=session.cache.entry(key, "rules"),
        until=session.options.until,
    )
    if all(entry.is_whole() for entry in (task.rules, *task.blocks)):
        for stage, items in task.items.items():
            meter.count(stage, items, cached=True)
    else:
        task = replace(task, trial=_trial(session, plan, inputs, targets))
        session.submit("export", "quantize:quantize", task, memory=plan.quantize_memory).result()
    if session.stops_before("calibrate"):
        return None
    return Quantized(task, task.final_recipe(), keys.model(task.blocks))


def _trial(session: Session, plan: Plan, inputs: Inputs, targets: Targets) -> Trial | None:
    weights = plan.spec.layer_parameters * plan.spec.num_hidden_layers
    work = weights * (inputs.texts.calibration_tokens + _TOKENS_OF_OVERHEAD)
    is_long = work * (4 if plan.config.quantizer.rounding == "gptq" else 1) > _LONG_CALIBRATION
    if not is_long or plan.config.target.backend != "local" or session.stops_before("compile"):
        return None
    # What the newest chip refuses, all would; an older one's refusal must not stop the others.
    newest = max((target.soc for target in targets), key=lambda soc: soc.htp_arch)
    largest = max(plan.variants, key=lambda variant: (variant.tokens, variant.context))
    return Trial(newest, largest, session.log)


def evaluate(session: Session, plan: Plan, inputs: Inputs, model: Quantized) -> None:
    """Puts the results in the report."""
    evaluation, report = plan.config.evaluation, session.report
    if not evaluation.tokens and not evaluation.prompts:
        return
    entry = session.cache.entry(keys.evaluate(plan.config, model.digest, inputs.data))
    if entry.is_whole():
        session.meter.count("evaluate", plan.spec.num_hidden_layers, cached=True)
    else:
        arguments = (entry, model.task, inputs.data.path, evaluation.answer_tokens)
        session.submit(
            "evaluate", "evaluate:evaluate", *arguments, memory=plan.quantize_memory
        ).result()
    result = json.loads((entry.path / EVALUATION_FILE).read_text())
    report.answers = result.get("answers", [])
    if evaluation.tokens:
        report.max_kl = evaluation.max_kl
        report.quality = Quality(**result["quality"])
        report.full_context = Quality(**result["full_context"])
        report.layers, report.modules = result["layers"], result["modules"]
        report.predictions, report.evaluation_seconds = result["predictions"], result["seconds"]
