"""The per-layer loop: load a block's weights, round them, observe, convert, move on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.fx import GraphModule

from qexport.config.rules import Format, linear_modules
from qexport.config.schema import Recipe
from qexport.execution.events import Meter
from qexport.ir.block import Encoding, QuantizedBlock
from qexport.model.checkpoint import Checkpoint
from qexport.model.decoder import Weights, float_head
from qexport.model.inputs import side_inputs
from qexport.model.spec import HEAD, LINEARS, ModelSpec, module_name
from qexport.quantize.parallel import map_windows
from qexport.quantize.pt2e import graphs
from qexport.quantize.pt2e.graphs import ObservedBlock
from qexport.quantize.pt2e.observers import covering
from qexport.quantize.spool import Windows, write_windows
from qexport.quantize.weights.balance import balance_keys
from qexport.quantize.weights.fit import LayerFit, fit_after_norm
from qexport.quantize.weights.rotation import Rotation
from qexport.quantize.weights.rounding import Grid, round_nearest_

# The hidden states between two blocks: that of the rounded model and, for GPTQ, the float one's.
_ROUNDED, _EXACT = "rounded.f32", "exact.f32"
_POSITIONS = 32_768
# The head can be a fifth of a model's work, all to learn one range, so it sees a sample of tokens.
_FEWEST_LOGIT_TOKENS, _SPARSEST_LOGITS = 2048, 4

Graphs = dict[str | int | None, GraphModule]  # "embedding", "head", and each RoPE a layer can have


def export_blocks(spec: ModelSpec, recipe: Recipe) -> Graphs:
    exported: Graphs = {
        "embedding": graphs.export_embedding(spec),
        "head": graphs.export_head(spec),
    }
    for rope in dict.fromkeys(spec.layer_ropes):
        exported[rope] = graphs.export_block(spec, rope, Rotation(spec, recipe).keys)
    return exported


def prepare_blocks(exported: Graphs, recipe: Recipe) -> Graphs:
    return {kind: graphs.prepare(graph, recipe) for kind, graph in exported.items()}


@dataclass(frozen=True)
class Converted:
    block: QuantizedBlock
    errors: Mapping[str, float]  # of rounding, by module


class Stream:
    """Quantizes blocks in order. Each reads its inputs from a folder and writes its outputs to
    another, and that pair of folders is all there is to resume from."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: Recipe,
        prepared: Graphs,
        windows: Sequence[Sequence[int]],
        meter: Meter,
    ) -> None:
        self.checkpoint, self.spec, self.prepared = checkpoint, checkpoint.spec, prepared
        self.windows, self.meter = windows, meter
        self.gptq = recipe.rounding == "gptq"
        self.rotation = Rotation(self.spec, recipe)
        self.modules = linear_modules(self.spec, recipe)

    def embedding(self, after: Path) -> Converted:
        slices = self.checkpoint.vocabulary_slices()
        first_row = torch.zeros(1, 1, dtype=torch.int32, device=self.checkpoint.device)

        def rows(part: slice) -> Weights:
            return {"embed_tokens.weight": self.rotation.hidden(self.checkpoint.embedding(part))}

        with self.meter.stage("calibrate"):
            observed = ObservedBlock(self.prepared["embedding"])
            for part in slices:
                observed.load(rows(part), {})
                observed(first_row)  # the table's observer sees the whole slice
        with self.meter.stage("convert"):
            block = observed.convert_slices((rows(part), {}) for part in slices)
        with self.meter.stage("calibrate"):
            table = block.weights["embed_tokens.weight"].data
            encoding = block.encodings["embed_tokens.weight"]
            looked_up = (encoding.dequantize(table[list(window)]) for window in self.windows)
            write_windows(after / _ROUNDED, map(torch.from_numpy, looked_up))
            if self.gptq:
                exact = (self.checkpoint.embed(torch.tensor(window)) for window in self.windows)
                write_windows(after / _EXACT, map(self.rotation.hidden, exact))
        return Converted(block, {})

    def layer(self, layer: int, hidden: Encoding, before: Path, after: Path) -> Converted:
        spec = self.spec
        with self.meter.stage("convert"):
            observed = ObservedBlock(self.prepared[spec.layer_ropes[layer]], hidden)
        with self.meter.stage("calibrate"):
            rounded, sides = self._open(before / _ROUNDED), partial(self._side_inputs, layer)
            weights = self.rotation.layer(self.checkpoint.layer(layer))
            if self.rotation.keys:
                balance_keys(spec, layer, weights, next(iter(rounded)))
            formats = {name: self.modules[module_name(layer, name)].format for name in LINEARS}
            if self.gptq:
                fit = LayerFit(spec, layer, weights, formats, sides, after)
                grids, exact = fit.run(self._open(before / _EXACT), rounded)
                write_windows(after / _EXACT, exact)
            else:
                grids = {n: round_nearest_(weights[f"{n}.weight"], formats[n]) for n in LINEARS}
            errors = {module_name(layer, name): grid.error for name, grid in grids.items()}
            if self.rotation.keys:
                grids["mix"] = round_nearest_(weights["mix.weight"], Format(8))
            observed.load(weights, grids)
            outputs = map_windows(lambda n, x: observed(x, *sides(n, x))[0], rounded)
            write_windows(after / _ROUNDED, outputs)
        with self.meter.stage("convert"):
            return Converted(observed.convert(), errors)

    def lone_layer(self, scratch: Path) -> Converted:
        """The first layer without the embedding's table, for a trial of the compiler."""
        before, after = scratch / "before", scratch / "after"
        before.mkdir()
        after.mkdir()
        hidden = self.rotation.hidden(self.checkpoint.embed(torch.tensor(self.windows[0])))
        write_windows(before / _ROUNDED, [hidden])
        reach = float(hidden.abs().max())
        return self.layer(0, covering(-reach, reach, 16), before, after)

    def head(self, hidden: Encoding, before: Path) -> Converted:
        with self.meter.stage("calibrate"):
            observed, rounded = (
                ObservedBlock(self.prepared["head"], hidden),
                self._open(before / _ROUNDED),
            )
            # Each slice waits as bytes until the logits' encoding has seen them all.
            waiting: list[tuple[Tensor, Grid]] = []
            tokens = sum(map(len, self.windows))
            every = min(max(tokens // _FEWEST_LOGIT_TOKENS, 1), _SPARSEST_LOGITS)
            for weights, grid in self._rounded_head(before):
                observed.load(weights, {HEAD: grid})
                for x in rounded:  # with the first slice, the norm's observer sees every token
                    observed(x[:, :, ::every] if waiting else x)
                blocks = weights[f"{HEAD}.weight"].view(*grid.scales.shape, -1)
                waiting.append(((blocks / grid.scales[..., None]).round_().to(torch.int8), grid))
        with self.meter.stage("convert"):
            block = observed.convert_slices(
                (
                    weights | {f"{HEAD}.weight": (q * grid.scales[..., None]).flatten(1)},
                    {HEAD: grid},
                )
                for q, grid in waiting
            )
        return Converted(block, {HEAD: sum(grid.error for _, grid in waiting) / len(waiting)})

    def _rounded_head(self, before: Path) -> Iterator[tuple[Weights, Grid]]:
        form, name, fit = self.modules[HEAD].format, f"{HEAD}.weight", None
        for part in self.checkpoint.vocabulary_slices():
            weights = self.rotation.head(self.checkpoint.head(part))
            if not self.gptq:
                yield weights, round_nearest_(weights[name], form)
                continue
            if fit is None:
                streams = self._open(before / _ROUNDED), self._open(before / _EXACT)
                fit = fit_after_norm(float_head(self.spec, weights).norm, *streams)
            weights[name], grid = fit.round(weights[name], form)
            yield weights, grid

    def _open(self, file: Path) -> Windows:
        lengths = [len(window) for window in self.windows]
        return Windows.open(file, lengths, self.spec.hidden_size, self.checkpoint.device)

    def _side_inputs(self, layer: int, window: int, hidden: Tensor) -> tuple[Tensor, ...]:
        # Attention depends only on distances, but the keys' range depends on where they stand. So
        # windows start all over the model's positions, and one calibration fits every context.
        span = min(self.spec.max_position_embeddings, _POSITIONS)
        return side_inputs(self.spec, layer, hidden, offset=int(window * 0.618034 % 1 * span))
