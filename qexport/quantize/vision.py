"""Quantizes a vision encoder a block at a time, on the calibration's image tiles.

Its linears are 8-bit and rounded to nearest. A block in which a rule makes any of them 4-bit is
rounded with GPTQ, unless the recipe asks for nearest rounding.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.fx import GraphModule

from qexport.checkpoint.reader import Checkpoint
from qexport.config.recipe import Recipe
from qexport.config.rules import Format, vision_modules
from qexport.ir.block import Encoding, QuantizedBlock
from qexport.kernels.matmul import FastLinears, bf16_linear
from qexport.kernels.parallel import map_windows
from qexport.model.decoder import float_block, with_weights
from qexport.model.network import BlockKind, BlockSpec
from qexport.model.sublayers.encoder_attention import QKV
from qexport.model.sublayers.modules import Weights, by_output
from qexport.model.tiling import Tiles
from qexport.model.vision import VisionSpec
from qexport.model.vision_blocks import vision_module
from qexport.model.vision_weights import vision_weights
from qexport.quantize.layerwise import Converted, NetworkQuantizer
from qexport.quantize.pt2e import graphs
from qexport.quantize.pt2e.encoder_quantizer import EncoderHtpQuantizer
from qexport.quantize.pt2e.observers import covering
from qexport.quantize.weights.fit import LayerFit
from qexport.quantize.weights.gptq import Hessian, round_gptq
from qexport.quantize.weights.moments import Moments
from qexport.quantize.weights.rotation import Rotation, rotate, rotate_outputs
from qexport.quantize.weights.rounding import QuantParams, round_nearest_
from qexport.runtime.activation_store import ActivationStore, write_windows

_ACTIVATIONS_FILE = "quantized.f32"


def pixel_encoding(vision: VisionSpec) -> Encoding:
    ends = [end for scale, low in vision.tiling.normalization for end in (low, 255 * scale + low)]
    return covering(min(0, *ends), max(0, *ends), 16)


def rotated_weights(
    checkpoint: Checkpoint, recipe: Recipe, block: int, rotation: Rotation | None
) -> Weights:
    """Read a block's weights in the bases that ship. `rotation` is the decoder's."""
    vision = checkpoint.spec.vision
    assert vision
    weights, head = (
        vision_weights(vision, block, checkpoint.tensor),
        vision.hidden_size // vision.heads,
    )
    if "o_proj.weight" in weights and recipe.rotate:  # to flatten the 8-bit keys and values
        for side in "v" if vision.rope_theta else "qkv":
            for name in by_output(weights, f"{side}_proj"):
                weights[name] = rotate_outputs(weights[name], head)
        weights["o_proj.weight"] = rotate(
            weights["o_proj.weight"].unflatten(1, (-1, head))
        ).flatten(1)
    if "out.weight" in weights and rotation:  # the features are rows among the embedding's
        weights["out.weight"] = rotation.hidden(weights["out.weight"].T).T.contiguous()
        weights["out.bias"] = rotation.hidden(weights["out.bias"])
    return weights


class VisionQuantizer(NetworkQuantizer):
    """Quantizes a vision encoder. A projector needs the decoder's `rotation`."""

    def __init__(
        self, checkpoint: Checkpoint, recipe: Recipe, tiles: Tiles, rotation: Rotation | None = None
    ) -> None:
        assert checkpoint.spec.vision
        self._checkpoint, self._vision = checkpoint, checkpoint.spec.vision
        self._recipe, self._tiles, self._rotation = recipe, tiles, rotation
        self._modules = vision_modules(checkpoint.spec, recipe)
        self._prepared: dict[object, GraphModule] = {}

    def quantize(
        self, block: BlockSpec, earlier: Callable[[int], QuantizedBlock], before: Path, after: Path
    ) -> Converted:
        vision, device = self._vision, self._checkpoint.device
        if block.kind is BlockKind.EMBEDDING:
            pixels = (torch.from_numpy(vision.tiling.pixels(x)) for x in self._tiles.values())
            inputs = ActivationStore.temporary(pixels, after, device)
            settled = {"pixels": pixel_encoding(vision)}
        else:
            inputs, source = self.activations(before), earlier(block.source)
            settled = {"hidden": source.encodings[source.outputs[0]]}
        weights = rotated_weights(self._checkpoint, self._recipe, block.index, self._rotation)
        grids = self._round(block, weights, inputs, after)
        observed = graphs.ObservedBlock(self._graph(block), settled)
        observed.load(weights, grids)

        def run(_: int, x: Tensor) -> Tensor:
            with FastLinears(bf16_linear):
                return observed(x)[0]

        write_windows(after / _ACTIVATIONS_FILE, map_windows(run, inputs))
        return Converted(observed.convert(), {})

    def activations(self, folder: Path) -> ActivationStore:
        """Open what the stem or a layer wrote: a [1, 1, patches, C] for each tile."""
        vision, device = self._vision, self._checkpoint.device
        lengths = [vision.rows] * len(self._tiles)
        return ActivationStore.open(folder / _ACTIVATIONS_FILE, lengths, vision.hidden_size, device)

    def _round(
        self, block: BlockSpec, weights: Weights, inputs: ActivationStore, scratch: Path
    ) -> dict[str, QuantParams]:
        """Round a block's linears in place."""
        formats = {
            name: self._modules[stored].format
            for part, stored in self._vision.modules(block.index).items()
            if stored in self._modules
            for name in (QKV if part == "qkv" else [part])
        }
        if self._recipe.rounding != "gptq" or all(form.bits > 4 for form in formats.values()):
            return {n: round_nearest_(weights[f"{n}.weight"], form) for n, form in formats.items()}
        if block.layer is None:
            return self._round_projector(block, weights, formats, inputs)
        # One stream stands for both, so the fit corrects the errors of this layer alone.
        fit = LayerFit(self._vision, block.layer, weights, formats, lambda *_: (), 1, scratch)
        fit.run(float_block(self._vision, block.layer, weights), inputs, inputs)
        return fit.grids

    def _round_projector(
        self,
        block: BlockSpec,
        weights: Weights,
        formats: Mapping[str, Format],
        inputs: Iterable[Tensor],
    ) -> dict[str, QuantParams]:
        """Round each linear with GPTQ, on the outputs of the rounded ones before it.

        `inputs` has a [1, 1, patches, C] for each tile.
        """
        projector, grids = with_weights(vision_module(self._vision, block), weights), {}
        for name, form in formats.items():
            weight = weights[f"{name}.weight"]
            moments = Moments(weight.shape[1], weight.device)
            for hidden in inputs:
                with (record := FastLinears(bf16_linear, {name: weight})):
                    projector(hidden)
                moments.add(record.inputs[name], weight.new_ones(1))
            hessian = Hessian.factor(moments.inputs(), moments.tokens, form.block_size)
            rounded, grids[name] = round_gptq(weight, hessian, form)
            weight.copy_(rounded)
        return grids

    def _graph(self, block: BlockSpec) -> GraphModule:
        """Export and prepare each distinct block once."""
        vision = self._vision
        kind = (
            tuple(vision.modules(block.index))
            if block.layer is None
            else vision.layer_kinds[block.layer]
        )
        if kind not in self._prepared:
            is_stem = block.kind is BlockKind.EMBEDDING
            shape = (
                vision.tiling.input_shape if is_stem else [1, 1, vision.rows, vision.hidden_size]
            )
            example = torch.empty(shape, device="meta")
            exported = graphs.export(vision_module(vision, block), [example])
            self._prepared[kind] = graphs.prepare(exported, self._recipe, EncoderHtpQuantizer)
        return self._prepared[kind]
