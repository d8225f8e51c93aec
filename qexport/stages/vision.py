"""Quantize a vision encoder: its layers before the decoder, and its projectors after.

The decoder is calibrated on the encoder's features, and the projector must then write them in the
basis that the decoder has chosen.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from qexport.cache.digests import digest_of
from qexport.cache.store import Entry
from qexport.checkpoint.source import ModelFiles
from qexport.config.rules import vision_modules
from qexport.data.tiles import read_tiles
from qexport.execution.events import VISION, Meter
from qexport.execution.task import FileDigest, Task
from qexport.model.network import BlockSpec
from qexport.model.tiling import tile_keys
from qexport.model.vision import VisionSpec
from qexport.plan.planner import Plan
from qexport.plan.vision import vision_memory
from qexport.stages.blockwise import (
    QuantizedNetwork,
    block_entry,
    is_finished,
    outputs_entry,
    quantize_block,
    remaining_blocks,
)
from qexport.stages.scan import FEATURES_FILE, QUANTIZING_CODE, CalibrationTask

if TYPE_CHECKING:
    pass

_PROBE_FILE = "probe.safetensors"


@dataclass(frozen=True)
class QuantizedVision(QuantizedNetwork):
    probe: Path  # one tile's pixels, and the simulation's features for them


@dataclass(frozen=True, kw_only=True)
class _VisionTask(CalibrationTask[Entry]):
    """Stores each of its blocks as an entry beside its own, which is written last."""

    stage = VISION
    code_within = (*QUANTIZING_CODE, "stages.vision")

    entry: Entry | None = None  # while it is being made

    @property
    def vision(self) -> VisionSpec:
        assert self.spec.vision
        return self.spec.vision

    @property
    def tapped(self) -> set[int]:
        """Give the indices of the blocks whose outputs a projector reads."""
        return {projector.source for projector in self.vision.projectors}

    @property
    @abstractmethod
    def blocks(self) -> tuple[BlockSpec, ...]:
        """List the blocks that it makes."""

    def items(self) -> dict[str, int]:
        return {VISION: len(self.blocks)}

    def is_done(self, entry: Entry) -> bool:
        return entry.is_whole() and all(is_finished(entry, b, self.tapped) for b in self.blocks)

    def make(self, entry: Entry, meter: Meter) -> None:
        entry.discard()
        Task.make(replace(self, entry=entry), entry, meter)

    def result(self, entry: Entry) -> Entry:
        return entry


@dataclass(frozen=True, kw_only=True)
class EncoderTask(_VisionTask):
    """Quantizes the stem and the layers. Its own entry holds each tile's features."""

    @classmethod
    def of(cls, plan: Plan, files: ModelFiles, texts: Entry, device: str) -> "EncoderTask":
        recipe, memory = plan.config.quantizer, vision_memory(plan.spec)
        return cls(
            files=files, spec=plan.spec, recipe=recipe, texts=texts, device=device, memory=memory
        )

    @property
    def blocks(self) -> tuple[BlockSpec, ...]:
        return self.vision.blocks[: self.vision.projectors[0].index]

    def depends_on(self, digest: FileDigest) -> object:
        formats = [module.format for module in vision_modules(self.spec, self.recipe).values()]
        settings = self.recipe.model_dump(include={"rotate", "activations", "kv_cache"})
        if any(form.bits == 4 for form in formats):
            settings["rounding"] = self.recipe.rounding
        weights = [digest(file) for file in self.files.weight_files]
        return [weights, self.spec.as_key(), tile_keys(self.windows()), repr(formats), settings]

    def build(self, folder: Path, meter: Meter) -> None:
        import torch
        from safetensors.torch import save_file

        from qexport.quantize.vision import VisionQuantizer
        from qexport.runtime.vision import float_vision_block

        assert self.entry
        checkpoint, tiles = self.checkpoint(meter), read_tiles(self.texts.path, self.windows())
        quantizer, features = VisionQuantizer(checkpoint, self.recipe, tiles), []
        remaining = remaining_blocks(self.entry, self.blocks, self.tapped)
        step = meter.progress("image encoder", len(self.blocks), len(self.blocks) - len(remaining))
        with torch.no_grad():
            for block in remaining:
                quantize_block(self.entry, quantizer, block, Meter(), self.tapped)
                step()
            for block in self.vision.projectors:
                projector = float_vision_block(self.vision, checkpoint.tensor, block.index)
                inputs = quantizer.activations(outputs_entry(self.entry, block.source).path)
                features.append([projector(x)[0][0, 0].cpu() for x in inputs])
        by_tile = zip(map(str, tiles), *features, strict=True)
        save_file({key: torch.stack(rows, 1) for key, *rows in by_tile}, folder / FEATURES_FILE)


@dataclass(frozen=True, kw_only=True)
class ProjectorTask(_VisionTask):
    """Quantizes the projectors. Its own entry holds the probe that verifies the binary."""

    encoder: Entry
    outliers: Entry  # the decoder's

    @property
    def blocks(self) -> tuple[BlockSpec, ...]:
        return self.vision.projectors

    def depends_on(self, digest: FileDigest) -> object:
        blocks = [block_entry(self.encoder, index) for index in range(self.blocks[0].index)]
        return [[entry.group, entry.digest()] for entry in (self.encoder, self.outliers, *blocks)]

    def quantized(self, entry: Entry) -> QuantizedVision:
        blocks = [
            block_entry(entry if block in self.blocks else self.encoder, block.index)
            for block in self.vision.blocks
        ]
        digest = digest_of([block.digest() for block in blocks])
        return QuantizedVision(tuple(b.path for b in blocks), digest, entry.path / _PROBE_FILE)

    def build(self, folder: Path, meter: Meter) -> None:
        import torch

        from qexport.ir.block import QuantizedBlock, save_arrays
        from qexport.ir.simulate import Simulation
        from qexport.quantize.vision import VisionQuantizer
        from qexport.quantize.weights.outliers import Outliers
        from qexport.quantize.weights.rotation import Rotation
        from qexport.runtime.vision import encode_pixels

        assert self.entry
        checkpoint, tiles = self.checkpoint(meter), read_tiles(self.texts.path, self.windows())
        device = checkpoint.device
        rotation = Rotation(checkpoint, self.recipe, Outliers.load(self.outliers.path, device))
        quantizer = VisionQuantizer(checkpoint, self.recipe, tiles, rotation)
        with torch.no_grad():
            for block in self.blocks:
                quantize_block(self.entry, quantizer, block, Meter(), self.tapped, self.encoder)
            folders = self.quantized(self.entry).folders
            pixels = self.vision.tiling.pixels(next(iter(tiles.values())))
            (features,) = encode_pixels(
                self.vision,
                lambda index: Simulation(QuantizedBlock.load(folders[index]), device),
                [torch.from_numpy(pixels).to(device)],
            )
        save_arrays(folder / _PROBE_FILE, {"pixels": pixels, "features": features.cpu().numpy()})
