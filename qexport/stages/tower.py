"""Quantize a tower: its encoder before the decoder, and its projector after.

The decoder is calibrated on the encoder's features, and the projector must then write them in the
basis that the decoder has chosen.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from qexport.cache.digests import digest_of
from qexport.cache.store import Entry
from qexport.config.rules import tower_modules
from qexport.data.prepared import read_tiles
from qexport.execution.events import VISION, Meter
from qexport.execution.task import FileDigest, Task
from qexport.model.source import ModelFiles
from qexport.model.tiling import tile_keys
from qexport.model.tower import TowerSpec
from qexport.plan.planner import Plan
from qexport.plan.towers import tower_memory
from qexport.stages.scan import FEATURES_FILE, QUANTIZING_CODE, CalibrationTask

if TYPE_CHECKING:
    from qexport.ir.block import Encoding, QuantizedBlock

PROBE_FILE = "probe.safetensors"  # one tile's pixels, and the simulation's features for them
_STATES_FILE, _KEYS_FILE = "states.f32", "keys.json"


@dataclass(frozen=True)
class QuantizedTower:
    folders: tuple[Path, ...]  # of each block
    digest: str


def _output_encoding(block: "QuantizedBlock") -> "Encoding":
    return block.encodings[block.outputs[0]]


@dataclass(frozen=True, kw_only=True)
class _TowerTask(CalibrationTask[Entry]):
    stage = VISION
    code_within = (*QUANTIZING_CODE, "stages.tower")

    @property
    def tower(self) -> TowerSpec:
        assert self.spec.tower
        return self.spec.tower

    def blocks(self, encoder: Entry) -> list[Entry]:
        """Name the entries of all the blocks before the projector."""
        return [replace(encoder, item=f"block-{number}") for number in self.tower.blocks[:-1]]

    def result(self, entry: Entry) -> Entry:
        return entry


@dataclass(frozen=True, kw_only=True)
class EncoderTask(_TowerTask):
    """Its own entry holds the last layer's outputs for each tile, and its features."""

    entry: Entry | None = None  # beside which `build` stores the blocks

    @classmethod
    def of(cls, plan: Plan, files: ModelFiles, texts: Entry, device: str) -> "EncoderTask":
        recipe, memory = plan.config.quantizer, tower_memory(plan.spec)
        return cls(
            files=files, spec=plan.spec, recipe=recipe, texts=texts, device=device, memory=memory
        )

    def depends_on(self, digest: FileDigest) -> object:
        formats = [repr(own.format) for own in tower_modules(self.spec, self.recipe).values()]
        settings = self.recipe.model_dump(include={"rotate", "activations", "kv_cache"})
        weights = [digest(file) for file in self.files.weight_files]
        return [weights, self.spec.as_key(), tile_keys(self.windows()), formats, settings]

    def items(self) -> dict[str, int]:
        return {VISION: self.tower.layers}

    def is_done(self, entry: Entry) -> bool:
        return entry.is_whole() and all(block.is_whole() for block in self.blocks(entry))

    def make(self, entry: Entry, meter: Meter) -> None:
        entry.discard()  # it is written last, and so vouches for the blocks
        Task.make(replace(self, entry=entry), entry, meter)

    def build(self, folder: Path, meter: Meter) -> None:
        import torch
        from safetensors.torch import save_file

        from qexport.model.decoder import with_weights
        from qexport.model.tower_blocks import tower_module, tower_weights
        from qexport.quantize.spool import Windows, write_windows
        from qexport.quantize.tower import TowerStream, pixel_encoding

        assert self.entry
        tower, checkpoint = self.tower, self.checkpoint(meter)
        tiles = read_tiles(self.texts.path, self.windows())
        stream, encoding = TowerStream(checkpoint, self.recipe, folder), pixel_encoding(tower)
        pixels = (torch.from_numpy(tower.tiling.pixels(tile)) for tile in tiles.values())
        states = Windows.spool(pixels, folder, checkpoint.device)
        step, last = meter.progress("image encoder", len(tower.blocks) - 1), tower.blocks[-1]
        with torch.no_grad():
            for number, own in enumerate(self.blocks(self.entry)):
                block, states = stream.convert(number, encoding, states)
                with own.writing() as place:
                    block.save(place)
                encoding = _output_encoding(block)
                step()
            weights = tower_weights(tower, last, checkpoint.tensor)
            projector = with_weights(tower_module(tower, last), weights)
            features = (projector(x)[0][0, 0].cpu() for x in states)
            save_file(dict(zip(map(str, tiles), features, strict=True)), folder / FEATURES_FILE)
        write_windows(folder / _STATES_FILE, states)
        (folder / _KEYS_FILE).write_text(json.dumps(list(tiles)))


@dataclass(frozen=True, kw_only=True)
class ProjectorTask(_TowerTask):
    encoder: Entry
    outliers: Entry  # the decoder's

    def depends_on(self, digest: FileDigest) -> object:
        blocks = [block.digest() for block in self.blocks(self.encoder)]
        return [
            self.encoder.group,
            self.encoder.digest(),
            blocks,
            self.outliers.group,
            self.outliers.digest(),
        ]

    def items(self) -> dict[str, int]:
        return {VISION: 1}

    def quantized(self, entry: Entry) -> QuantizedTower:
        blocks = [*self.blocks(self.encoder), entry]
        digest = digest_of([block.digest() for block in blocks])
        return QuantizedTower(tuple(block.path for block in blocks), digest)

    def build(self, folder: Path, meter: Meter) -> None:
        import torch

        from qexport.ir.block import QuantizedBlock, save_arrays
        from qexport.ir.simulate import Simulation
        from qexport.quantize.spool import Windows
        from qexport.quantize.tower import TowerStream
        from qexport.quantize.weights.outliers import Outliers
        from qexport.quantize.weights.rotation import Rotation

        tower, checkpoint = self.tower, self.checkpoint(meter)
        device, folders = checkpoint.device, [own.path for own in self.blocks(self.encoder)]
        keys = json.loads((self.encoder.path / _KEYS_FILE).read_text())
        lengths = [tower.rows] * len(keys)
        states = Windows.open(self.encoder.path / _STATES_FILE, lengths, tower.hidden_size, device)
        rotation = Rotation(checkpoint, self.recipe, Outliers.load(self.outliers.path, device))
        encoding = _output_encoding(QuantizedBlock.load(folders[-1], with_weights=False))
        with torch.no_grad():
            stream = TowerStream(checkpoint, self.recipe, folder)
            stream.convert(tower.blocks[-1], encoding, states, rotation)[0].save(folder)
            pixels = tower.tiling.pixels(read_tiles(self.texts.path, self.windows())[keys[-1]])
            x = torch.from_numpy(pixels).to(device)
            for place in (*folders, folder):
                (x,) = Simulation(QuantizedBlock.load(place), device)(x)
        save_arrays(folder / PROBE_FILE, {"pixels": pixels, "features": x[0].cpu().numpy()})
