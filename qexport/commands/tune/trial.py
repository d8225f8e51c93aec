"""Quantizes and evaluates one candidate, as `run --until evaluate` would, and scores each half."""

import math
from dataclasses import dataclass, replace
from typing import Any

from qexport.config.rules import linear_modules
from qexport.config.schema import Config
from qexport.errors import InputError
from qexport.evaluate import gates, task
from qexport.execution.session import Options
from qexport.model.spec import HEAD
from qexport.pipeline import Pipeline, session_for
from qexport.plan import needs
from qexport.plan.planner import Plan
from qexport.plan.speed import bytes_per_token
from qexport.report import verdict
from qexport.report.results import Candidate, Report, Scores
from qexport.stages.evaluate import failed_gates
from qexport.stages.load import Loaded
from qexport.stages.plan import plan_without_compiler
from qexport.stages.quantize import Quantized
from qexport.stages.targets import Targets

SEARCHING, CONFIRMING = 0, 1  # the two halves of the text and of the task


@dataclass(frozen=True)
class Trial:
    config: Config
    plan: Plan
    loaded: Loaded
    model: Quantized
    report: Report
    failure: str | None  # of the config's own gates, on all the text

    def half(self, which: int) -> Report:
        """Give the report as it would be on every other prompt and run of tokens."""
        report = self.report

        def halved(scored: Report | Scores) -> Scores:
            answers = [answer for answer in scored.answers if answer["number"] % 2 != which]
            quality = scored.quality and replace(scored.quality, kl=scored.quality.halves[which])
            return Scores(quality, quality, None, task.score(answers), answers)

        scores, floor = halved(report), report.min_correct
        if floor and report.task and scores.task:  # this half may be the harder one
            floor += scores.task.float_correct / scores.task.total
            floor -= report.task.float_correct / report.task.total
        return replace(
            report,
            **vars(scores),
            adapters={name: halved(scored) for name, scored in report.adapters.items()},
            max_lost=report.max_lost and math.ceil(report.max_lost / 2),
            min_correct=floor,
            regressions=None,
        )

    def passes_on(self, which: int) -> bool:
        return not gates.quality_failure(self.half(which), None)

    def kl_on(self, which: int) -> float:
        """Give the highest KL of the base model's and the adapters'."""
        variants = self.half(which).by_adapter().values()
        return max((scored.quality.kl for scored in variants if scored.quality), default=0)

    def candidate(self) -> Candidate:
        report, recipe = self.report, self.model.recipe
        config = self.plan.config.model_copy(update={"quantizer": recipe})
        plan = replace(self.plan, config=config)
        modules = linear_modules(plan.spec, recipe)
        head, weights = modules.pop(HEAD), sum(module.size for module in modules.values())
        failed = [
            check.name for check in verdict.quality_checks(report) if check.status == "failed"
        ]
        return Candidate(
            quantizer=self.config.quantizer.model_dump(mode="json", exclude_unset=True),
            average_bits=sum(m.size * m.format.bits for m in modules.values()) / weights,
            head_bits=head.format.bits,
            kv_cache_bits=recipe.kv_cache.width,
            bytes=needs.bundle_bytes(plan, plan.targets[0]),
            bytes_per_token=bytes_per_token(plan),
            tokens_per_s=next((speed.decode_tokens_per_s for speed in report.speed), None),
            kl=report.quality.kl if report.quality else None,
            task=report.task,
            passed=not failed,
            failed=failed,
        )


def with_recipe(config: Config, recipe: dict[str, Any], max_kl: float) -> Config:
    """Change a config's recipe, but keep its KL limit, whose default depends on the recipe."""
    values = config.model_dump(exclude_unset=True)
    evaluation = values.get("evaluation", {}) | {"max_kl": max_kl}
    return Config.model_validate(values | {"quantizer": recipe, "evaluation": evaluation})


def run_trial(config: Config, options: Options) -> Trial:
    with session_for(config, options) as session:
        plan = plan_without_compiler(session, config)
        if faults := [fault for target in plan.targets for fault in target.faults]:
            raise InputError("\n".join(faults))
        pipeline = Pipeline(session, plan, Targets([], []))
        pipeline.scores.result()
        loaded, model = pipeline.loaded.result(), pipeline.quantized.result()
        assert model
        failure = failed_gates(session, plan)
    return Trial(config, plan, loaded, model, session.report, failure)
