"""Write each split's quantized blocks as QDQ ONNX graphs."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from qexport.cache.store import Entry
from qexport.execution.events import Meter
from qexport.execution.session import Pending, Session
from qexport.execution.task import FileDigest, Task
from qexport.files import write_json
from qexport.genie.interface import Split, Variant
from qexport.model.network import BlockSpec, Network
from qexport.model.spec import HEAD, ModelSpec
from qexport.plan.estimates import MIB, VERIFIED_HEAD_ROWS
from qexport.plan.planner import Plan
from qexport.stages.blockwise import QuantizedNetwork
from qexport.stages.quantize import Quantized

INTERFACE_FILE = "graphs.json"


@dataclass(frozen=True)
class Lowered:
    spec: Network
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
    packages = ("onnx",)

    spec: Network  # a decoder's head is cut down to its vocabulary
    network: QuantizedNetwork
    split: Split
    variants: tuple[Variant, ...]
    measured_for: str | None = None  # the stage that it is lowered for, if it does not ship

    @classmethod
    def of(
        cls, spec: Network, network: QuantizedNetwork, split: Split, variants: tuple[Variant, ...]
    ) -> "LowerTask":
        folders = (network.folders[block.index] for block in split.blocks)
        largest = max(file.stat().st_size for folder in folders for file in folder.iterdir())
        memory = 200 * MIB + 3 * largest  # one block's weights are lowered at a time
        return cls(spec=spec, network=network, split=split, variants=variants, memory=memory)

    @property
    def stage(self) -> str:  # type: ignore[override]
        return self.split.stage(self.measured_for or "lower")

    @property
    def label(self) -> str:
        first, last = self.split.blocks[0].index, self.split.blocks[-1].index
        return f"lower {self.split.network} blocks {first} to {last}"

    def depends_on(self, digest: FileDigest) -> object:
        blocks = self.network.digest_of(block.index for block in self.split.blocks)
        return [blocks, asdict(self.split), list(map(asdict, self.variants)), self._head_rows]

    @property
    def _head_rows(self) -> int | None:
        return self.spec.vocab_size if isinstance(self.spec, ModelSpec) else None

    def items(self) -> dict[str, int]:
        return {} if self.measured_for else {self.stage: len(self.variants)}

    def build(self, folder: Path, meter: Meter) -> None:
        from qexport.ir.block import QuantizedBlock
        from qexport.lower.split import lower_split

        def blocks(index: int) -> QuantizedBlock:
            block = self.network.open().block(index)
            is_head = f"{HEAD}.weight" in block.weights
            return block.head_rows(slice(self._head_rows)) if is_head else block

        interfaces = lower_split(blocks, self.spec, self.split, self.variants, folder)
        write_json(folder / INTERFACE_FILE, interfaces)

    def result(self, entry: Entry) -> Lowered:
        return Lowered(self.spec, self.split, entry.path, entry.digest())


def start_lowering_alone(
    session: Session,
    model: Quantized,
    blocks: Iterable[BlockSpec],
    variants: tuple[Variant, ...],
    stage: str,
) -> Pending[list[Lowered]]:
    """Lower each block alone to measure it, and of the head only the vocabulary's start."""
    spec = replace(model.spec, vocab_size=min(model.spec.vocab_size, VERIFIED_HEAD_ROWS))
    tasks = (LowerTask.of(spec, model, Split(1, 1, (block,)), variants) for block in blocks)
    return Pending.gather([session.start(replace(task, measured_for=stage)) for task in tasks])


def start_lowering(
    session: Session, plan: Plan, model: Quantized, split: Split
) -> Pending[Lowered]:
    network = model.networks[split.network]
    return session.start(LowerTask.of(plan.spec, network, split, plan.graphs[split]))


def by_split(session: Session, *lowered: Lowered) -> dict[Split, Lowered]:
    return {each.split: each for each in lowered}
