"""The pipeline without its gates: one may well want to see what a bad model says."""

from qexport.config.schema import Config
from qexport.execution.session import Session
from qexport.genie.interface import Split
from qexport.plan.planner import Plan
from qexport.stages.compile import Compiled, compile_all
from qexport.stages.load import Loaded, load
from qexport.stages.lower import Lowered, lower
from qexport.stages.quantize import Quantized, quantize
from qexport.stages.targets import Targets


def with_target(config: Config, **changes: object) -> Config:
    target = config.target.model_copy(update=changes | {"verify": False})
    return config.model_copy(update={"target": target})


def quantize_ungated(session: Session, plan: Plan, targets: Targets) -> tuple[Loaded, Quantized]:
    loaded = load(session, plan)
    model = quantize(session, plan, loaded, targets)
    assert model is not None
    return loaded, model


def compile_ungated(
    session: Session, plan: Plan, targets: Targets
) -> tuple[Loaded, Quantized, dict[Split, Lowered], dict[str, list[Compiled]]]:
    loaded, model = quantize_ungated(session, plan, targets)
    lowered = lower(session, plan, model)
    compiled = compile_all(session, plan, lowered, targets)
    targets.raise_failures()
    return loaded, model, lowered, compiled
