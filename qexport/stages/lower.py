"""lower: one split's converted blocks to QDQ ONNX."""

from collections.abc import Sequence
from pathlib import Path

from qexport.cache.store import Entry
from qexport.execution.events import Meter
from qexport.files import write_json
from qexport.genie.interface import Split, Variant
from qexport.ir.block import QuantizedModel
from qexport.lower.split import lower_split
from qexport.stages.tasks import INTERFACE_FILE, QuantizeTask


def lower(
    meter: Meter, entry: Entry, task: QuantizeTask, split: Split, variants: Sequence[Variant]
) -> None:
    def build(folder: Path) -> None:
        model = QuantizedModel.open([block.path for block in task.blocks])
        interfaces = lower_split(model.block, task.spec, split, variants, folder)
        write_json(folder / INTERFACE_FILE, interfaces)

    with meter.stage("lower"):
        cached = entry.ensure(build)
    meter.count("lower", len(variants), cached)
