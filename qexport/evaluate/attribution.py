"""Estimates the KL that each tensor's quantization causes alone, in one backward pass.

To second order, an error d in a token's activations causes a KL of (g . d)^2 / 2, where g is a
gradient sampled so that E[g g^T] is the Fisher information. So each quantized block's ops run on
the float model's values, and d is the change that an op's output encoding, or one of its quantized
weights, would make. One layer is in memory at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from qexport.checkpoint.layout import EMBEDDING_TENSOR, HEAD_TENSOR
from qexport.checkpoint.reader import Checkpoint
from qexport.config.recipe import Recipe
from qexport.evaluate.tensor_names import activation_names, vision_names, weight_name
from qexport.ir import simulate
from qexport.ir.block import MOVES, Encoding, Op, QuantizedBlock, QuantizedModel
from qexport.kernels.matmul import (
    bf16_linear,
    bf16_operand,
    with_fast_linears,
)
from qexport.kernels.softmax import SlicedSoftmax
from qexport.model.decoder import float_head
from qexport.model.sublayers.modules import Weights
from qexport.model.tiling import Tiles, tile_ids
from qexport.quantize.fisher import FisherPass
from qexport.quantize.vision import rotated_weights
from qexport.quantize.weights.rotation import Rotation
from qexport.report.results import TensorError, TensorKind
from qexport.runtime.blocks import Windows, run_blocks, run_blocks_backward


def attribute(
    checkpoint: Checkpoint,
    rotation: Rotation,
    model: QuantizedModel,
    windows: Sequence[Sequence[int]],
    scratch: Path,
    step: Callable[[], None] = lambda: None,
    vision: "VisionErrors | None" = None,
) -> list[TensorError]:
    """Rank the tensors by their KL, the worst first. `step` is called twice for each layer.

    With `vision`, only the vision encoder's tensors are ranked, by the tokens after the last tile.
    """
    spec, device, tokens = checkpoint.spec, checkpoint.device, sum(map(len, windows))

    def load(layer: int) -> MeasuredBlock:
        block = model.block(spec.layers[layer].index)
        weights = rotation.layer(layer, checkpoint.layer(layer))
        names = activation_names(spec, layer, block), partial(weight_name, spec, layer)
        return MeasuredBlock(layer, block, weights, device, *names)

    def charge(block: MeasuredBlock, layer: int) -> None:
        found.extend(block.errors(tokens))
        step()

    fisher = FisherPass(checkpoint, rotation, windows, load, scratch, step)
    found = list(_head_errors(checkpoint, rotation, model.block(-1), torch.cat(fisher.outputs, 2)))
    for ids, gradient in zip(windows, fisher.output_gradients, strict=True) if vision else ():
        gradient[:, :, : _after_tiles(ids)] = 0
    gradients = fisher.backward(load, charge)
    if vision:
        return vision.errors(rotation, model, windows, gradients)
    table, cost = model.block(0), 0.0
    for ids, exact, gradient in zip(windows, fisher.embedded, gradients, strict=True):
        cost += _cost(simulate.embed(table, torch.tensor(ids), device) - exact, gradient)
    bits = next(iter(table.weights.values())).bits
    found.append(TensorError(EMBEDDING_TENSOR, None, cost / tokens, "weight", bits))
    return sorted(found, key=lambda error: -error.kl)


def _after_tiles(ids: Sequence[int]) -> int:
    return max(position for position, token in enumerate(ids, 1) if token < 0)


class VisionErrors:
    """Continues the backward pass through the vision encoder, from each tile's features."""

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, tiles: Tiles) -> None:
        self._checkpoint, self._recipe, self._tiles = checkpoint, recipe, tiles

    def errors(
        self,
        rotation: Rotation,
        model: QuantizedModel,
        windows: Sequence[Sequence[int]],
        gradients: Sequence[Tensor],
    ) -> list[TensorError]:
        vision, device = self._checkpoint.spec.vision, self._checkpoint.device
        assert vision

        def load(number: int) -> MeasuredBlock:
            block = QuantizedBlock.load(model.vision[number])
            weights = rotated_weights(self._checkpoint, self._recipe, number, rotation)
            return MeasuredBlock(None, block, weights, device, *vision_names(vision, number, block))

        def forward(block: MeasuredBlock, number: int, x: Tensor, _: object) -> Tensor:
            return block(x)[0]

        def backward(
            block: MeasuredBlock, number: int, x: Tensor, gradient: Tensor, _: object
        ) -> Tensor:
            return torch.autograd.grad(block(x)[0], x, gradient)[0]

        ids, flat = [token for window in windows for token in window], torch.cat(list(gradients), 2)
        starts = (ids.index(tile_ids(key, 1)[0]) for key in self._tiles)
        by_tile = [flat[:, :, start : start + vision.tiling.tokens] for start in starts]
        tiles, tokens = list(self._tiles.values()), sum(len(w) - _after_tiles(w) for w in windows)
        inputs: list[Windows] = [
            [torch.from_numpy(vision.tiling.pixels(x)).to(device) for x in tiles]
        ]
        found: list[TensorError] = []

        def keep(block: MeasuredBlock, number: int, outputs: Windows) -> None:
            inputs.append(outputs)

        def charge(block: MeasuredBlock, number: int) -> None:
            found.extend(block.errors(tokens))

        # Only the path to the first projector is followed. Its features are the image tokens'
        # embeddings.
        run_blocks(load, vision.projectors[0].index, inputs[0], tiles, forward, after_block=keep)
        run_blocks_backward(load, inputs, by_tile, tiles, backward, charge)
        return found


def _cost(change: Tensor, gradient: Tensor) -> float:
    """Sum (g . d)^2 / 2 over the tokens. Both tensors are [..., T, C]."""
    return float((change * gradient).sum(-1).square().sum()) / 2


def _results(op: Op, arguments: Sequence[object]) -> Sequence[Tensor]:
    result = simulate.differentiable_function(op)(*arguments)
    return [result] if isinstance(result, Tensor) else list(result)


class MeasuredBlock:
    """Runs a quantized block's ops in float, and measures each tensor's KL in the backward pass."""

    def __init__(
        self,
        layer: int | None,
        block: QuantizedBlock,
        weights: Weights,
        device: torch.device,
        names: Mapping[str, tuple[str, TensorKind]],  # of the block's values
        weight_name: Callable[[str], str],
        cost: Callable[[Tensor, Tensor], float] = _cost,
    ) -> None:
        self._cost = cost
        self._layer, self._block, self._names, self._weight_name = layer, block, names, weight_name
        self._exact: Weights = {}
        self._errors: Weights = {}  # of each weight: what rounding adds to it
        matrices = {op.args[1] for op in block.ops if op.target == "linear"}
        for name, weight in block.weights.items():
            rounded = simulate.dequantize(weight, block.encodings.get(name), device)
            operand = bf16_operand if name in matrices else lambda x: x
            # A switchable adapter's 16 bits count as exact, as does a Hadamard matrix in 8.
            is_exact = name not in weights or name == "mix.weight"
            self._exact[name] = operand(rounded if is_exact else weights[name])
            if not is_exact:
                self._errors[name] = operand(rounded - weights[name])
        self._costs: dict[tuple[str, TensorKind, int], float] = defaultdict(float)
        self._clipping: dict[str, float] = defaultdict(float)

    def __call__(self, hidden: Tensor, *sides: Tensor) -> list[Tensor]:
        """Run the layer on `hidden`, [1, 1, T, C], with gradient hooks that accumulate the KL."""
        values = self._exact | dict(zip(self._block.inputs, (hidden, *sides), strict=True))
        for op in self._block.ops:
            results = _results(op, simulate.resolved(op.args, values))
            values.update(zip(op.outputs, results, strict=True))
            if results[0].requires_grad and op.target not in MOVES:
                self._add_hooks(op, values)
        return [values[name] for name in self._block.outputs]

    def errors(self, tokens: int) -> Iterator[TensorError]:
        for (name, kind, bits), cost in self._costs.items():
            clipped = self._clipping[name] > cost / 2
            yield TensorError(name, self._layer, cost / tokens, kind, bits, clipped)

    @torch.no_grad()
    def _add_hooks(self, op: Op, values: dict[str, Tensor]) -> None:
        result, encoding = values[op.outputs[0]], self._block.encodings[op.outputs[0]]
        result.register_hook(partial(self._add_activation_kl, op, result.detach(), encoding))
        for name in self._errors.keys() & op.inputs:
            if op.target == "linear":  # the difference of two products would be lost in bfloat16
                change = bf16_linear(values[op.args[0]], self._errors[name])
            else:
                rounded = {name: self._exact[name] + self._errors[name]}
                change = _results(op, simulate.resolved(op.args, values | rounded))[0] - result
            result.register_hook(partial(self._add_weight_kl, name, change))

    def _add_activation_kl(self, op: Op, x: Tensor, encoding: Encoding, gradient: Tensor) -> None:
        name, kind = self._names[op.outputs[0]]
        change = simulate.fake_quantize_(x.clone(), encoding) - x
        self._costs[name, kind, encoding.bits] += self._cost(change, gradient)
        self._clipping[name] += self._cost(change * (change.abs() > encoding.scale), gradient)

    def _add_weight_kl(self, parameter: str, change: Tensor, gradient: Tensor) -> None:
        name = self._weight_name(parameter)
        self._costs[name, "weight", self._block.weights[parameter].bits] += self._cost(
            change, gradient
        )


def _head_errors(
    checkpoint: Checkpoint, rotation: Rotation, head: QuantizedBlock, hidden: Tensor
) -> Iterator[TensorError]:
    """Measure the KL of the LM head's weight and of its logits, from `hidden`, [1, 1, T, C].

    No layer follows them, so the KL is computed exactly.
    """
    weight, encoding = head.weights[HEAD_TENSOR], head.encodings[head.outputs[0]]
    targets, clipped = hidden.new_zeros(hidden.shape[2], dtype=torch.long), False
    by_weights, by_logits = SlicedSoftmax(targets), SlicedSoftmax(targets)
    for part in checkpoint.vocabulary_slices():
        weights = rotation.head(checkpoint.head(part))
        exact = with_fast_linears(float_head(checkpoint.spec, weights))(hidden)[0][0]
        weights[HEAD_TENSOR] = simulate.dequantize(weight.rows(part), None, hidden.device)
        rounded = with_fast_linears(float_head(checkpoint.spec, weights))(hidden)[0][0]
        by_weights.add(0, part.start, torch.cat([exact, rounded]))
        rounded = simulate.fake_quantize_(exact.clone(), encoding)
        clipped |= bool((exact - rounded).max() > encoding.scale)
        by_logits.add(0, part.start, torch.cat([exact, rounded]))
    of_weights, of_logits = (
        float(softmax.finish()[0].mean()) for softmax in (by_weights, by_logits)
    )
    yield TensorError(HEAD_TENSOR, None, of_weights, "weight", weight.bits)
    yield TensorError("lm_head.output", None, of_logits, "activation", encoding.bits, clipped)
