"""A first pass through the float model, on a few tokens: where its outliers are, and what an
8-bit KV cache would cost. The rotation and the graphs depend on both, so it comes before any
block is calibrated.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qexport.config.recipe import Recipe
from qexport.ir.block import Encoding
from qexport.ir.simulate import fake_quantize_
from qexport.model.checkpoint import Checkpoint
from qexport.model.decoder import Block, float_block, float_head
from qexport.model.inputs import attention_mask, empty_past, layer_inputs, rope_tables
from qexport.model.products import FastLinears, linear
from qexport.model.relay import Relay
from qexport.model.softmax import SlicedSoftmax
from qexport.model.spec import ModelSpec
from qexport.quantize.weights import balance, sink
from qexport.quantize.weights.outliers import Outliers
from qexport.quantize.weights.rotation import even_cache, mixes_keys, rotate_values
from qexport.sublayers.attention import Attention
from qexport.sublayers.gated_mlp import GatedMlp
from qexport.sublayers.modules import Weights

# A sink stands near the start, so many short windows show more than one long one.
_WINDOWS, _LENGTH = 8, 64


def scan(
    checkpoint: Checkpoint,
    recipe: Recipe,
    windows: Sequence[Sequence[int]],
    step: Callable[[], None] = lambda: None,
) -> tuple[Outliers, float | None]:
    """Find the outliers and, if the cache's width is to be chosen, the KL that 8 bits alone cause.

    `step` is called for each layer.
    """
    spec, found, measures = checkpoint.spec, Outliers(), recipe.kv_cache.bits == "auto"
    if not (recipe.rotate or measures):
        return found, None
    sample = _Sample(spec, windows, needs_variety=recipe.kv_cache.width == 8)
    hidden = rounded = checkpoint.embed(sample.ids)
    sinks = [sink.sink_states(hidden[0, 0])]
    relay, rounded_relay = (Relay(checkpoint, sample.ids.tolist()) for _ in range(2))
    for layer in range(spec.num_hidden_layers):
        kind, weights = spec.layer_kinds[layer], checkpoint.layer(layer)
        attention, mlp = kind.find(Attention), kind.find(GatedMlp)
        writers = {own.writer: weights[f"{own.writer}.weight"] for own in kind.sublayers}
        with FastLinears(linear, writers) as record:
            if attention and mixes_keys(recipe):
                _even_out(spec, attention, layer, weights, hidden, found)
            block = float_block(spec, layer, weights)
            hidden, *cached = sample.run(block, layer, hidden, relay)
            if not hidden.sum().isfinite():
                raise FloatingPointError("an activation is NaN or infinite")
            gains = sink.dominant_neuron_gains(record.inputs[mlp.writer][0, 0]) if mlp else None
            if measures and attention:
                _round_cache(block, *cached)
            rounded = sample.run(block, layer, rounded, rounded_relay)[0] if measures else hidden
        if recipe.rotate and gains is not None:
            found.neuron_gains[layer] = gains
        sinks.append(sink.sink_states(hidden[0, 0]))
        step()
    found.sink = sink.sink_direction(sinks)
    return found, _kl(checkpoint, hidden, rounded) if measures else None


class _Sample:
    """The starts of some windows, side by side in one row. None attends to another.

    A state does run on from one into the next, which leaves these statistics much the same.
    """

    def __init__(self, spec: ModelSpec, windows: Sequence[Sequence[int]], needs_variety: bool):
        """The cache's statistics need their tokens even if there are few windows."""
        chosen = windows[:: max(len(windows) // _WINDOWS, 1)][:_WINDOWS]
        length = _LENGTH * (_WINDOWS // len(chosen) if needs_variety else 1)
        starts = [window[:length] for window in chosen]
        self._spec, self.ids = spec, torch.tensor([token for ids in starts for token in ids])
        self._positions = torch.cat([torch.arange(len(ids)) for ids in starts])
        owners = (self._positions == 0).cumsum(0)
        distances = self._positions[:, None] - self._positions
        self._behind = distances.where(owners[:, None] == owners, -1)

    def run(self, block: Block, layer: int, hidden: Tensor, relay: Relay) -> Sequence[Tensor]:
        spec, past = self._spec, empty_past(self._spec, layer, hidden)
        mask = attention_mask(self._behind, spec.sliding_windows[layer])
        tables, given = rope_tables(spec, self._positions), relay.inputs(layer)
        outputs: Sequence[Tensor] = block(
            hidden, *layer_inputs(spec, layer, mask, tables, past, hidden, given)
        )
        relay.keep(layer, outputs[1:])
        return outputs


def _even_out(
    spec: ModelSpec,
    attention: Attention,
    layer: int,
    weights: Weights,
    hidden: Tensor,
    found: Outliers,
) -> None:
    """Find the layer's cures for its cache, and apply them to `weights`."""
    rotate_values(attention, weights)
    if attention.lender is not None:  # its queries make up for the lender's keys
        found.key_gains[layer] = found.key_gains[attention.lender].clone()
        even_cache(attention, layer, weights, found)
        return
    block = float_block(spec, layer, weights)
    x = block.get_submodule(attention.norm)(hidden)
    queries, keys = (attention.project(block, side, x) for side in "qk")
    found.key_gains[layer] = balance.key_gains(attention, queries, keys)
    values = attention.values(block, x)[0].transpose(0, 1)
    if not values.sum().isfinite():
        raise FloatingPointError("an activation is NaN or infinite")
    mixing = balance.value_mixing(values, sink.sink_tokens(hidden[0, 0]))
    # A norm commutes with a rotation, and with nothing else.
    if attention.turns_values and attention.value_norm_eps is None and mixing is not None:
        found.value_mixing[layer] = mixing
    even_cache(attention, layer, weights, found)


def _round_cache(block: Block, keys: Tensor, values: Tensor) -> None:
    """From now on the block rounds its keys and values to 8 bits that cover these."""
    steps = [max(float(seen.abs().max()), 1e-12) / 127 for seen in (keys, values)]

    def rounded(_: object, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        query, key, value, *rest = inputs
        for new, step in zip((key, value), steps, strict=True):
            fake_quantize_(new, Encoding(8, step, 128))
        return query, key, value, *rest

    block.get_submodule("attention").register_forward_pre_hook(rounded)


def _kl(checkpoint: Checkpoint, hidden: Tensor, rounded: Tensor) -> float:
    softmax = SlicedSoftmax(hidden.new_zeros(hidden.shape[2], dtype=torch.long))
    for part in checkpoint.vocabulary_slices():
        head = float_head(checkpoint.spec, checkpoint.head(part))
        with FastLinears(linear):
            softmax.add(0, part.start, head(torch.cat([hidden, rounded]))[0][:, 0])
    return float(softmax.finish()[0].mean())
