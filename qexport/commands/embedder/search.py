"""Finds the smallest recipe of an embedding model that passes the config's gates.

An embedder's time does not depend on its weights' width, so only the bundle's size is at stake.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from qexport.config.schema import Config
from qexport.errors import InputError
from qexport.execution.session import Options
from qexport.pipeline import session_for
from qexport.plan.embedder import plan_embedder
from qexport.plan.planner import locate_model
from qexport.report.results import Report
from qexport.stages.embedder.pipeline import open_pipeline

_WEIGHTS: tuple[dict[str, Any], ...] = (
    {"preset": "w4a16-block"},
    {"preset": "w8a16", "rounding": "gptq"},
    {"preset": "w8a16", "weights": {"bits": 16}},
)


@dataclass(frozen=True)
class EmbedderTrial:
    config: Config
    report: Report
    failure: str | None


def candidates(config: Config, options: Options) -> list[Config]:
    """List the recipes, the smallest first. Each keeps the config's gates and its own rules."""
    repository, values = locate_model(config), config.model_dump(exclude_unset=True)
    gates = plan_embedder(config, repository, options.memory, False).config.evaluation
    if not gates.tokens:
        raise InputError("tune needs a gate to hold recipes to. Raise evaluation.tokens above 0.")
    limits = gates.model_dump(include={"min_cosine", "min_top_ten"})
    values["evaluation"] = values.get("evaluation", {}) | limits
    kept = config.quantizer.model_dump(exclude_unset=True, exclude={"weights", "embedding"})
    recipes = [kept | each | {"embedding": {"bits": bits}} for each in _WEIGHTS for bits in (8, 16)]
    configs = [Config.model_validate(values | {"quantizer": recipe}) for recipe in recipes]
    plans = [plan_embedder(each, repository, options.memory, False) for each in configs]
    # Blocks do not suit every width. A fault that all recipes have is for the first trial to name.
    fewest = min(len(plan.faults) for plan in plans)
    usable = [n for n, plan in enumerate(plans) if len(plan.faults) == fewest]
    return [configs[n] for n in sorted(usable, key=lambda n: plans[n].bundle_bytes)]


def search(config: Config, options: Options) -> Iterator[EmbedderTrial]:
    """Yield each trial as it ends. The last one is the first to pass, if any does."""
    for each in candidates(config, options):
        with session_for(each, options) as session:
            failure = open_pipeline(session, each, locate_model(each)).failure.result()
        yield EmbedderTrial(each, session.report, failure)
        if not failure:
            return
