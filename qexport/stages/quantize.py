"""Export and prepare each distinct block once; then calibrate and convert a block at a time.

These four stages are one task, which resumes from its last finished block.
"""

import gc
import json
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qexport.cache.digests import digest_of
from qexport.cache.store import Entry
from qexport.checkpoint.source import ModelFiles
from qexport.config.presets import preset_with
from qexport.config.recipe import KvCache, Recipe, Rule
from qexport.execution.child import Child
from qexport.execution.events import Event, Meter, Stored
from qexport.execution.session import Pending, Session
from qexport.execution.task import BuildEntry, FileDigest, Job
from qexport.files import write_json
from qexport.genie.interface import Split, Variant
from qexport.host import PARENT_MEMORY
from qexport.model.network import DECODER, BlockKind, BlockSpec
from qexport.model.spec import ModelSpec
from qexport.plan import estimates
from qexport.plan.planner import Plan
from qexport.qnn.socs import Soc
from qexport.stages.blockwise import (
    ERRORS_FILE,
    BlockwiseTask,
    QuantizedNetwork,
    block_entry,
    save_block,
)
from qexport.stages.load import Loaded
from qexport.stages.scan import ScanTask
from qexport.stages.targets import Targets

if TYPE_CHECKING:
    from qexport.checkpoint.reader import Checkpoint
    from qexport.ir.block import QuantizedModel
    from qexport.quantize.layerwise import Graphs, LayerwiseQuantizer
    from qexport.quantize.weights.rotation import Rotation

_CHOICES_FILE = "choices.json"
_TRIAL_TOKENS = 32
# Weights times tokens, from which a calibration is long enough to be worth a trial compile first.
# Reading and converting a weight costs about as much as this many tokens.
_LONG_CALIBRATION, _TOKENS_OF_OVERHEAD = 5e12, 1000


@dataclass(frozen=True)
class Quantized(QuantizedNetwork):
    """The quantized decoder, with the other networks of its model."""

    files: ModelFiles  # of the float model
    spec: ModelSpec
    recipe: Recipe  # with the cache's width and the rules that calibration chose
    cache_kl: float | None  # that an 8-bit KV cache alone causes, if its width was left open
    outliers: Entry
    features: Entry | None  # of the calibration's images
    others: Mapping[str, QuantizedNetwork] = field(default_factory=dict)

    @property
    def networks(self) -> dict[str, QuantizedNetwork]:
        return {DECODER: self, **self.others}

    @property
    def whole_digest(self) -> str:
        return digest_of([network.digest for network in self.networks.values()])

    @property
    def all_folders(self) -> list[Path]:
        return [folder for network in self.networks.values() for folder in network.folders]

    def up_to(self, block: BlockSpec) -> "Quantized":
        """Give the decoder's blocks as far as this one, and no other network."""
        return replace(self, blocks=self.blocks[: block.index + 1], others={})

    @property
    def embedding(self) -> Entry:
        return block_entry(self.outliers, 0)

    def rotation(self, checkpoint: "Checkpoint") -> "Rotation":
        """Give the rotation from the checkpoint's basis to this model's."""
        from qexport.quantize.weights.outliers import Outliers
        from qexport.quantize.weights.rotation import Rotation

        return Rotation(
            checkpoint, self.recipe, Outliers.load(self.outliers.path, checkpoint.device)
        )

    def open(self, adapter: int | None = None) -> "QuantizedModel":
        others: Any = {name: network.folders for name, network in self.others.items()}
        return replace(
            super().open(), adapter=adapter, wait_for=lambda i: self.blocks[i].wait(), **others
        )

    def rounding_errors(self) -> dict[str, float]:
        """Read each module's rounding error."""
        blocks = (json.loads((folder / ERRORS_FILE).read_text()) for folder in self.folders)
        return {name: error for block in blocks for name, error in block.items()}


@dataclass(frozen=True, kw_only=True)
class TrialCompile(Job[None]):
    """Compiles one layer, to learn before a long calibration whether the compiler takes it."""

    stage = "plan"
    native: bool = True

    spec: ModelSpec
    soc: Soc
    variant: Variant
    log: Path
    folder: Path = Path()  # where the layer is saved

    def run(self, meter: Meter) -> None:
        from qexport.ir.block import QuantizedBlock
        from qexport.lower.split import lower_split
        from qexport.qnn.compiler import compile_binary

        with meter.stage(self.stage):
            folder, block = self.folder, QuantizedBlock.load(self.folder)
            split = Split(1, 1, self.spec.layers[:1])
            (name,) = lower_split(lambda _: block, self.spec, split, [self.variant], folder)
            compile_binary([folder / f"{name}.onnx"], self.soc, folder / "trial.bin")
        meter.count(self.stage, 1, cached=False)


@dataclass(frozen=True, kw_only=True)
class QuantizeTask(BlockwiseTask[Quantized | None]):
    """Quantizes the decoder. Its result entry has what is chosen before the first block: the
    outliers, the bands, the KV cache's width and the rules of mixed precision."""

    stage = "export"

    until: str = "convert"
    trial: TrialCompile | None = None
    scan: BuildEntry[float | None] | None = None  # run in this task's process, if it is missing

    def depends_on(self, digest: FileDigest) -> object:
        recipe = self.recipe.model_dump(exclude={"preset"})
        blocks = len(self.blocks)  # an embedding model has no LM head
        return [*self.model_and_text(digest), recipe, self.recipe.embedding_by_row, blocks]

    def items(self) -> dict[str, int]:
        distinct = len(set(self.spec.layer_kinds)) + len(self.spec.blocks) - len(self.spec.layers)
        layers = len(self.spec.layers)
        items = {"export": distinct, "prepare": distinct, "calibrate": layers, "convert": layers}
        return dict(list(items.items())[: {"export": 1, "prepare": 2}.get(self.until)])

    def result(self, entry: Entry) -> Quantized | None:
        """Give the quantized model, or None if `--until` stops the task short of one."""
        if "convert" not in self.items():
            return None
        blocks = tuple(block_entry(entry, block.index) for block in self.blocks)
        return Quantized(blocks, self.files, self.spec, *self._choices(entry), entry, self.features)

    def make(self, entry: Entry, meter: Meter) -> None:
        step = meter.progress("export", 1)
        with meter.stage("export"):
            import torch

            from qexport.quantize import layerwise
            from qexport.quantize.weights.outliers import Outliers

            checkpoint = self.checkpoint(meter)
            exported = layerwise.export_blocks(self.spec, self.recipe)
        meter.count("export", len(exported), cached=False)
        step()
        if "prepare" not in self.items():
            return
        with meter.stage("prepare"):
            prepared = layerwise.prepare_blocks(exported, self.recipe)
        meter.count("prepare", len(prepared), cached=False)
        if "calibrate" not in self.items():
            return

        gc.freeze()  # spares each block's collection the libraries' objects
        remaining = self.remaining_blocks(entry, resume=entry.is_whole())
        with torch.no_grad():
            if self.trial and self.spec.layers[0] in remaining:
                self._try_one_layer(self.trial, checkpoint, entry, meter, prepared)
            if self.scan and not entry.is_whole():
                self.scan.run(meter)
                with meter.stage("calibrate"), entry.writing() as folder:
                    self.build(folder, meter)
            recipe, outliers = self._choices(entry)[0], Outliers.load(entry.path, checkpoint.device)
            kinds = outliers.layer_kinds(self.spec)
            if recipe.kv_cache.width == self.recipe.kv_cache.width:
                kinds = [kind for kind in kinds if kind not in prepared]
            with meter.stage("calibrate"):
                exported = layerwise.export_layers(self.spec, recipe, kinds)
                prepared |= layerwise.prepare_blocks(exported, recipe)
            blocks = layerwise.LayerwiseQuantizer(
                checkpoint, recipe, outliers, prepared, self.windows(), meter
            )
            self._convert(entry, meter, blocks, remaining)

    def build(self, folder: Path, meter: Meter) -> None:
        """Make the choices, from a scan that has finished."""
        from qexport.kernels.parallel import reproducible
        from qexport.quantize.weights.bands import with_bands
        from qexport.quantize.weights.mixed import choose_rules
        from qexport.quantize.weights.outliers import Outliers
        from qexport.quantize.weights.rotation import Rotation

        assert self.scan
        cache_kl, rules = self.scan.task.result(self.scan.entry), []
        checkpoint = self.checkpoint(meter)
        outliers = Outliers.load(self.scan.entry.path, checkpoint.device)
        outliers = with_bands(outliers, checkpoint, self.recipe)
        if not self.recipe.activations.shrink_sink:
            outliers.compander = None
        outliers.save(folder)
        if self.recipe.average_bits:
            recipe = _with_cache_for(self.recipe, cache_kl)
            rotation = Rotation(checkpoint, recipe, outliers)
            with reproducible(False):  # a backward pass has no parts, and gives only a ranking
                rules = choose_rules(checkpoint, recipe, rotation, self.windows(), folder)
        choices = {"cache_kl": cache_kl, "rules": [rule.model_dump() for rule in rules]}
        write_json(folder / _CHOICES_FILE, choices)

    def _choices(self, entry: Entry) -> tuple[Recipe, float | None]:
        """Give the final recipe, and the KL from which its cache's width was chosen."""
        choices = json.loads((entry.path / _CHOICES_FILE).read_text())
        rules = self.recipe.rules + [Rule(**rule) for rule in choices["rules"]]
        recipe = _with_cache_for(self.recipe, choices["cache_kl"])
        return recipe.model_copy(update={"rules": rules}), choices["cache_kl"]

    def _convert(
        self,
        entry: Entry,
        meter: Meter,
        quantizer: "LayerwiseQuantizer",
        remaining: Sequence[BlockSpec],
    ) -> None:
        for stage in ("calibrate", "convert"):
            meter.count(stage, len(set(self.spec.layers) - set(remaining)), cached=True)
        step = meter.progress("calibrate", len(self.blocks), remaining[0].index)
        for block in remaining:
            self.quantize_block(entry, quantizer, block, meter)
            for stage in ("calibrate", "convert") if block.kind is BlockKind.LAYER else ():
                meter.count(stage, 1, cached=False)
            meter.send(Stored(block.index + 1))
            step()

    def _try_one_layer(
        self,
        trial: TrialCompile,
        checkpoint: "Checkpoint",
        entry: Entry,
        meter: Meter,
        prepared: "Graphs",
    ) -> None:
        from qexport.quantize.layerwise import LayerwiseQuantizer
        from qexport.quantize.weights.outliers import Outliers

        step = meter.progress("compile one block", 1)
        entry.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.path.parent) as scratch:
            with meter.stage("plan"):
                recipe = self.recipe.model_copy(update={"rounding": "nearest"})
                windows = [self.windows()[0][:_TRIAL_TOKENS]]
                quantizer = LayerwiseQuantizer(
                    checkpoint, recipe, Outliers(), prepared, windows, Meter()
                )
                save_block(quantizer.convert_first_layer(Path(scratch)), Path(scratch))
                del quantizer
            with closing(Child(trial.stage, trial.log)) as child:
                child.run(replace(trial, folder=Path(scratch)), meter.send)
        step()


def _with_cache_for(recipe: Recipe, cache_kl: float | None) -> Recipe:
    if cache_kl is None:
        return recipe
    limit = preset_with(recipe.weights.bits, recipe.weights.block_size).max_cache_kl
    return recipe.model_copy(update={"kv_cache": KvCache(bits=8 if cache_kl <= limit else 16)})


class Quantizing:
    """The decoder's running task, on whose first blocks other steps may start."""

    def __init__(self, session: Session, task: QuantizeTask) -> None:
        self._stored: list[Future[None]] = [Future() for _ in task.blocks]
        self._lock = threading.Lock()
        self.whole = session.start(task, self._on_event)
        for job in self.whole.jobs:
            job.add_done_callback(lambda _: self._on_event(Stored(len(task.blocks))))

    def _on_event(self, event: Event) -> None:
        with self._lock:
            for future in self._stored[: event.items] if isinstance(event, Stored) else ():
                if not future.done():
                    future.set_result(None)

    def once_stored(self, block: BlockSpec) -> Pending[Quantized | None]:
        """Give the model as soon as it has this block. Its later blocks may be missing."""

        def read() -> Quantized | None:
            return self.whole.result() if self.whole.is_done() else self.whole.read()

        return Pending([self._stored[block.index]] if self.whole.jobs else [], read)


def start_quantize(
    session: Session, plan: Plan, loaded: Loaded, targets: Targets, features: Entry | None
) -> Quantizing:
    """Quantize the decoder. `features` are an encoder's outputs for the calibration's inputs."""
    options, trial = session.options, _trial(session, plan, loaded, targets)
    shared: dict[str, Any] = {"device": options.device, "features": features}
    return Quantizing(
        session,
        QuantizeTask.of(
            plan,
            loaded,
            **shared,
            blocks=plan.spec.blocks,
            until=options.until,
            trial=trial,
            scan=session.job(ScanTask.of(plan, loaded, **shared)),
            memory=max(plan.quantize_memory, trial.memory if trial else 0),
        ),
    )


def whole_decoder(session: Session, quantizing: Quantizing) -> Pending[Quantized | None]:
    return quantizing.whole


def growing_decoder(
    session: Session, plan: Plan, quantizing: Quantizing
) -> Pending[Quantized | None]:
    """Give the decoder as soon as it has a block. Reading a later block waits for it."""
    return quantizing.once_stored(plan.spec.blocks[0])


def decoder_up_to(
    session: Session, quantizing: Quantizing, block: BlockSpec
) -> Pending[Quantized | None]:
    return quantizing.once_stored(block).then(lambda model: model and model.up_to(block))


def _is_long(plan: Plan, loaded: Loaded) -> bool:
    """Tell whether the calibration takes minutes."""
    passes = 4 if plan.config.quantizer.rounding == "gptq" else 1
    weights = sum(plan.sizes[block].parameters for block in plan.spec.layers)
    tokens = loaded.texts.calibration_tokens + _TOKENS_OF_OVERHEAD
    return weights * tokens * passes > _LONG_CALIBRATION


def _trial(session: Session, plan: Plan, loaded: Loaded, targets: Targets) -> TrialCompile | None:
    """Start a trial compile, unless it would not pay or would not fit the memory budget."""
    spec = plan.spec
    if not _is_long(plan, loaded) or not plan.backend.RUNS_HERE or session.stops_before("compile"):
        return None
    largest = max(plan.variants, key=lambda variant: (variant.tokens, variant.context))
    memory = estimates.trial_memory(spec, plan.sizes[spec.layers[0]], largest)
    if memory > session.options.memory - PARENT_MEMORY:
        return None
    # What the newest chip refuses, all would; an older one's refusal must not stop the others.
    newest = max((target.soc for target in targets), key=lambda soc: soc.htp_arch)
    return TrialCompile(spec=spec, soc=newest, variant=largest, log=session.log, memory=memory)
