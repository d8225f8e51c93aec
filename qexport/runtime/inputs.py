"""Builds a block's inputs other than the hidden state: the mask, RoPE's tables and the past."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from qexport.model.spec import ModelSpec
from qexport.model.sublayers.declarations import Carry, TensorSpec
from qexport.model.sublayers.modules import MASKED
from qexport.runtime.context import SHIFTS, ForwardContext

BlockFunction = Callable[..., Sequence[Tensor]]
Past = tuple[Tensor, ...]  # a layer's carried tensors

_MAX_POSITIONS = 32_768
_STEP = 512  # tokens per call, which bounds the memory of the attention scores


def calibrated_positions(spec: ModelSpec) -> int:
    """Give the number of positions over which the calibration's windows are spread."""
    return min(spec.max_position_embeddings, _MAX_POSITIONS)


def attention_mask(distances: Tensor, window: int | None) -> Tensor:
    """Build a mask, [1, 1, T, P + T], from each query's position minus each key's, [T, P + T]."""
    is_masked = distances < 0 if window is None else (distances < 0) | (distances >= window)
    return (is_masked * MASKED)[None, None]


def rope_tables(spec: ModelSpec, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Compute cos and sin for `positions`, [T], as float64 [1, 1, T, pairs of all RoPEs]."""
    frequencies = [frequency for rope in spec.ropes for frequency in rope.frequencies]
    angles = (positions[:, None] * torch.tensor(frequencies, dtype=torch.float64))[None, None]
    return angles.cos(), angles.sin()


@lru_cache(maxsize=4)
def _causal_mask(tokens: int, past: int, window: int | None, device: torch.device) -> Tensor:
    distances = torch.arange(past, past + tokens)[:, None] - torch.arange(past + tokens)
    return attention_mask(distances, window).to(device)


def empty_past(spec: ModelSpec, layer: int, like: Tensor) -> Past:
    """Make a layer's carried tensors as they are at the start of a conversation."""
    return tuple(
        like.new_zeros(declared.input_shape(0, 0)) for declared in spec.layer_kinds[layer].carried
    )


def updated(tensor: TensorSpec, past: Tensor, output: Tensor) -> Tensor:
    """Return a carried tensor's value for the next step, given this step's `output`."""
    if tensor.carry is Carry.APPEND:
        return torch.cat([past, output], tensor.axis)
    return output[:, :, -past.shape[2] :].clone() if tensor.carry is Carry.SLIDE else output


def layer_inputs(
    spec: ModelSpec,
    layer: int,
    mask: Tensor,
    tables: Sequence[Tensor],
    past: Past,
    like: Tensor,
    given: Mapping[str, Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """Assemble the inputs that a layer declares, in order, on the device and dtype of `like`.

    `mask` is [1, 1, T, P + T], `tables` comes from `rope_tables`, and `like` is [1, 1, T, C].
    """
    kind, named = spec.layer_kinds[layer], {"mask": mask, "cos": tables[0], "sin": tables[1]}
    for sublayer in kind.sublayers:
        named |= sublayer.step_inputs(like)
    named |= {declared.name: tensor for declared, tensor in zip(kind.carried, past, strict=True)}
    named |= given or {}
    if SHIFTS in named:
        angles = named[SHIFTS] * torch.tensor(spec.ropes[0].frequencies, dtype=torch.float64)
        rotated = torch.complex(*tables) * torch.polar(torch.ones_like(angles), angles)
        named |= {"cos": rotated.real, "sin": rotated.imag}
    return tuple(named[declared.name].to(like) for declared in kind.tensors)


def side_inputs(
    spec: ModelSpec,
    layer: int,
    hidden: Tensor,
    past: Past | None = None,
    offset: int = 0,
    given: Mapping[str, Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """Build a layer's other inputs for `hidden`, [1, 1, T, C]. Positions start at `offset`."""
    past = empty_past(spec, layer, hidden) if past is None else past
    carried = zip(spec.layer_kinds[layer].carried, past, strict=True)
    past_tokens = next(
        (x.shape[declared.axis] for declared, x in carried if declared.carry is Carry.APPEND), 0
    )
    tokens = hidden.shape[2]
    mask = _causal_mask(tokens, past_tokens, spec.sliding_windows[layer], hidden.device)
    tables = rope_tables(spec, torch.arange(tokens) + (offset + past_tokens))
    return layer_inputs(spec, layer, mask, tables, past, hidden, given)


def advance(
    block: BlockFunction,
    spec: ModelSpec,
    layer: int,
    hidden: Tensor,
    forward_context: ForwardContext,
    past: Past | None = None,
) -> tuple[Tensor, Past]:
    """Run `hidden`, [1, 1, T, C], through a layer. Return its output and the updated past."""
    outputs, past = [], empty_past(spec, layer, hidden) if past is None else past
    for number, step in enumerate(hidden.split(_STEP, 2)):
        given = forward_context.inputs(layer, number * _STEP, step.shape[2])
        output, *updates = block(step, *side_inputs(spec, layer, step, past, given=given))
        forward_context.keep(layer, updates)
        past = tuple(map(updated, spec.layer_kinds[layer].carried, past, updates))
        outputs.append(output)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2), past
