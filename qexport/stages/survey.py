"""Asks the stages' own tasks what is cached, without reading weights or running anything."""

import contextlib
from pathlib import Path

from qexport.cache.digests import Digests, hash_file
from qexport.cache.store import Entry
from qexport.errors import InputError
from qexport.execution.session import Options
from qexport.execution.task import Result, Task
from qexport.plan.planner import Plan
from qexport.stages.compile import CompileTask
from qexport.stages.evaluate import evaluate_task, float_tasks
from qexport.stages.load import LoadTask
from qexport.stages.lower import LowerTask
from qexport.stages.quantize import QuantizeTask
from qexport.stages.tower import EncoderTask


class _Missing(Exception):
    """A task is not cached, and so neither is anything that is made from it."""


def cached_stages(plan: Plan, root: Path) -> dict[str, bool]:
    stages = ["load", "calibrate", "convert", "evaluate", "lower", "compile"]
    cached, digests = dict.fromkeys(stages, False), Digests(root / "digests")

    def digest(file: Path) -> str | None:
        is_weights = file.suffix == ".safetensors"
        return digests.remembered(file) or (None if is_weights else hash_file(file))

    def peek(task: Task[Result]) -> Result:
        if not task.is_done(entry := Entry(root, task.key(digest))):
            raise _Missing
        return task.result(entry)

    with contextlib.suppress(_Missing, InputError, OSError):
        if plan.lacks_adapters:
            raise _Missing
        files = plan.model_files()
        texts = peek(LoadTask.of(plan))
        cached["load"] = True
        encoder = peek(EncoderTask.of(plan, files, texts, "auto")) if plan.spec.tower else None
        model = peek(QuantizeTask.of(plan, files, texts, encoder))
        assert model
        cached["calibrate"] = cached["convert"] = True
        with contextlib.suppress(_Missing):
            for side in float_tasks(plan, files, texts, Options()):
                peek(evaluate_task(side, peek(side), model))
            cached["evaluate"] = True
        lowered = {split: peek(LowerTask.of(plan, model, split)) for split in plan.splits}
        cached["lower"] = True
        for target in plan.targets:
            for binary in (own for own in target.binaries if own is not plan.encoder):
                peek(CompileTask.of(plan, target, binary, lowered[binary.split]))
        cached["compile"] = True
    if not plan.config.evaluation.tokens:
        del cached["evaluate"]
    return cached
