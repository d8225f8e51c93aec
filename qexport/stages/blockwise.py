"""Quantizes a network into the cache a block at a time, so that a stopped run can resume.

Each finished block is an entry in its task's group, and so are the activations that enter the next.
"""

import gc
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from qexport.cache.store import Entry
from qexport.execution.events import Meter
from qexport.files import write_json
from qexport.model.network import BlockKind, BlockSpec

if TYPE_CHECKING:
    from qexport.quantize.layerwise import Converted, NetworkQuantizer

ERRORS_FILE = "errors.json"


@dataclass(frozen=True)
class QuantizedNetwork:
    folders: tuple[Path, ...]  # of each block
    digest: str


def block_entry(entry: Entry, index: int) -> Entry:
    return replace(entry, item=f"block-{index}")


def outputs_entry(entry: Entry, index: int) -> Entry:
    """Name the activations that leave a block."""
    return replace(entry, item=f"state-{index + 1}")


def is_finished(entry: Entry, block: BlockSpec, kept: Collection[int] = ()) -> bool:
    """`kept` has the indices of the blocks whose outputs stay in the cache."""
    has_outputs = block.index not in kept or outputs_entry(entry, block.index).is_whole()
    return has_outputs and block_entry(entry, block.index).is_whole()


def remaining_blocks(
    entry: Entry, blocks: Sequence[BlockSpec], kept: Collection[int] = (), resume: bool = True
) -> Sequence[BlockSpec]:
    """List the blocks from the first unfinished one, or all if its inputs are lost.

    Any stored block after it was built on the old one, and is discarded.
    """
    first = next((b.index for b in blocks if not is_finished(entry, b, kept)), len(blocks))
    if not (resume and outputs_entry(entry, first - 1).is_whole()):
        first = 0
    for index in range(len(blocks)):
        if index >= first:
            block_entry(entry, index).discard()
        if index >= first or index not in (first - 1, *kept):
            outputs_entry(entry, index).discard()
    return blocks[first:]


def quantize_block(
    entry: Entry,
    quantizer: "NetworkQuantizer",
    block: BlockSpec,
    meter: Meter,
    kept: Collection[int] = (),
    source: Entry | None = None,
) -> None:
    """Quantize and store a block. `source` has the earlier blocks, if another task made them."""
    from qexport.ir.block import QuantizedBlock

    earlier_entry = source or entry

    def earlier(index: int) -> QuantizedBlock:
        return QuantizedBlock.load(block_entry(earlier_entry, index).path, with_weights=False)

    inputs, outputs = outputs_entry(earlier_entry, block.source), outputs_entry(entry, block.index)
    # A block's outputs are stored before the block, so a run can always go on from a finished one.
    with outputs.writing() as folder:
        converted = quantizer.quantize(block, earlier, inputs.path, folder)
    with meter.stage("convert"):
        with block_entry(entry, block.index).writing() as folder:
            save_block(converted, folder)
        if block.source not in kept:
            inputs.discard()
        if block.kind is BlockKind.HEAD:
            outputs.discard()
        del converted
        gc.collect()  # FX graphs are cycles
        gc.freeze()  # and torchao keeps each one that it has converted


def save_block(converted: "Converted", folder: Path) -> None:
    converted.block.save(folder, converted.adapters)
    write_json(folder / ERRORS_FILE, converted.errors)
    if converted.write_tables:
        converted.write_tables(folder)
