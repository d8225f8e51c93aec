"""Quantize a tower: its encoder before the decoder, and its projector after.

The decoder is calibrated on the encoder's features, and the projector must then write them in the
basis that the decoder has chosen.
"""

import json
from abc import abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from qexport.cache.digests import digest_of
from qexport.cache.store import Entry
from qexport.checkpoint.source import ModelFiles
from qexport.config.rules import tower_modules
from qexport.data.tiles import read_tiles
from qexport.execution.events import VISION, Meter
from qexport.execution.task import FileDigest, Task
from qexport.model.tiling import tile_keys
from qexport.model.tower import TowerSpec
from qexport.plan.planner import Plan
from qexport.plan.towers import tower_memory
from qexport.stages.scan import FEATURES_FILE, QUANTIZING_CODE, CalibrationTask

if TYPE_CHECKING:
    from qexport.ir.block import Encoding, QuantizedBlock

_PROBE_FILE, _KEYS_FILE = "probe.safetensors", "keys.json"


@dataclass(frozen=True)
class QuantizedTower:
    folders: tuple[Path, ...]  # of each block
    probe: Path  # one tile's pixels, and the simulation's features for them
    digest: str


def _states_file(block: int) -> str:
    return f"states-{block}.f32"


def _output_encoding(block: Entry) -> "Encoding":
    from qexport.ir.block import QuantizedBlock

    stored = QuantizedBlock.load(block.path, with_weights=False)
    return stored.encodings[stored.outputs[0]]


@dataclass(frozen=True, kw_only=True)
class _TowerTask(CalibrationTask[Entry]):
    """Stores each of its blocks as an entry beside its own, which is written last."""

    stage = VISION
    code_within = (*QUANTIZING_CODE, "stages.tower")

    entry: Entry | None = None  # while it is being made

    @property
    def tower(self) -> TowerSpec:
        assert self.spec.tower
        return self.spec.tower

    @property
    @abstractmethod
    def numbers(self) -> range:
        """List the blocks that it makes."""

    def items(self) -> dict[str, int]:
        return {VISION: len(self.numbers)}

    def is_done(self, entry: Entry) -> bool:
        return entry.is_whole() and all(_block(entry, n).is_whole() for n in self.numbers)

    def make(self, entry: Entry, meter: Meter) -> None:
        entry.discard()
        Task.make(replace(self, entry=entry), entry, meter)

    def store(self, number: int, block: "QuantizedBlock") -> Entry:
        assert self.entry
        with _block(self.entry, number).writing() as folder:
            block.save(folder)
        return _block(self.entry, number)

    def result(self, entry: Entry) -> Entry:
        return entry


def _block(entry: Entry, number: int) -> Entry:
    return replace(entry, item=f"block-{number}")


@dataclass(frozen=True, kw_only=True)
class EncoderTask(_TowerTask):
    """Its own entry holds what the projectors read for each tile, and the tile's features."""

    @classmethod
    def of(cls, plan: Plan, files: ModelFiles, texts: Entry, device: str) -> "EncoderTask":
        recipe, memory = plan.config.quantizer, tower_memory(plan.spec)
        return cls(
            files=files, spec=plan.spec, recipe=recipe, texts=texts, device=device, memory=memory
        )

    @property
    def numbers(self) -> range:
        return range(self.tower.projectors[0])

    def depends_on(self, digest: FileDigest) -> object:
        formats = [repr(own.format) for own in tower_modules(self.spec, self.recipe).values()]
        settings = self.recipe.model_dump(include={"rotate", "activations", "kv_cache"})
        weights = [digest(file) for file in self.files.weight_files]
        return [weights, self.spec.as_key(), tile_keys(self.windows()), formats, settings]

    def build(self, folder: Path, meter: Meter) -> None:
        import torch
        from safetensors.torch import save_file

        from qexport.model.tower_blocks import float_block
        from qexport.quantize.tower import TowerStream, pixel_encoding
        from qexport.runtime.activation_store import ActivationStore, write_windows

        tower, checkpoint = self.tower, self.checkpoint(meter)
        tiles = read_tiles(self.texts.path, self.windows())
        stream, encoding = TowerStream(checkpoint, self.recipe, folder), pixel_encoding(tower)
        pixels = (torch.from_numpy(tower.tiling.pixels(tile)) for tile in tiles.values())
        states, rows = ActivationStore.temporary(pixels, folder, checkpoint.device), {}
        step = meter.progress("image encoder", len(self.numbers))
        with torch.no_grad():
            for number in self.numbers:
                block, states = stream.convert(number, encoding, states)
                encoding = _output_encoding(self.store(number, block))
                for reader in (own for own in tower.projectors if tower.source(own) == number):
                    write_windows(folder / _states_file(number), states)
                    projector = float_block(tower, reader, checkpoint.tensor)
                    rows[reader] = [projector(x)[0][0, 0].cpu() for x in states]
                step()
        by_tile = zip(map(str, tiles), *map(rows.__getitem__, tower.projectors), strict=True)
        save_file({key: torch.stack(own, 1) for key, *own in by_tile}, folder / FEATURES_FILE)
        (folder / _KEYS_FILE).write_text(json.dumps(list(tiles)))


@dataclass(frozen=True, kw_only=True)
class ProjectorTask(_TowerTask):
    """Its own entry holds the probe."""

    encoder: Entry
    outliers: Entry  # the decoder's

    @property
    def numbers(self) -> range:
        return self.tower.projectors

    def depends_on(self, digest: FileDigest) -> object:
        blocks = [_block(self.encoder, number) for number in range(self.numbers[0])]
        return [[own.group, own.digest()] for own in (self.encoder, self.outliers, *blocks)]

    def quantized(self, entry: Entry) -> QuantizedTower:
        blocks = [
            _block(entry if n in self.numbers else self.encoder, n) for n in self.tower.blocks
        ]
        digest = digest_of([block.digest() for block in blocks])
        return QuantizedTower(tuple(own.path for own in blocks), entry.path / _PROBE_FILE, digest)

    def build(self, folder: Path, meter: Meter) -> None:
        import torch

        from qexport.ir.block import QuantizedBlock, save_arrays
        from qexport.ir.simulate import Simulation
        from qexport.model.tower_blocks import through_tower
        from qexport.quantize.tower import TowerStream
        from qexport.quantize.weights.outliers import Outliers
        from qexport.quantize.weights.rotation import Rotation
        from qexport.runtime.activation_store import ActivationStore

        assert self.entry
        tower, checkpoint = self.tower, self.checkpoint(meter)
        device, keys = checkpoint.device, json.loads((self.encoder.path / _KEYS_FILE).read_text())
        rotation = Rotation(checkpoint, self.recipe, Outliers.load(self.outliers.path, device))
        stream = TowerStream(checkpoint, self.recipe, folder)
        with torch.no_grad():
            for number in self.numbers:
                file, lengths = (
                    self.encoder.path / _states_file(tower.source(number)),
                    [tower.rows] * len(keys),
                )
                states = ActivationStore.open(file, lengths, tower.hidden_size, device)
                encoding = _output_encoding(_block(self.encoder, tower.source(number)))
                self.store(number, stream.convert(number, encoding, states, rotation)[0])
            pixels = tower.tiling.pixels(read_tiles(self.texts.path, self.windows())[keys[0]])
            stored = map(QuantizedBlock.load, self.quantized(self.entry).folders)
            blocks = (Simulation(block, device) for block in stored)
            (features,) = through_tower(tower, blocks, [torch.from_numpy(pixels).to(device)])
        save_arrays(folder / _PROBE_FILE, {"pixels": pixels, "features": features.cpu().numpy()})
