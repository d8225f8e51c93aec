"""Quantizes a network into the cache a block at a time, so that a stopped run can resume.

Each finished block is an entry in its task's group, and so are the activations that enter the next.
"""

import gc
import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from qexport.cache.digests import digest_of
from qexport.cache.store import CHECKSUMS_FILE, Entry
from qexport.execution.events import Meter
from qexport.execution.task import Result
from qexport.files import write_json
from qexport.model.network import BlockKind, BlockSpec
from qexport.stages.scan import CalibrationTask

if TYPE_CHECKING:
    from qexport.ir.block import QuantizedModel
    from qexport.quantize.layerwise import Converted, NetworkQuantizer

ERRORS_FILE = "errors.json"


@dataclass(frozen=True)
class QuantizedNetwork:
    """A network's blocks in the cache, or its first few. They may not all be there yet."""

    blocks: tuple[Entry, ...]
    # The inputs and outputs of one simulated run, each named BLOCK.ROLE, to verify a binary with.
    probe: Path | None = field(default=None, kw_only=True)
    # What was trained for speculative decoding. It adds rows to the embedding.
    forecast: Entry | None = field(default=None, kw_only=True)

    @property
    def folders(self) -> tuple[Path, ...]:
        return tuple(block.path for block in self.blocks)

    @property
    def digest(self) -> str:
        return self.digest_of(range(len(self.blocks)))

    @property
    def all_folders(self) -> list[Path]:
        """List the folders of this network's blocks, and of any others' that its model has."""
        return list(self.folders)

    @property
    def checksum(self) -> str:
        """Identify the model by its graphs, integers and encodings alone, for the manifest."""
        listed = [json.loads((folder / CHECKSUMS_FILE).read_text()) for folder in self.all_folders]
        return digest_of([files | {ERRORS_FILE: None} for files in listed])

    def open(self) -> "QuantizedModel":
        from qexport.ir.block import QuantizedModel

        return QuantizedModel(self.folders, forecast=self.forecast.path if self.forecast else None)

    def digest_of(self, indices: Iterable[int]) -> str:
        """Hash some finished blocks. A group stands for the float weights that they came from."""
        blocks = [self.blocks[index] for index in indices]
        blocks += [self.forecast] if self.forecast and self.blocks[0] in blocks else []
        return digest_of([[block.group, block.digest()] for block in blocks])


def block_entry(entry: Entry, index: int) -> Entry:
    return replace(entry, item=f"block-{index}")


def outputs_entry(entry: Entry, index: int) -> Entry:
    """Name the activations that leave a block."""
    return replace(entry, item=f"state-{index + 1}")


@dataclass(frozen=True, kw_only=True)
class BlockStore:
    """The part of a task that stores some or all of a network's blocks, and resumes from them."""

    blocks: tuple[BlockSpec, ...]
    kept: Collection[int] = ()  # the indices of the blocks whose outputs stay in the cache
    source: Entry | None = None  # has the earlier blocks, if another task made them

    def has_all_blocks(self, entry: Entry) -> bool:
        return all(self._is_finished(entry, block) for block in self.blocks)

    def _is_finished(self, entry: Entry, block: BlockSpec) -> bool:
        has_outputs = block.index not in self.kept or outputs_entry(entry, block.index).is_whole()
        return has_outputs and block_entry(entry, block.index).is_whole()

    def remaining_blocks(self, entry: Entry, resume: bool = True) -> Sequence[BlockSpec]:
        """List the blocks from the first unfinished one, or all if its inputs are lost.

        Any stored block after it was built on the old one, and is discarded.
        """
        blocks = self.blocks
        first = next((b.index for b in blocks if not self._is_finished(entry, b)), len(blocks))
        if not (resume and outputs_entry(entry, first - 1).is_whole()):
            first = 0
        for index in range(len(blocks)):
            if index >= first:
                block_entry(entry, index).discard()
            if index >= first or index not in (first - 1, *self.kept):
                outputs_entry(entry, index).discard()
        return blocks[first:]

    def quantize_block(
        self, entry: Entry, quantizer: "NetworkQuantizer", block: BlockSpec, meter: Meter
    ) -> None:
        from qexport.ir.block import QuantizedBlock

        source = self.source or entry

        def earlier(index: int) -> QuantizedBlock:
            return QuantizedBlock.load(block_entry(source, index).path, with_weights=False)

        inputs, outputs = outputs_entry(source, block.source), outputs_entry(entry, block.index)
        # The outputs are stored before the block, so a run can always resume from a finished one.
        with outputs.writing() as folder:
            converted = quantizer.quantize(block, earlier, inputs.path, folder)
        with meter.stage("convert"):
            with block_entry(entry, block.index).writing() as folder:
                save_block(converted, folder)
            if block.source not in self.kept:
                inputs.discard()
            if block.kind is BlockKind.HEAD:
                outputs.discard()
            del converted
            gc.collect()  # FX graphs are cycles
            gc.freeze()  # and torchao keeps each one that it has converted


@dataclass(frozen=True, kw_only=True)
class BlockwiseTask(BlockStore, CalibrationTask[Result]):
    """Quantizes blocks of a model that generates text."""

    def setting(self) -> AbstractContextManager[None]:
        from qexport.kernels.parallel import reproducible

        return reproducible()

    def is_done(self, entry: Entry) -> bool:
        return entry.is_whole() and self.has_all_blocks(entry)


def save_block(converted: "Converted", folder: Path) -> None:
    converted.block.save(folder, converted.adapters)
    write_json(folder / ERRORS_FILE, converted.errors)
    if converted.write_tables:
        converted.write_tables(folder)
