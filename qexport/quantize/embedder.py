"""Quantizes a text encoder a block at a time, and the pooler of any embedding model.

A post-norm stream cannot be rotated, since each norm's gain acts on the residual too. So its
outlier channels are measured on the calibration's texts, and balanced against the weights that read
them (SmoothQuant, Xiao et al., 2023). What rounding adds to a linear's mean output is taken out of
its bias (Nagel et al., 2019).
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.fx import GraphModule

from qexport.checkpoint.encoder import EncoderCheckpoint
from qexport.config.recipe import Recipe
from qexport.config.rules import Format, embedder_modules
from qexport.ir.block import Encoding, QuantizedBlock
from qexport.kernels.matmul import FastLinears, linear
from qexport.kernels.parallel import map_parts
from qexport.model.decoder import float_block
from qexport.model.embedder import EmbedderSpec
from qexport.model.embedder_blocks import EncoderStem, Pooler
from qexport.model.network import BlockKind, BlockSpec
from qexport.model.sublayers.declarations import Axis, Carry, Sublayer, TensorSpec
from qexport.model.sublayers.modules import Weights
from qexport.quantize.layerwise import Converted, NetworkQuantizer
from qexport.quantize.pt2e import graphs
from qexport.quantize.pt2e.encoder_quantizer import EncoderHtpQuantizer
from qexport.quantize.weights.gptq import Hessian, round_gptq
from qexport.quantize.weights.rounding import QuantParams, round_nearest_
from qexport.runtime.activation_store import ActivationStore, write_windows
from qexport.runtime.embedder import TextBatch, batches

_ACTIVATIONS_FILE = "quantized.f32"
_SHARES = TensorSpec("shares", (1, 1, 2, Axis.TOKENS), Carry.STEP, "", "", (1 / 65536, 0))
_MOST_GAIN = 8.0  # by which a channel is scaled up or down


def scale_channels(weights: Weights, sublayer: Sublayer, gains: Tensor) -> None:
    """Multiply the output of a sublayer's norm by `gains`, [C], and divide all that reads it."""
    weights[f"{sublayer.norm}.weight"] *= gains
    for name in (sublayer.residual_gain, *sublayer.input_projections):
        weights[f"{name}.weight"] /= gains


class EncoderQuantizer(NetworkQuantizer):
    """Quantizes an encoder's tables and layers."""

    def __init__(
        self,
        spec: EmbedderSpec,
        checkpoint: EncoderCheckpoint,
        recipe: Recipe,
        texts: Sequence[Sequence[int]],
    ) -> None:
        self._spec, self._checkpoint, self._recipe = spec, checkpoint, recipe
        self._batches, self._modules = batches(spec, texts), embedder_modules(spec, recipe)[0]
        self._prepared = self._prepare(graphs.export_block(spec, spec.layer_kinds[0]))

    def _prepare(self, exported: GraphModule) -> GraphModule:
        return graphs.prepare(exported, self._recipe, EncoderHtpQuantizer)

    def quantize(
        self, block: BlockSpec, earlier: Callable[[int], QuantizedBlock], before: Path, after: Path
    ) -> Converted:
        if block.kind is BlockKind.EMBEDDING:
            return self._stem(after)
        assert block.layer is not None
        lengths, cpu = [len(batch.ids) for batch in self._batches], torch.device("cpu")
        stored = ActivationStore.open(
            before / _ACTIVATIONS_FILE, lengths, self._spec.hidden_size, cpu
        )
        inputs = [
            (x, *batch.layer_inputs(block.layer, x))
            for x, batch in zip(stored, self._batches, strict=True)
        ]
        weights, source = self._checkpoint.layer(block.layer), earlier(block.source)
        grids = self._round(block.layer, weights, self._linear_inputs(block.layer, weights, inputs))
        observed = graphs.ObservedBlock(
            self._prepared, {"hidden": source.encodings[source.outputs[0]]}
        )
        observed.load(weights, grids)
        outputs = map_parts(lambda each: observed(*each)[0], inputs, cpu)
        write_windows(after / _ACTIVATIONS_FILE, outputs)
        name = self._checkpoint.spec.module_name
        errors = {name(block.layer, linear): grid.error for linear, grid in grids.items()}
        return Converted(observed.convert(), errors)

    def _stem(self, after: Path) -> Converted:
        spec = self._spec
        with torch.device("meta"):
            examples = [torch.empty(1, 3, dtype=torch.int32) for _ in range(2)]
            observed = graphs.ObservedBlock(
                self._prepare(graphs.export(EncoderStem(spec), examples))
            )
        observed.load(self._checkpoint.stem(spec.length), {})
        # The range covers every token, whether the texts have it or not.
        for ids in torch.arange(spec.vocab_size).split(1 << 14):
            observed(ids[None], ids[None] % spec.length)
        outputs = (observed(batch.ids[None], batch.positions[None])[0] for batch in self._batches)
        write_windows(after / _ACTIVATIONS_FILE, outputs)
        return Converted(observed.convert(), {})

    def _linear_inputs(
        self, layer: int, weights: Weights, inputs: Sequence[Sequence[Tensor]]
    ) -> dict[str, Tensor]:
        """Collect the inputs of each linear of the float layer, [tokens, inputs]."""
        block, kind = float_block(self._spec, layer, weights), self._spec.layer_kinds[layer]
        recorded = {name: weights[f"{name}.weight"] for name in kind.linears}

        def record(arguments: Sequence[Tensor]) -> dict[str, Tensor]:
            with (mode := FastLinears(linear, recorded)):
                block(*arguments)
            return mode.inputs

        found = list(map_parts(record, inputs, torch.device("cpu")))
        return {name: torch.cat([each[name][0, 0] for each in found]) for name in recorded}

    def _round(
        self, layer: int, weights: Weights, inputs: dict[str, Tensor]
    ) -> dict[str, QuantParams]:
        """Balance the outlier channels, and round the linears in place."""
        kind, grids = self._spec.layer_kinds[layer], {}
        for sublayer in kind.sublayers if self._recipe.rotate else ():
            readers = sublayer.input_projections
            columns = torch.cat([_unit_rows(weights[f"{name}.weight"]) for name in readers])
            gains = (columns.norm(dim=0) / inputs[readers[0]].std(0).clamp(min=1e-6)).sqrt()
            gains = (gains / gains.median()).nan_to_num(1).clamp(1 / _MOST_GAIN, _MOST_GAIN)
            scale_channels(weights, sublayer, gains)
            inputs |= dict.fromkeys(readers, inputs[readers[0]] * gains)
        shifts, exact_output = {}, weights["o_proj.weight"].clone()
        for name in kind.linears:
            form = self._modules[self._checkpoint.spec.module_name(layer, name)].format
            weight, mean = weights[f"{name}.weight"], inputs[name].mean(0)
            exact = weight @ mean
            if self._recipe.rounding == "gptq":
                centred = inputs[name] - mean
                hessian = Hessian.factor(centred.T @ centred, len(centred), form.block_size)
                weight[:], grids[name] = round_gptq(weight, hessian, form)
            else:
                grids[name] = round_nearest_(weight, form)
            shifts[name] = exact - weight @ mean
        shifts["o_proj"] += exact_output @ shifts["v_proj"]
        for name in kind.linears.keys() - {"k_proj", "v_proj"}:
            weights[f"{name}.bias"] += shifts[name]
        return grids


def _unit_rows(weight: Tensor) -> Tensor:
    return weight / weight.square().mean(1, keepdim=True).sqrt().clamp(min=1e-12)


def pooler_weights(
    spec: EmbedderSpec, last_norm: Weights, dense: Sequence[Mapping[str, Tensor]]
) -> Weights:
    """Add the weights of the dense layers and of the normalization to those of the last norm."""
    weights = dict(last_norm)
    for number, (layer, stored) in enumerate(zip(spec.pooling.dense, dense, strict=True)):
        for part in ("weight", "bias")[: 1 + layer.has_bias]:  # tanh(x) is 2 sigmoid(2 x) - 1
            weights[f"steps.dense{number}.{part}"] = stored[f"linear.{part}"] * (1 + layer.has_tanh)
        if layer.has_tanh:
            ends = {"span": torch.tensor([2.0]), "cap": torch.tensor([1.0])}
            weights |= {f"steps.tanh{number}.{name}": value for name, value in ends.items()}
    if spec.pooling.normalizes:
        weights["steps.unit.weight"] = torch.full([spec.vector_size], spec.vector_size**-0.5)
    return weights


def quantize_pooler(
    spec: EmbedderSpec,
    recipe: Recipe,
    weights: Weights,
    hidden: Encoding,
    inputs: Sequence[tuple[TextBatch, Tensor]],
) -> Converted:
    """Quantize the pooler, on the last layer's outputs. Its few weights have 16 bits."""
    with torch.device("meta"):
        exported = graphs.export_declared(Pooler(spec, "norm.scales" in weights), spec, [_SHARES])
    prepared = graphs.prepare(exported, recipe, EncoderHtpQuantizer)
    observed = graphs.ObservedBlock(prepared, {"hidden": hidden})
    matrices = {name.removesuffix(".weight"): w for name, w in weights.items() if w.dim() == 2}
    observed.load(weights, {name: round_nearest_(w, Format(16)) for name, w in matrices.items()})
    for batch, x in inputs:
        observed(x, batch.shares)
        # The ranges must cover a text of one token, which a mean does not even out.
        observed(x, torch.eye(x.shape[2])[None, None])
    return Converted(observed.convert(), {})
