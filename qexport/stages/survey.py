"""Finds out, without reading weights, what is cached and what a run would refuse in the text."""

import contextlib
from pathlib import Path

from qexport.cache.digests import Digests, hash_file
from qexport.cache.store import Entry
from qexport.checkpoint.source import fetch_text
from qexport.config.schema import BUILTIN
from qexport.data.checks import data_faults, surely_unreachable_answers, unreachable_answers
from qexport.errors import InputError
from qexport.execution.session import Options, Session
from qexport.execution.task import Result, Task
from qexport.plan.planner import Plan
from qexport.stages.compile import CompileTask
from qexport.stages.evaluate import evaluate_task, float_tasks
from qexport.stages.load import LoadTask, read_texts
from qexport.stages.lower import LowerTask
from qexport.stages.quantize import QuantizeTask
from qexport.stages.vision import EncoderTask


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
        encoder = peek(EncoderTask.of(plan, files, texts, "auto")) if plan.spec.vision else None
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


def check_texts(session: Session, plan: Plan) -> list[str]:
    """Read the text as a run does, and list the faults for which that would stop.

    This needs the tokenizer, so it is skipped for a config that has no text of its own.
    """
    config = plan.config
    own_text = (
        any(data.data != BUILTIN for data in config.data_sources().values())
        or {config.calibration.images, config.evaluation.images} != {BUILTIN}
        or config.chat.model_dump(exclude={"sampler"}, exclude_defaults=True)
    )
    if not own_text:
        return []
    try:
        fetch_text(plan.repository)
        texts = read_texts(session, plan, session.ensure(LoadTask.of(plan)))
    except InputError as error:
        return [str(error)]
    unreachable = list(surely_unreachable_answers(config, texts.prompts))
    if not unreachable:
        for doubt in unreachable_answers(config, dict(enumerate(texts.prompts, 1))):
            session.warn(f"A run may stop: {doubt}")
    return [*data_faults(config, texts), *unreachable]
