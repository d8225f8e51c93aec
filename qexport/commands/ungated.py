"""Opens the pipeline without its gates, for commands that must also work on a bad model."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from qexport.commands.model_source import ModelSource
from qexport.commands.provenance import check_chat_format, check_quantized, check_sources
from qexport.config.schema import Evaluation
from qexport.execution.events import STAGES
from qexport.execution.session import Options, Session
from qexport.pipeline import Pipeline, session_for
from qexport.plan.planner import Plan
from qexport.stages.compile import Compiled
from qexport.stages.load import Loaded
from qexport.stages.plan import plan as plan_stage
from qexport.stages.plan import plan_without_compiler
from qexport.stages.quantize import Quantized
from qexport.stages.targets import Targets


@dataclass(frozen=True)
class Ungated:
    session: Session
    plan: Plan
    targets: Targets
    loaded: Loaded
    model_source: ModelSource
    pipeline: Pipeline

    def quantize(self) -> Quantized:
        """Quantize the model, and warn if it is not the one in the bundle that was given."""
        model = self.pipeline.quantized.result()
        assert model is not None
        made = self.loaded.sources, model.checksum, model.recipe
        check_quantized(self.model_source, *made, self.session.warn)
        return model

    def final_plan(self) -> Plan:
        """Give the plan of the graphs, which the training of speculative decoding may decide."""
        plan = self.pipeline.final_plan
        return plan if isinstance(plan, Plan) else plan.result()

    def compile(self) -> dict[str, list[Compiled]]:
        """Compile each chip's binaries, and raise if any chip fails."""
        self.quantize()
        compiled = self.pipeline.compiled.result()
        self.targets.raise_failures()
        return compiled


@contextlib.contextmanager
def ungated(
    model_source: ModelSource, options: Options, until: str, **target: object
) -> Iterator[Ungated]:
    """Run as far as the load stage. `target` changes keys of that section.

    Only with `until` at evaluate is the evaluation's text read. Its prompts are read only if
    speculative decoding is trained on them.
    """
    model_source.require_sources()
    ungating = {"prompts": None, "max_lost": None, "min_correct": None, "baseline": None}
    scored = model_source.config.evaluation.model_copy(update=ungating)
    changed = model_source.config.target.model_copy(
        update=target | {"verify": False, "verify_in_genie": False}
    )
    if until != "evaluate":
        scored = Evaluation(tokens=0)
    if changed.speculation and STAGES.index(until) > STAGES.index("evaluate"):
        model_source.require_sources("evaluation.prompts")
        scored = model_source.config.evaluation.model_copy(update={"tokens": 0, "baseline": None})
    config = model_source.config.model_copy(update={"target": changed, "evaluation": scored})
    with session_for(config, replace(options, until=until)) as session:
        if session.stops_before("lower"):
            plan, targets = plan_without_compiler(session, config), Targets([], [])
        else:
            plan, targets = plan_stage(session, config)
        pipeline = Pipeline(session, plan, targets, gated=False)
        loaded = pipeline.loaded.result()
        check_sources(model_source, loaded.sources, session.warn)
        check_chat_format(model_source, loaded, session.warn)
        yield Ungated(session, plan, targets, loaded, model_source, pipeline)
