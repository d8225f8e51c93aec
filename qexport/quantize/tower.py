"""Quantizes a tower a block at a time, with each linear rounded to nearest."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor
from torch.fx import GraphModule

from qexport.checkpoint.reader import Checkpoint
from qexport.config.recipe import Recipe
from qexport.config.rules import tower_modules
from qexport.ir.block import Encoding, QuantizedBlock
from qexport.kernels.matmul import FastLinears, bf16_linear
from qexport.kernels.parallel import map_windows
from qexport.model.sublayers.modules import Weights, by_output
from qexport.model.tower import QKV, TowerSpec
from qexport.model.tower_blocks import tower_module
from qexport.model.tower_weights import tower_weights
from qexport.quantize.pt2e import graphs
from qexport.quantize.pt2e.observers import covering
from qexport.quantize.pt2e.tower_quantizer import TowerQuantizer
from qexport.quantize.weights.rotation import Rotation, rotate, rotate_outputs
from qexport.quantize.weights.rounding import round_nearest_
from qexport.runtime.activation_store import ActivationStore


def pixel_encoding(tower: TowerSpec) -> Encoding:
    ends = [end for scale, low in tower.tiling.normalization for end in (low, 255 * scale + low)]
    return covering(min(0, *ends), max(0, *ends), 16)


def rotated_weights(
    checkpoint: Checkpoint, recipe: Recipe, block: int, rotation: Rotation | None
) -> Weights:
    """Read a block's weights in the bases that ship. `rotation` is the decoder's."""
    tower = checkpoint.spec.tower
    assert tower
    weights, head = tower_weights(tower, block, checkpoint.tensor), tower.hidden_size // tower.heads
    if "o_proj.weight" in weights and recipe.rotate:  # to flatten the 8-bit keys and values
        for name in (
            own
            for side in ("v" if tower.rope_theta else "qkv")
            for own in by_output(weights, f"{side}_proj")
        ):
            weights[name] = rotate_outputs(weights[name], head)
        weights["o_proj.weight"] = rotate(
            weights["o_proj.weight"].unflatten(1, (-1, head))
        ).flatten(1)
    if "out.weight" in weights and rotation:  # the features are rows among the embedding's
        weights["out.weight"] = rotation.hidden(weights["out.weight"].T).T.contiguous()
        weights["out.bias"] = rotation.hidden(weights["out.bias"])
    return weights


class TowerStream:
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, scratch: Path) -> None:
        assert checkpoint.spec.tower
        self._checkpoint, self._tower = checkpoint, checkpoint.spec.tower
        self._recipe, self._scratch = recipe, scratch
        self._modules = tower_modules(checkpoint.spec, recipe)
        self._prepared: dict[tuple[object, ...], GraphModule] = {}

    def convert(
        self,
        block: int,
        encoding: Encoding,
        inputs: Iterable[Tensor],
        rotation: Rotation | None = None,
    ) -> tuple[QuantizedBlock, ActivationStore]:
        """Quantize a block whose input has `encoding`, and give its outputs too."""
        tower = self._tower
        weights = rotated_weights(self._checkpoint, self._recipe, block, rotation)
        grids = {
            name: round_nearest_(weights[f"{name}.weight"], self._modules[stored].format)
            for part, stored in tower.modules(block).items()
            if stored in self._modules
            for name in (QKV if part == "qkv" else [part])
        }
        observed = graphs.ObservedBlock(
            self._graph(block), {"hidden" if block else "pixels": encoding}
        )
        observed.load(weights, grids)

        def run(_: int, x: Tensor) -> Tensor:
            with FastLinears(bf16_linear):
                return observed(x)[0]

        outputs = ActivationStore.temporary(
            map_windows(run, inputs), self._scratch, self._checkpoint.device
        )
        return observed.convert(), outputs

    def _graph(self, block: int) -> GraphModule:
        tower = self._tower
        kind = *tower.modules(block), block not in tower.projectors and tower.has_mask(block)
        if kind not in self._prepared:
            shape = [1, 1, tower.rows, tower.hidden_size] if block else tower.tiling.input_shape
            exported = graphs.export(
                tower_module(tower, block), [torch.empty(shape, device="meta")]
            )
            self._prepared[kind] = graphs.prepare(exported, self._recipe, TowerQuantizer)
        return self._prepared[kind]
