"""Quantize an embedding model: an encoder here, or a decoder's layers as any decoder's are."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qexport.cache.store import Entry
from qexport.config.recipe import Recipe
from qexport.data.prepared import CALIBRATION_FILE
from qexport.execution.events import Meter
from qexport.execution.session import Pending, Session
from qexport.execution.task import FileDigest, Task
from qexport.model.embedder import EmbedderSpec, EncoderSpec
from qexport.model.spec import HEAD
from qexport.plan.embedder import EmbedderPlan
from qexport.stages.blockwise import BlockStore, QuantizedNetwork, block_entry, save_block
from qexport.stages.embedder.load import EmbedderFiles, LoadedEmbedder
from qexport.stages.quantize import Quantized, QuantizeTask
from qexport.stages.scan import ScanTask

if TYPE_CHECKING:
    from qexport.ir.block import QuantizedBlock
    from qexport.model.sublayers.modules import Weights

_PROBE_FILE = "probe.safetensors"
_PADDING = 1 / 4  # of the graph's rows, in the probe


@dataclass(frozen=True)
class QuantizedEmbedder(QuantizedNetwork):
    spec: EmbedderSpec
    files: EmbedderFiles
    decoder: Quantized | None  # if the body is one

    def last_norm(self) -> "Weights":
        """Read the body's last norm in the pooler's form."""
        import torch

        from qexport.checkpoint.encoder import EncoderCheckpoint
        from qexport.checkpoint.reader import open_checkpoint

        body, size = self.spec.body, self.spec.hidden_size
        if isinstance(body, EncoderSpec):
            gain, bias = EncoderCheckpoint(body, self.files.body.shards).norm(2 * body.depth)
            return {
                "norm.weight": torch.ones(size),
                "steps.gain.weight": gain,
                "steps.offset.bias": bias,
            }
        assert self.decoder
        checkpoint = open_checkpoint(self.files.body, body, "cpu")
        weights = {"norm.weight": checkpoint.head(slice(1))["norm.weight"]}
        weights = self.decoder.rotation(checkpoint).head(
            weights | {f"{HEAD}.weight": torch.eye(size)}
        )
        weights["steps.restore.weight"] = weights.pop(f"{HEAD}.weight")
        return weights

    def exact_linears(self, layer: int, block: "QuantizedBlock") -> "Weights":
        """Read a layer's linears as they were before they were rounded."""
        import torch

        from qexport.checkpoint.encoder import EncoderCheckpoint
        from qexport.checkpoint.reader import open_checkpoint
        from qexport.ir.simulate import dequantize
        from qexport.quantize.embedder import scale_channels

        body, kind = self.spec.body, self.spec.layer_kinds[layer]
        if isinstance(body, EncoderSpec):
            weights = EncoderCheckpoint(body, self.files.body.shards).layer(layer)
            for sublayer in kind.sublayers:
                name = f"{sublayer.norm}.weight"
                gains = dequantize(block.weights[name], block.encodings[name], torch.device("cpu"))
                scale_channels(weights, sublayer, gains)
        else:
            assert self.decoder
            checkpoint = open_checkpoint(self.files.body, body, "cpu")
            weights = self.decoder.rotation(checkpoint).layer(layer, checkpoint.layer(layer))
        return {f"{name}.weight": weights[f"{name}.weight"] for name in kind.linears}


@dataclass(frozen=True, kw_only=True)
class _EmbedderTask(Task[QuantizedEmbedder]):
    stage = "calibrate"
    packages = ("torch", "torchao", "numpy")
    runs_windows = True

    spec: EmbedderSpec
    files: EmbedderFiles
    recipe: Recipe
    texts: Entry

    def input_files(self) -> list[Path]:
        return self.files.weight_files

    def depends_on(self, digest: FileDigest) -> object:
        model = [list(map(digest, self.files.weight_files)), self.spec.as_key()]
        recipe = self.recipe.model_dump(exclude={"preset"})
        return [model, recipe, self.texts.checksums()[CALIBRATION_FILE]]

    def windows(self) -> list[list[int]]:
        return list(json.loads((self.texts.path / CALIBRATION_FILE).read_text()))

    def _write_pooler(self, body: QuantizedEmbedder, folder: Path) -> None:
        """Quantize the pooler, and simulate a text with which to verify the binary."""
        import numpy as np

        from qexport.ir.block import QuantizedBlock, save_arrays
        from qexport.quantize.embedder import pooler_weights, quantize_pooler
        from qexport.runtime.embedder import SimulatedEmbedder

        spec, texts = self.spec, self.windows()
        model = SimulatedEmbedder(spec, [*body.folders, folder])
        last = QuantizedBlock.load(body.folders[-1], with_weights=False)
        weights = pooler_weights(spec, body.last_norm(), self.files.read_dense())
        hidden = last.encodings[last.outputs[0]], model.last_hidden(texts[: 1 + len(texts) // 2])
        save_block(quantize_pooler(spec, self.recipe, weights, *hidden), folder)

        padding = int(_PADDING * spec.length)
        ids = [*texts[0][: spec.length - padding - 1], texts[0][-1]]
        rows = {"input_ids": ids, "position_ids": range(len(ids)), "attention_mask": [1] * len(ids)}
        rows["token_type_ids"] = [0] * len(ids)
        probe = {f"0.{n}": np.pad(list(v), (spec.length - len(ids), 0)) for n, v in rows.items()}
        probe[f"{spec.blocks[-1].index}.hidden"] = model([ids]).numpy()
        save_arrays(folder / _PROBE_FILE, probe)

    def _whole(self, body: QuantizedEmbedder, entry: Entry) -> QuantizedEmbedder:
        return replace(body, blocks=(*body.blocks, entry), probe=entry.path / _PROBE_FILE)


@dataclass(frozen=True, kw_only=True)
class TextEncoderTask(BlockStore, _EmbedderTask):
    """Quantizes an encoder. Its result entry is the pooler, and is written last."""

    def items(self) -> dict[str, int]:
        return {"calibrate": len(self.spec.layers)}

    def is_done(self, entry: Entry) -> bool:
        return entry.is_whole() and self.has_all_blocks(entry)

    def _body(self, entry: Entry) -> QuantizedEmbedder:
        blocks = tuple(block_entry(entry, block.index) for block in self.blocks)
        return QuantizedEmbedder(blocks, self.spec, self.files, None)

    def make(self, entry: Entry, meter: Meter) -> None:
        entry.discard()
        with meter.stage("export"):
            import torch

            from qexport.checkpoint.encoder import EncoderCheckpoint
            from qexport.kernels.parallel import reproducible
            from qexport.quantize.embedder import EncoderQuantizer

            assert isinstance(self.spec.body, EncoderSpec)
            checkpoint = EncoderCheckpoint(self.spec.body, self.files.body.shards)
            quantizer = EncoderQuantizer(self.spec, checkpoint, self.recipe, self.windows())
        meter.count("export", 1, cached=False)
        remaining = self.remaining_blocks(entry)
        step = meter.progress("calibrate", len(self.blocks), len(self.blocks) - len(remaining))
        with torch.no_grad(), reproducible(), meter.stage("calibrate"):
            for block in remaining:
                self.quantize_block(entry, quantizer, block, Meter())
                step()
            with entry.writing() as folder:
                self._write_pooler(self._body(entry), folder)
        self.count(meter, cached=False)

    def build(self, folder: Path, meter: Meter) -> None:
        raise AssertionError("`make` writes this task's entries")

    def result(self, entry: Entry) -> QuantizedEmbedder:
        return self._whole(self._body(entry), entry)


@dataclass(frozen=True, kw_only=True)
class PoolerTask(_EmbedderTask):
    """Quantizes the pooler of a decoder whose layers are quantized."""

    body: QuantizedEmbedder

    def depends_on(self, digest: FileDigest) -> object:
        return [super().depends_on(digest), self.body.digest]

    def items(self) -> dict[str, int]:
        return {}

    def build(self, folder: Path, meter: Meter) -> None:
        import torch

        from qexport.kernels.parallel import reproducible

        with torch.no_grad(), reproducible():
            self._write_pooler(self.body, folder)

    def result(self, entry: Entry) -> QuantizedEmbedder:
        return self._whole(self.body, entry)


def quantize(
    session: Session, plan: EmbedderPlan, loaded: LoadedEmbedder
) -> Pending[QuantizedEmbedder]:
    spec, memory = plan.spec, plan.encoder.quantize_memory
    shared: dict[str, Any] = {"recipe": plan.config.quantizer, "texts": loaded.entry}
    whole: dict[str, Any] = shared | {"spec": spec, "files": loaded.files, "memory": memory}
    if isinstance(spec.body, EncoderSpec):
        return session.start(TextEncoderTask(**whole, blocks=spec.blocks[:-1]))
    shared |= {"spec": spec.body, "files": loaded.files.body, "device": session.options.device}
    scan = session.job(ScanTask(**shared))
    decoder = session.ensure(
        QuantizeTask(**shared, blocks=spec.blocks[:-1], scan=scan, memory=memory)
    )
    assert decoder
    body = QuantizedEmbedder(decoder.blocks, spec, loaded.files, decoder)
    return session.start(PoolerTask(**whole, body=body))
