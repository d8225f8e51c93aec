"""The per-layer loop: load a block's weights, round them, observe, convert, move on."""

import shutil
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.fx import GraphModule

from qexport.checkpoint.reader import Checkpoint
from qexport.config.presets import EFFORTS
from qexport.config.recipe import Recipe
from qexport.config.rules import Format, linear_modules
from qexport.execution.events import Meter
from qexport.ir.block import FIRST_INPUT, Array, Encoding, QuantizedBlock
from qexport.ir.simulate import embed
from qexport.ir.token_table import TokenTable
from qexport.kernels.matmul import FastLinears, Kernel, bf16_kernel, bf16_linear
from qexport.kernels.parallel import map_parts, map_windows
from qexport.model.decoder import float_head
from qexport.model.network import ADDED_FEATURES, BlockKind, BlockSpec, LayerKind
from qexport.model.spec import HEAD, ModelSpec
from qexport.model.sublayers.declarations import TOKEN_INPUT
from qexport.model.sublayers.experts import SIDE, Experts
from qexport.model.sublayers.modules import Weights
from qexport.model.vision_blocks import with_features
from qexport.quantize.adapters import no_adapter, take_adapters
from qexport.quantize.pt2e import graphs
from qexport.quantize.pt2e.graphs import ObservedBlock
from qexport.quantize.pt2e.observers import covering
from qexport.quantize.pt2e.quantizer import VISION_HEADROOM
from qexport.quantize.weights.fit import LayerFit, fit_after_norm, paired
from qexport.quantize.weights.outliers import Outliers
from qexport.quantize.weights.rotation import Rotation, mixes_keys, scales_channels
from qexport.quantize.weights.rounding import QuantParams, round_nearest_
from qexport.quantize.weights.single_pass import round_layer_
from qexport.runtime.activation_store import ActivationStore, write_windows
from qexport.runtime.context import ForwardContext
from qexport.runtime.inputs import calibrated_positions, side_inputs

# The hidden states between two blocks: the quantized model's and, for GPTQ, the float one's.
_QUANTIZED, _FLOAT = "quantized.f32", "float.f32"
_SHARED_KV = "shared_kv.safetensors"  # the keys and values that later layers read
# With GPTQ, how much of the quantized stream the observers see: the start of a window that opens
# with the chat template, and of one that does not.
_OBSERVED_WINDOWS, _OBSERVED_TOKENS = 2, 256
_PASSED_ON_TOKENS = 64
# The head can be a fifth of a model's work, all to learn one range, so it sees a sample of tokens.
_LOGIT_TOKENS = 1024

Graphs = dict[str | LayerKind, GraphModule]  # "embedding", "head", and each kind of layer


def export_blocks(spec: ModelSpec, recipe: Recipe) -> Graphs:
    """Export the blocks of a model with no dominant neurons, and with the cache that `recipe`
    expects.
    """
    ends: Graphs = {
        "embedding": graphs.export_embedding(spec),
        "head": graphs.export_head(spec, scales_channels(spec, recipe)),
    }
    return ends | export_layers(spec, recipe, spec.layer_kinds)


def export_layers(spec: ModelSpec, recipe: Recipe, kinds: Iterable[LayerKind]) -> Graphs:
    options = mixes_keys(recipe), scales_channels(spec, recipe)
    return {kind: graphs.export_block(spec, kind, *options) for kind in dict.fromkeys(kinds)}


def prepare_blocks(exported: Graphs, recipe: Recipe) -> Graphs:
    return {kind: graphs.prepare(graph, recipe) for kind, graph in exported.items()}


@dataclass(frozen=True)
class Converted:
    block: QuantizedBlock
    errors: Mapping[str, float]  # of rounding, by module
    adapters: Sequence[dict[str, Array]] = ()  # each switchable one's integers for the block
    write_tables: Callable[[Path], None] | None = None  # that are stored in the block's folder


class NetworkQuantizer(ABC):
    """Quantizes a network's blocks in order. Each reads its inputs from a folder and writes its
    outputs to another, and that pair of folders is all there is to resume from."""

    @abstractmethod
    def quantize(
        self, block: BlockSpec, earlier: Callable[[int], QuantizedBlock], before: Path, after: Path
    ) -> Converted:
        """Quantize a block. `earlier` gives a finished one by its index, without its weights.

        An embedding block reads nothing from `before`, and a head writes nothing to `after`.
        """


class LayerwiseQuantizer(NetworkQuantizer):
    """Quantizes a decoder, on windows of token ids."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: Recipe,
        outliers: Outliers,
        prepared: Graphs,
        windows: Sequence[Sequence[int]],
        meter: Meter,
    ) -> None:
        self.checkpoint, self.spec, self.prepared = checkpoint, checkpoint.spec, prepared
        self.windows, self.meter = windows, meter
        self.gptq, self._by_row = recipe.rounding == "gptq", recipe.embedding_by_row
        self._table_bits = recipe.embedding.bits
        self._paired_every = EFFORTS[recipe.effort].paired_every if self.gptq else 1
        self._quantized_windows = list(paired(windows, self._paired_every))
        self.rotation = Rotation(checkpoint, recipe, outliers)
        self._kinds = outliers.layer_kinds(self.spec)
        self.modules = linear_modules(self.spec, recipe)
        # With each switchable adapter applied, the quantized model has separate hidden states.
        self._forward_contexts: dict[str, list[ForwardContext]] = {}  # by stream, for each window
        self._adapted = [f"adapter-{n}.f32" for n in range(len(checkpoint.switchable))]

    def quantize(
        self, block: BlockSpec, earlier: Callable[[int], QuantizedBlock], before: Path, after: Path
    ) -> Converted:
        if block.kind is BlockKind.EMBEDDING:
            return self.embedding(after)
        previous = earlier(block.source)
        hidden = previous.encodings.get(FIRST_INPUT) or previous.encodings[previous.outputs[0]]
        if block.layer is None:
            return self.head(hidden, before)
        settled = {"hidden": hidden}
        for tensor in self.spec.layer_kinds[block.layer].tensors:
            if tensor.name == TOKEN_INPUT:
                settled[tensor.name] = earlier(0).encodings[tensor.name]
            elif tensor.kv_source_layer is not None:
                source = earlier((part := self.spec.layers[tensor.kv_source_layer]).index)
                settled[tensor.name] = source.encodings[
                    source.outputs[part.outputs.index(tensor.output)]
                ]
        return self.layer(block.layer, settled, before, after)

    def embedding(self, after: Path) -> Converted:
        slices = self.checkpoint.vocabulary_slices()
        device = self.checkpoint.device

        def rows(part: slice) -> tuple[Weights, dict[str, QuantParams]]:
            table = self.rotation.table(self.checkpoint.embedding(part))
            grids = {"embed_tokens": round_nearest_(table, Format(8))} if self._by_row else {}
            return {"embed_tokens.weight": table}, grids

        with self.meter.stage("calibrate"):
            observed = ObservedBlock(self.prepared["embedding"])
            # The range covers every token, whether the text has it or not.
            for part, rotated in zip(slices, map_parts(rows, slices, device), strict=True):
                observed.load(*rotated)
                observed(torch.arange(part.stop - part.start, device=device)[None])
        with self.meter.stage("convert"):
            block = observed.convert_slices(map_parts(rows, slices, device))
        with self.meter.stage("calibrate"):
            features = {key: self.rotation.hidden(x) for key, x in self.checkpoint.features.items()}
            looked_up = (
                with_features(torch.tensor(ids), partial(embed, block, device=device), features)
                for ids in self._quantized_windows
            )
            self._start_streams(after, looked_up)
            if self.gptq:
                floats = (self.checkpoint.embed(torch.tensor(ids)) for ids in self.windows)
                write_windows(after / _FLOAT, map_parts(self.rotation.hidden, floats, device))
            if features:  # they enter the first layer too, and can be 50 times the text's rows
                encoding = block.encodings[block.outputs[0]]
                reach = max(float(x[:, 0].abs().max()) for x in features.values()) * VISION_HEADROOM
                reach = max(reach, encoding.scale * encoding.top)
                block = block.with_encoding(FIRST_INPUT, covering(-reach, reach, 16))
            if self.spec.token_input_size:
                bound = self.checkpoint.token_table_bound()
                block = block.with_encoding(TOKEN_INPUT, covering(-bound, bound, 16))
                return Converted(block, {}, write_tables=partial(self._write_token_table, block))
        return Converted(block, {})

    def _write_token_table(self, embedding: QuantizedBlock, folder: Path) -> None:
        checkpoint, encoding = self.checkpoint, embedding.encodings[TOKEN_INPUT]
        slices = (checkpoint.token_table(s).cpu().numpy() for s in checkpoint.vocabulary_slices())
        TokenTable(folder, self.spec.token_table_width, encoding).write(slices, self._table_bits)

    def layer(
        self, layer: int, inputs: Mapping[str, Encoding], before: Path, after: Path
    ) -> Converted:
        """Quantize a decoder layer. `inputs` has the encodings that earlier blocks have settled."""
        with self.meter.stage("convert"):
            observed = ObservedBlock(self.prepared[self._kinds[layer]], inputs)
        with self.meter.stage("calibrate"):
            weights = self.rotation.layer(layer, self.checkpoint.layer(layer, with_switchable=True))
            adapters = take_adapters(self.spec, layer, weights, len(self._adapted))
            base = no_adapter(self.spec, layer, self.checkpoint.device)
            observed.load(base, {})
            self._load_forward_contexts(before)
            calibrate = self._round_with_gptq if self.gptq else self._round_to_nearest
            grids = calibrate(layer, weights, observed, before, after)
            self._observe_every_expert(layer, weights, observed, before)
            # The ranges must cover every switchable adapter too.
            for adapter, file in zip(adapters, self._adapted, strict=True):
                observed.load(adapter, {})
                self._observe(layer, observed, before, after, file)
            observed.load(base, {})
            self._save_forward_contexts(after)
        with self.meter.stage("convert"):
            block = observed.convert()
            integers = [
                {
                    name: block.encodings[name].quantize(x.cpu().numpy())
                    for name, x in adapter.items()
                }
                for adapter in adapters
            ]
            errors = {
                self.spec.module_name(layer, name): grid.error for name, grid in grids.items()
            }
            return Converted(block, errors, integers)

    def _round_to_nearest(
        self, layer: int, weights: Weights, observed: ObservedBlock, before: Path, after: Path
    ) -> dict[str, QuantParams]:
        """Round the linears, and let the observers watch the quantized stream pass."""
        formats, inputs = self._formats(layer), self._quantized(before)
        sides = partial(self._side_inputs, layer, self._forward_contexts[_QUANTIZED], 0)
        rotated = self.rotation.residual
        grids = round_layer_(self.spec, layer, weights, formats, inputs, sides, rotated)
        observed.load(weights, grids | _round_small_linears(weights, formats))
        self._observe(layer, observed, before, after, _QUANTIZED)
        return grids

    def _round_with_gptq(
        self, layer: int, weights: Weights, observed: ObservedBlock, before: Path, after: Path
    ) -> dict[str, QuantParams]:
        """Fit the linears to the float stream. The observers watch its pass, which is run anyway,
        and then a few quantized windows: rounding moves a range by far less than its headroom."""
        small, inputs = _round_small_linears(weights, self._formats(layer)), self._quantized(before)
        observed.load(weights, small)
        if layer in self.spec.kv_source_layers:  # both streams share the float one's KV cache
            fill_cache = partial(self._run, layer, observed, _FLOAT, bf16_kernel())
            deque(map_windows(fill_cache, self._float(before)), maxlen=0)
        forward_contexts, every = self._forward_contexts[_FLOAT], self._paired_every
        sides = partial(self._side_inputs, layer, forward_contexts)
        fit = LayerFit(self.spec, layer, weights, self._formats(layer), sides, every, after)
        float_outputs, outputs = fit.run(observed, self._float(before), inputs)
        write_windows(
            after / _FLOAT, map(partial(_with_added, layer), float_outputs, forward_contexts)
        )
        write_windows(
            after / _QUANTIZED,
            map(partial(_with_added, layer), outputs, paired(forward_contexts, every)),
        )
        observed.load(weights, small | fit.grids)
        for number, window in enumerate(islice(inputs, _OBSERVED_WINDOWS)):
            start = window[:, :, :_OBSERVED_TOKENS]
            with FastLinears(bf16_linear):
                observed(start, *sides(number * every, start))
        return fit.grids

    def _observe_every_expert(
        self, layer: int, weights: Weights, observed: ObservedBlock, before: Path
    ) -> None:
        """Shift a few tokens' routing from expert to expert, so that the ranges cover them all."""
        if not (experts := self._kinds[layer].find(Experts)):
            return
        start = next(iter(self._quantized(before)))[:, :, :_PASSED_ON_TOKENS]
        stream = _FLOAT if self.gptq else _QUANTIZED
        sides = self._side_inputs(layer, self._forward_contexts[stream], 0, start)
        router = {name: weights[name] for name in experts.router_tensors}
        for shift in range(experts.chosen, experts.count, experts.chosen):
            observed.load({name: x.roll(shift, 0) for name, x in router.items()}, {})
            observed(start, *sides)
        observed.load(router, {})

    def _observe(
        self, layer: int, observed: ObservedBlock, before: Path, after: Path, file: str
    ) -> None:
        """Take one stream through the layer, from its file in `before` to that in `after`."""
        run = partial(self._run, layer, observed, file, bf16_kernel())
        write_windows(after / file, map_windows(run, self._quantized(before, file)))

    def _run(
        self,
        layer: int,
        observed: ObservedBlock,
        file: str,
        kernel: Kernel,
        number: int,
        hidden: Tensor,
    ) -> Tensor:
        """Run the layer on one window of a stream. Its input and output are [1, 1, tokens, C]."""
        # The window's number among all, of which a quantized stream may have only some.
        window = number * (1 if file == _FLOAT else self._paired_every)
        sides = self._side_inputs(layer, self._forward_contexts[file], window, hidden)
        with FastLinears(kernel):
            output, *updates = observed(hidden, *sides)
        self._forward_contexts[file][window].keep(layer, updates)
        return output

    def _load_forward_contexts(self, folder: Path) -> None:
        streams = (_FLOAT if self.gptq else _QUANTIZED, *self._adapted)
        self._forward_contexts = {
            stream: [
                ForwardContext(self.checkpoint, ids, self.rotation.hidden) for ids in self.windows
            ]
            for stream in streams
        }
        if (folder / _SHARED_KV).exists():
            for key, tensor in load_file(folder / _SHARED_KV, str(self.checkpoint.device)).items():
                file, window, name = key.split("/")
                self._forward_contexts[file][int(window)].shared_kv[name] = tensor

    def _save_forward_contexts(self, folder: Path) -> None:
        shared = {
            f"{file}/{window}/{name}": tensor.cpu().contiguous()
            for file, forward_contexts in self._forward_contexts.items()
            for window, forward_context in enumerate(forward_contexts)
            for name, tensor in forward_context.shared_kv.items()
        }
        if shared:
            save_file(shared, folder / _SHARED_KV)

    def _formats(self, layer: int) -> dict[str, Format]:
        return {
            name: self.modules[self.spec.module_name(layer, name)].format
            for name in self._kinds[layer].linears
        }

    def convert_first_layer(self, scratch: Path) -> Converted:
        """Convert the first layer without the embedding's table, for a trial of the compiler."""
        before, after = scratch / "before", scratch / "after"
        before.mkdir()
        after.mkdir()
        hidden = self.rotation.hidden(self.checkpoint.embed(torch.tensor(self.windows[0])))
        self._start_streams(before, [hidden])
        reach = float(hidden.abs().max())
        return self.layer(0, {"hidden": covering(-reach, reach, 16)}, before, after)

    def head(self, hidden: Encoding, before: Path) -> Converted:
        with self.meter.stage("calibrate"):
            observed = ObservedBlock(self.prepared["head"], {"hidden": hidden})
            # The norm's observer sees every token, with a single row of the head behind it.
            observed.load(self.rotation.head(self.checkpoint.head(slice(0, 1))), {})
            every = max(sum(map(len, self._quantized_windows)) // _LOGIT_TOKENS, 1)
            samples = []
            streams = (self._quantized(before, file) for file in (_QUANTIZED, *self._adapted))
            for x in chain.from_iterable(streams):
                observed(x)
                samples.append(x[:, :, ::every].clone())
            sample = torch.cat(samples, 2)
            # Each slice waits as integers until the logits' encoding has seen them all.
            waiting: list[tuple[Tensor, QuantParams]] = []
            for weights, grid in self._rounded_head(before):
                observed.load(weights, {HEAD: grid})
                with FastLinears(bf16_linear):
                    observed(sample)
                blocks = weights[f"{HEAD}.weight"].view(*grid.scales.shape, -1)
                integers = (blocks / grid.scales[..., None]).round_()
                kind = torch.int16 if grid.format.bits == 16 else torch.int8
                waiting.append((integers.to(kind), grid))
        with self.meter.stage("convert"):
            block = observed.convert_slices(
                (
                    weights | {f"{HEAD}.weight": (q * grid.scales[..., None]).flatten(1)},
                    {HEAD: grid},
                )
                for q, grid in waiting
            )
        return Converted(block, {HEAD: sum(grid.error for _, grid in waiting) / len(waiting)})

    def _rounded_head(self, before: Path) -> Iterator[tuple[Weights, QuantParams]]:
        form, name, fit = self.modules[HEAD].format, f"{HEAD}.weight", None
        if self.gptq:
            norm = float_head(self.spec, self.rotation.head(self.checkpoint.head(slice(0, 1)))).norm
            streams = self._float(before), self._quantized(before)
            fit = fit_after_norm(norm, *streams, self._paired_every)
            fit.solved(form.block_size)  # once, before the slices go side by side

        def rounded(part: slice) -> tuple[Weights, QuantParams]:
            weights = self.rotation.head(self.checkpoint.head(part))
            if fit is None:
                return weights, round_nearest_(weights[name], form)
            weights[name], grid = fit.round(weights[name], form)
            return weights, grid

        return map_parts(rounded, self.checkpoint.vocabulary_slices(), self.checkpoint.device)

    def _float(self, folder: Path) -> ActivationStore:
        return self._open(folder / _FLOAT, self.windows)

    def _quantized(self, folder: Path, file: str = _QUANTIZED) -> ActivationStore:
        return self._open(folder / file, self._quantized_windows)

    def _start_streams(self, folder: Path, embedded: Iterable[Tensor]) -> None:
        """Start the quantized streams from each window's embeddings, [1, 1, tokens, C]."""
        write_windows(folder / _QUANTIZED, embedded)
        for file in self._adapted:
            shutil.copyfile(folder / _QUANTIZED, folder / file)

    def _open(self, file: Path, windows: Sequence[Sequence[int]]) -> ActivationStore:
        lengths = [len(window) for window in windows]
        return ActivationStore.open(file, lengths, self.spec.hidden_size, self.checkpoint.device)

    def _side_inputs(
        self, layer: int, forward_contexts: Sequence[ForwardContext], window: int, hidden: Tensor
    ) -> tuple[Tensor, ...]:
        """Make a layer's other inputs, for a window whose `hidden` is [1, 1, tokens, C]."""
        # Attention depends only on distances, but the keys' range depends on where they stand. So
        # windows start all over the model's positions, and one calibration fits every context.
        offset = int(window * 0.618034 % 1 * calibrated_positions(self.spec))
        given = forward_contexts[window].inputs(layer, 0, hidden.shape[2])
        return side_inputs(self.spec, layer, hidden, offset=offset, given=given)


def _with_added(layer: int, hidden: Tensor, forward_context: ForwardContext) -> Tensor:
    """Add any DeepStack features to a layer's output, which is [1, 1, tokens, C]."""
    added = forward_context.inputs(layer).get(ADDED_FEATURES)
    return hidden if added is None else hidden + added.to(hidden)


def _round_small_linears(weights: Weights, formats: Mapping[str, Format]) -> dict[str, QuantParams]:
    """Round those that a rotation may add. A side linear has at least its main one's bits."""
    small = {f"{name}.side": Format(max(form.bits, 8)) for name, form in formats.items()}
    return {
        name: round_nearest_(weights[f"{name}.weight"], form)
        for name, form in (small | dict.fromkeys(("mix", *SIDE), Format(8))).items()
        if f"{name}.weight" in weights
    }
