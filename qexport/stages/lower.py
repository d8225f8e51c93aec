"""Write each split's quantized blocks as QDQ ONNX graphs."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from qexport.cache.store import Entry
from qexport.execution.events import VISION, Meter
from qexport.execution.session import Session
from qexport.execution.task import FileDigest, Task
from qexport.files import write_json
from qexport.genie.interface import NO_SPLIT, Split, Variant
from qexport.model.tower import TowerSpec
from qexport.plan.estimates import MIB
from qexport.plan.planner import Plan
from qexport.stages.quantize import Quantized
from qexport.stages.tower import QuantizedTower

INTERFACE_FILE = "graphs.json"


@dataclass(frozen=True)
class Lowered:
    split: Split
    folder: Path
    digest: str

    def graph(self, name: str) -> Path:
        return self.folder / f"{name}.onnx"

    def interface(self, name: str) -> dict[str, Any]:
        """List a graph's inputs and outputs, with their shapes and encodings."""
        return dict(json.loads((self.folder / INTERFACE_FILE).read_text())[name])


@dataclass(frozen=True, kw_only=True)
class LowerTask(Task[Lowered]):
    stage = "lower"
    packages = ("onnx",)

    model: Quantized
    split: Split
    variants: tuple[Variant, ...]

    @classmethod
    def of(cls, plan: Plan, model: Quantized, split: Split) -> "LowerTask":
        memory = 200 * MIB + 3 * max(plan.sizes[block].worst_bytes for block in split.blocks)
        return cls(model=model, split=split, variants=plan.variants, memory=memory)

    def depends_on(self, digest: FileDigest) -> object:
        return [self.model.digest, asdict(self.split), [asdict(v) for v in self.variants]]

    def items(self) -> dict[str, int]:
        return {"lower": len(self.variants)}

    def build(self, folder: Path, meter: Meter) -> None:
        from qexport.lower.split import lower_split

        model, spec = self.model.open(), self.model.spec
        interfaces = lower_split(model.block, spec, self.split, self.variants, folder)
        write_json(folder / INTERFACE_FILE, interfaces)

    def result(self, entry: Entry) -> Lowered:
        return Lowered(self.split, entry.path, entry.digest())


@dataclass(frozen=True, kw_only=True)
class LowerTowerTask(Task[Lowered]):
    stage = VISION
    packages = ("onnx",)

    spec: TowerSpec
    tower: QuantizedTower

    def depends_on(self, digest: FileDigest) -> object:
        return self.tower.digest

    def build(self, folder: Path, meter: Meter) -> None:
        from qexport.ir.block import QuantizedBlock
        from qexport.lower.tower import lower_tower

        blocks = map(QuantizedBlock.load, self.tower.folders)
        write_json(folder / INTERFACE_FILE, lower_tower(blocks, self.spec, folder))

    def result(self, entry: Entry) -> Lowered:
        return Lowered(NO_SPLIT, entry.path, entry.digest())


def lower(session: Session, plan: Plan, model: Quantized) -> dict[Split, Lowered]:
    """Lower each split. An image encoder's graph is under `NO_SPLIT`."""
    started = {split: session.start(LowerTask.of(plan, model, split)) for split in plan.splits}
    if plan.spec.tower and model.tower:
        started[NO_SPLIT] = session.start(LowerTowerTask(spec=plan.spec.tower, tower=model.tower))
    session.show_progress("lower", list(started.values()))
    return {split: pending.result() for split, pending in started.items()}
