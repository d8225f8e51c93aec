"""Finds the smallest recipe on the Pareto frontier that passes the config's gates, in a few trials.

The sensitivities predict each recipe's KL, and every trial corrects the prediction. The search uses
only half of the evaluation text and task. The other half is held out to confirm its choice.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qexport.bundle.reports import read_report
from qexport.commands.tune.frontier import (
    FrontierPoint,
    ParetoFrontier,
    four_bit_formats,
    recipe_for,
)
from qexport.commands.tune.trial import CONFIRMING, SEARCHING, Trial, run_trial, with_recipe
from qexport.config.recipe import Recipe
from qexport.config.schema import Config
from qexport.errors import InputError
from qexport.execution.events import Listener
from qexport.execution.session import Options
from qexport.pipeline import session_for
from qexport.plan.planner import make_plan
from qexport.plan.speed import bytes_per_token
from qexport.report.compare import has_comparable_kl
from qexport.stages.sensitivity import SensitivityTask

_AIM = 0.93  # The target, as a fraction of the KL limit. The rest is a margin for prediction error.
# A trial is skipped if it could save less than this fraction of the bytes per token.
_MIN_SAVING = 0.03
_MOST_TRIALS = 8
# The initial ratio of measured to expected KL, before any trial. It is below 1 because later layers
# compensate for part of each layer's error.
_FIRST_SLOPE = 0.6


class Search:
    def __init__(
        self,
        config: Config,
        options: Options,
        watching: Callable[[], AbstractContextManager[Listener]],
    ) -> None:
        """`watching` gives a listener for the time of one step."""
        self._plan = make_plan(config, options.memory, publishing=False)
        settings = self._plan.config.evaluation
        if not (settings.tokens or settings.prompts):
            raise InputError(
                "tune needs a gate to hold recipes to. Raise evaluation.tokens above 0, or set "
                "evaluation.prompts."
            )
        self._config, self._options, self._watching = config, options, watching
        self._max_kl = settings.max_kl
        self._aim = _AIM * settings.max_kl if settings.tokens else np.inf
        self._tried: dict[FrontierPoint, Trial] = {}
        self._unconfirmed: set[FrontierPoint] = set()
        self.trials: list[Trial] = []
        self.chosen: Trial | None = None

    def run(self) -> Iterator[Trial]:
        """Yield each trial as it ends. Afterwards `chosen` is the winner, if there is one."""
        yield from self._descend()
        least = self.chosen.candidate().bytes_per_token if self.chosen else np.inf
        given = self._plan.config.quantizer
        if any(form.bits == 4 for form in given.formats) and bytes_per_token(self._plan) < least:
            yield (as_given := self._try(given.model_dump(exclude_unset=True)))
            if not as_given.failure and as_given.candidate().bytes_per_token < least:
                self.chosen = as_given

    def _descend(self) -> Iterator[Trial]:
        has_choice = self._plan.has_wide_matmul
        yield (first := self._try(recipe_for(self._plan, {}, "auto" if has_choice else 8)))
        if not (first.report.quality or first.report.task):
            raise InputError(
                "tune needs a gate to hold recipes to. Give the prompts their answers."
            )
        bits, fallback = first.model.recipe.kv_cache.width, first
        if first.failure and has_choice and bits == 8:
            yield (fallback := self._try(recipe_for(self._plan, {}, 16)))
        if fallback.failure:
            return
        if self._plan.config.evaluation.baseline:
            baseline = read_report(Path(self._plan.config.evaluation.baseline))
            if baseline.quality and has_comparable_kl(baseline, first.report):
                self._aim = min(self._aim, baseline.quality.kl)
        frontier = self._frontier(first)
        start = frontier.eight_bit(fallback.model.recipe.kv_cache.width)
        self._tried[start] = fallback
        least_gain = _MIN_SAVING * fallback.candidate().bytes_per_token
        while True:
            passing = [point for point in self._tried if point is start or self._holds(point)]
            best = max(passing, key=lambda point: point.saved_bytes)
            point = self._next(frontier, best, least_gain)
            if point and len(self.trials) < _MOST_TRIALS:
                self._tried[point] = self._try(frontier.recipe(point))
                yield self._tried[point]
            elif best is start or self._confirm(best):
                self.chosen = self._tried[best]
                return

    def _holds(self, point: FrontierPoint) -> bool:
        return point not in self._unconfirmed and self._tried[point].passes_on(SEARCHING)

    def _confirm(self, point: FrontierPoint) -> bool:
        trial = self._tried[point]
        if not trial.failure and trial.passes_on(CONFIRMING):
            return True
        self._unconfirmed.add(point)
        if trial.kl_on(CONFIRMING) > self._max_kl:  # the unseen half is harder by this much
            ratio = trial.kl_on(SEARCHING) / trial.kl_on(CONFIRMING)
            self._aim = min(self._aim, _AIM * self._max_kl * ratio)
        return False

    def _next(
        self, frontier: ParetoFrontier, best: FrontierPoint, least_gain: float
    ) -> FrontierPoint | None:
        """Choose the smallest recipe that is predicted to pass and is larger than any failure."""
        failed = [point for point in self._tried if point.saved_bytes > best.saved_bytes]
        floor = np.inf
        for point in failed:
            # A failure that is not due to KL cannot be predicted, so bisect toward it.
            is_explained = self._tried[point].kl_on(SEARCHING) > self._aim
            halfway = (best.saved_bytes + point.saved_bytes) / 2
            floor = min(floor, point.saved_bytes - least_gain / 2 if is_explained else halfway)
        hopeful = [
            point
            for point in frontier.points
            if best.saved_bytes + least_gain <= point.saved_bytes <= floor
            and self._predicted_kl(point) <= self._aim
        ]
        return hopeful[-1] if hopeful else None

    def _predicted_kl(self, point: FrontierPoint) -> float:
        """Interpolate between the trials, or extrapolate with the slope from first to last."""
        points = sorted((r.expected_kl, trial.kl_on(SEARCHING)) for r, trial in self._tried.items())
        (first_x, first_y), (last_x, last_y) = points[0], points[-1]
        slope = (last_y - first_y) / (last_x - first_x) if last_x > first_x else _FIRST_SLOPE
        within = np.interp(point.expected_kl, [x for x, _ in points], [y for _, y in points])
        return float(within + slope * max(point.expected_kl - last_x, 0))

    def _try(self, recipe: dict[str, Any]) -> Trial:
        with self._watching() as listener:
            config = with_recipe(self._config, recipe, self._max_kl)
            self.trials.append(run_trial(config, replace(self._options, listener=listener)))
        return self.trials[-1]

    def _frontier(self, first: Trial) -> ParetoFrontier:
        plan, formats = self._plan, four_bit_formats(self._plan)
        coarsest = recipe_for(plan, {name: forms[0] for name, forms in formats.items()}, 8)
        files, texts, device = first.loaded.files, first.loaded.entry, self._options.device
        with (
            self._watching() as listener,
            session_for(first.config, replace(self._options, listener=listener)) as session,
        ):
            task = SensitivityTask(
                files=files,
                spec=plan.spec,
                recipe=Recipe.model_validate(coarsest),
                texts=texts,
                device=device,
                features=first.model.features,
                outliers=first.model.outliers,
                formats=formats,
                memory=first.plan.quantize_memory,
            )
            return ParetoFrontier(plan, session.ensure(task), first.model.cache_kl)
