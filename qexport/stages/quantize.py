"""export, prepare, calibrate, convert: one job, which resumes from the last finished layer."""

import gc
import json
import tempfile
from pathlib import Path

import torch

from qexport.config.schema import Recipe
from qexport.execution.child import Child, Job
from qexport.execution.events import Meter
from qexport.files import write_json
from qexport.ir.block import QuantizedBlock
from qexport.model.checkpoint import Checkpoint
from qexport.quantize.stream import Converted, Graphs, Stream, export_blocks, prepare_blocks
from qexport.quantize.weights.mixed import choose_rules
from qexport.stages.device import open_checkpoint
from qexport.stages.tasks import ERRORS_FILE, RULES_FILE, QuantizeTask, Trial

_TRIAL_TOKENS = 32


@torch.no_grad()
def quantize(meter: Meter, task: QuantizeTask) -> None:
    with task.blocks[0].locked():
        first = _resume_point(task)
        if first == len(task.blocks):  # another process did it while this one waited
            for stage, items in task.items.items():
                meter.count(stage, items, cached=True)
            return
        step = meter.progress("export", 1)
        with meter.stage("export"):
            checkpoint = open_checkpoint(task.files, task.spec, task.device)
            exported = export_blocks(task.spec, task.recipe)
        meter.count("export", len(exported), cached=False)
        step()
        if "prepare" not in task.items:
            return
        with meter.stage("prepare"):
            prepared = prepare_blocks(exported, task.recipe)
        meter.count("prepare", len(prepared), cached=False)
        if "calibrate" not in task.items:
            return

        windows = json.loads(task.calibration.read_text())
        if task.trial and first <= 1:
            _compile_one_block(meter, task, task.trial, checkpoint, prepared, windows[0])
        with meter.stage("calibrate"):
            recipe = _with_chosen_rules(task, checkpoint, windows)
        _stream(meter, task, Stream(checkpoint, recipe, prepared, windows, meter), first)


def _resume_point(task: QuantizeTask) -> int:
    """The first block to make. All after it are dropped: they were built on the old one."""
    missing = (index for index, block in enumerate(task.blocks) if not block.is_whole())
    first = next(missing, len(task.blocks)) if task.rules.is_whole() else 0
    if first < len(task.blocks) and not task.state(first).is_whole():
        first = 0
    for index, block in enumerate(task.blocks):
        if index >= first:
            block.discard()
        if index != first:
            task.state(index).discard()
    return first


def _with_chosen_rules(
    task: QuantizeTask, checkpoint: Checkpoint, windows: list[list[int]]
) -> Recipe:
    recipe = task.recipe
    if not task.rules.is_whole():
        with task.rules.writing() as folder:
            rules = choose_rules(checkpoint, recipe, windows, folder) if recipe.average_bits else []
            write_json(folder / RULES_FILE, [rule.model_dump() for rule in rules])
    return task.final_recipe()


def _stream(meter: Meter, task: QuantizeTask, stream: Stream, first: int) -> None:
    head = len(task.blocks) - 1
    for stage in ("calibrate", "convert"):
        meter.count(stage, max(first - 1, 0), cached=True)
    step = meter.progress("calibrate", len(task.blocks), first)
    for index in range(first, head + 1):
        before = task.state(index)
        if index:
            previous = QuantizedBlock.load(task.blocks[index - 1].path, with_weights=False)
            hidden = previous.encodings[previous.outputs[0]]
        if index == head:
            converted = stream.head(hidden, before.path)
        else:
            # A block's outputs are stored before the block, so a finished one can always go on.
            with task.state(index + 1).writing() as after:
                if index:
                    converted = stream.layer(index - 1, hidden, before.path, after)
                else:
                    converted = stream.embedding(after)
        with meter.stage("convert"):
            with task.blocks[index].writing() as folder:
                _save(converted, folder)
            before.discard()
            del converted
            gc.collect()  # FX graphs are cycles
        if 0 < index < head:
            meter.count("calibrate", 1, cached=False)
            meter.count("convert", 1, cached=False)
        step()


def _save(converted: Converted, folder: Path) -> None:
    converted.block.save(folder)
    write_json(folder / ERRORS_FILE, converted.errors)


def _compile_one_block(
    meter: Meter,
    task: QuantizeTask,
    trial: Trial,
    checkpoint: Checkpoint,
    prepared: Graphs,
    window: list[int],
) -> None:
    """Learn now, not after the calibration, whether the compiler takes this recipe."""
    step = meter.progress("compile one block", 1)
    task.rules.path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=task.rules.path.parent) as scratch:
        with meter.stage("plan"):
            recipe = task.recipe.model_copy(update={"rounding": "nearest"})
            stream = Stream(checkpoint, recipe, prepared, [window[:_TRIAL_TOKENS]], Meter())
            _save(stream.lone_layer(Path(scratch)), Path(scratch))
            del stream
        arguments = (Path(scratch), task.spec, trial)
        job = Job("qexport.stages.build:compile_trial", arguments, "plan", trial.log, native=True)
        Child(job).wait(meter.send)
    meter.count("plan", 1, cached=False)
    step()
