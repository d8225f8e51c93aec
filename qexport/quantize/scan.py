"""A first pass through the float model on a few tokens, before any block is calibrated.

It finds the model's outliers and measures the accuracy cost of an 8-bit KV cache. The rotation and
the graphs depend on both results.
"""

from collections.abc import Callable, Sequence
from functools import singledispatch
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from qexport.checkpoint.reader import Checkpoint
from qexport.config.recipe import Recipe
from qexport.ir.simulate import fake_quantize_
from qexport.kernels.matmul import FastLinears, bf16_kernel, linear
from qexport.kernels.parallel import map_parts
from qexport.kernels.softmax import SlicedSoftmax
from qexport.model.decoder import Block, float_block, float_head
from qexport.model.spec import ModelSpec
from qexport.model.sublayers.attention import Attention
from qexport.model.sublayers.declarations import Sublayer
from qexport.model.sublayers.experts import Experts
from qexport.model.sublayers.modules import Weights
from qexport.model.sublayers.routing import by_expert
from qexport.quantize.pt2e.observers import CacheObserver
from qexport.quantize.weights import balance, sink
from qexport.quantize.weights.compander import LayerOutput, choose_compander
from qexport.quantize.weights.outliers import Outliers
from qexport.quantize.weights.rotation import (
    equalize_kv_cache,
    mixes_keys,
    rotate_values,
    rotates_residual,
)
from qexport.runtime.blocks import run_blocks
from qexport.runtime.context import ForwardContext
from qexport.runtime.inputs import (
    attention_mask,
    calibrated_positions,
    empty_past,
    layer_inputs,
    rope_tables,
)

# Sinks occur near the start, so many short windows reveal more outliers than one long window.
_WINDOWS, _LENGTH = 8, 64
# Cache errors matter most when attention selects among many tokens, which takes a long window.
_LONG_WINDOW = 512


def scan(
    checkpoint: Checkpoint,
    recipe: Recipe,
    windows: Sequence[Sequence[int]],
    step: Callable[[], None] = lambda: None,
) -> tuple[Outliers, float | None]:
    """Return the outlier transforms, and the KL that an 8-bit KV cache alone causes.

    The KL is None unless `kv_cache.bits` is auto. `step` is called after each layer.
    """
    spec, found, measures_cache_kl = checkpoint.spec, Outliers(), recipe.kv_cache.bits == "auto"
    if not (recipe.rotate or measures_cache_kl):
        return found, None
    sample = _Sample(
        checkpoint, _window_prefixes(windows, needs_variety=recipe.kv_cache.width == 8)
    )
    long = list(islice(chain.from_iterable(windows), _LONG_WINDOW))
    exact, rounded = (_Sample(checkpoint, [long]) for _ in range(2))
    sinks, outputs = [sink.sink_states(sample.hidden[0, 0])], []

    def scan_layer(weights: Weights, layer: int, hidden: Tensor, sample: _Sample) -> Tensor:
        sublayers = spec.layer_kinds[layer].sublayers
        neurons = [sublayer.neurons.down for sublayer in sublayers if sublayer.neurons]
        with FastLinears(linear):
            for sublayer in sublayers if mixes_keys(recipe) else ():
                scan_sublayer(sublayer, spec, layer, weights, hidden, found)
        kernel, samples = bf16_kernel(), [exact, rounded] * measures_cache_kl + [sample]

        expanded: list[Tensor] = []

        def advance(each: _Sample) -> FastLinears:
            block = float_block(spec, layer, weights)
            if each is sample and (experts := spec.layer_kinds[layer].find(Experts)):
                block.get_submodule(experts.output_projection).register_forward_pre_hook(
                    lambda _, inputs: expanded.append(
                        by_expert(inputs[0], inputs[1], experts.chosen)
                    )
                )
            for sublayer in sublayers if each is rounded else ():
                round_cache(sublayer, block)
            record = FastLinears(kernel, {name: weights[f"{name}.weight"] for name in neurons})
            with record:
                each.advance(block, layer)
            return record

        *_, record = map_parts(advance, samples, checkpoint.device)
        expanded += [record.inputs[name][0, 0] for name in neurons]
        for values in expanded if recipe.rotate else ():
            if (gains := sink.dominant_neuron_gains(values)) is not None:
                found.neuron_gains[layer] = gains
        sinks.append(sink.sink_states(sample.hidden[0, 0]))
        outputs.append(LayerOutput.of(sample.hidden[0, 0]))
        step()
        return sample.hidden

    run_blocks(checkpoint.layer, spec.num_hidden_layers, [sample.hidden], [sample], scan_layer)
    found.sink = sink.sink_direction(sinks)
    # Image embeddings can be as large as the compander's knee, and the sample has too few of them
    # to check that.
    if rotates_residual(spec, recipe) and not spec.vision:
        found.compander = choose_compander(outputs)
    return found, _kl(checkpoint, exact.hidden, rounded.hidden) if measures_cache_kl else None


def _window_prefixes(windows: Sequence[Sequence[int]], needs_variety: bool) -> list[Sequence[int]]:
    """Return the first tokens of a few windows.

    With `needs_variety`, fewer windows give longer prefixes, so that the KV cache's statistics
    still get enough tokens.
    """
    chosen = windows[:: max(len(windows) // _WINDOWS, 1)][:_WINDOWS]
    length = _LENGTH * (_WINDOWS // len(chosen) if needs_variety else 1)
    return [window[:length] for window in chosen]


class _Sample:
    """Runs several windows through the layers, packed into one sequence with a block-diagonal mask.

    A recurrent state does carry over from one window to the next, which barely affects these
    statistics.
    """

    def __init__(self, checkpoint: Checkpoint, windows: Sequence[Sequence[int]]) -> None:
        ids = list(chain.from_iterable(windows))
        self.hidden = checkpoint.embed(torch.tensor(ids))  # [1, 1, T, C]
        self._spec, self._forward_context = checkpoint.spec, ForwardContext(checkpoint, ids)
        self._positions = torch.cat([torch.arange(len(window)) for window in windows])
        window_ids = (self._positions == 0).cumsum(0)
        distances = self._positions[:, None] - self._positions
        self._distances = distances.where(window_ids[:, None] == window_ids, -1)

    def advance(self, block: Block, layer: int) -> None:
        spec, hidden = self._spec, self.hidden
        mask = attention_mask(self._distances, spec.sliding_windows[layer])
        tables, past = rope_tables(spec, self._positions), empty_past(spec, layer, hidden)
        inputs = layer_inputs(
            spec, layer, mask, tables, past, hidden, self._forward_context.inputs(layer)
        )
        self.hidden, *carried = block(hidden, *inputs)
        if not self.hidden.sum().isfinite():
            raise FloatingPointError("an activation is NaN or infinite")
        self._forward_context.keep(layer, carried)


@singledispatch
def scan_sublayer(
    sublayer: Sublayer,
    spec: ModelSpec,
    layer: int,
    weights: Weights,
    hidden: Tensor,
    found: Outliers,
) -> None:
    """Find the transforms that prepare a sublayer for an 8-bit cache, and apply them to `weights`.

    `hidden` is the layer's input, [1, 1, T, C].
    """


@scan_sublayer.register
def _scan_attention(
    attention: Attention,
    spec: ModelSpec,
    layer: int,
    weights: Weights,
    hidden: Tensor,
    found: Outliers,
) -> None:
    rotate_values(attention, weights)
    if attention.kv_source_layer is not None:  # its queries must undo the shared keys' gains
        found.key_gains[layer] = found.key_gains[attention.kv_source_layer].clone()
        equalize_kv_cache(attention, layer, weights, found)
        return
    block = float_block(spec, layer, weights)
    x = block.get_submodule(attention.norm)(hidden)
    queries, keys = (attention.project(block, side, x) for side in "qk")
    mean = balance.mean_keys(attention, keys, _mean_rope_tables(spec)) * attention.centres_keys
    found.mean_keys[layer] = mean
    found.key_gains[layer] = balance.key_gains(attention, queries, keys, mean)
    values = attention.values(block, x)[0].transpose(0, 1)
    if not values.sum().isfinite():
        raise FloatingPointError("an activation is NaN or infinite")
    mixing = balance.value_mixing(values, sink.sink_tokens(hidden[0, 0]))
    # A norm on the values commutes only with rotations, and this matrix may also scale.
    if attention.can_rotate_values and attention.value_norm_eps is None and mixing is not None:
        found.value_mixing[layer] = mixing
    equalize_kv_cache(attention, layer, weights, found)


def _mean_rope_tables(spec: ModelSpec) -> list[Tensor]:
    """Average cos and sin, [pairs], over the positions that calibration covers."""
    frequencies = [frequency for rope in spec.ropes for frequency in rope.frequencies]
    half = torch.tensor(frequencies, dtype=torch.float64) * calibrated_positions(spec) / 2
    size = torch.sinc(half / torch.pi)  # the mean of exp(i x) over [0, 2h] is exp(i h) sin(h) / h
    return [size * half.cos(), size * half.sin()]


@singledispatch
def round_cache(sublayer: Sublayer, block: Block) -> None:
    """Make the block round this sublayer's cache to 8 bits from now on, if it has one."""


@round_cache.register
def _round_kv_cache(attention: Attention, block: Block) -> None:
    def rounded(_: object, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        query, key, value, *rest = inputs  # the keys are [H, 1, D, T], and the values [H, 1, T, D]
        for new, token_axis in ((key, 3), (value, 2)) if attention.kv_source_layer is None else ():
            observer = CacheObserver(torch.uint8, token_axis)
            fake_quantize_(observer(new), observer.encoding())
        return query, key, value, *rest

    block.get_submodule("attention").register_forward_pre_hook(rounded)


def _kl(checkpoint: Checkpoint, hidden: Tensor, rounded: Tensor) -> float:
    """Return the mean KL between the predictions from two final hidden states, [1, 1, T, C]."""
    softmax = SlicedSoftmax(hidden.new_zeros(hidden.shape[2], dtype=torch.long))
    for part in checkpoint.vocabulary_slices():
        head = float_head(checkpoint.spec, checkpoint.head(part))
        with FastLinears(linear):
            softmax.add(0, part.start, head(torch.cat([hidden, rounded]))[0][:, 0])
    return float(softmax.finish()[0].mean())
