"""Makes what a block takes besides the hidden state: the mask, the position tables and the past."""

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

_MOST_POSITIONS = 32_768
_STEP = 512  # tokens a call; it bounds the memory of the attention scores


def calibrated_positions(spec: ModelSpec) -> int:
    """Give the number of positions over which the calibration's windows are spread."""
    return min(spec.max_position_embeddings, _MOST_POSITIONS)


def attention_mask(behind: Tensor, window: int | None) -> Tensor:
    """Make a [1, 1, T, P + T] mask from how far each token stands behind each new one."""
    hidden = behind < 0 if window is None else (behind < 0) | (behind >= window)
    return (hidden * MASKED)[None, None]


def rope_tables(spec: ModelSpec, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Compute cos and sin, [1, 1, T, pairs of every RoPE], in float64."""
    frequencies = [frequency for rope in spec.ropes for frequency in rope.frequencies]
    angles = (positions[:, None] * torch.tensor(frequencies, dtype=torch.float64))[None, None]
    return angles.cos(), angles.sin()


@lru_cache(maxsize=4)
def _causal_mask(tokens: int, past: int, window: int | None, device: torch.device) -> Tensor:
    behind = torch.arange(past, past + tokens)[:, None] - torch.arange(past + tokens)
    return attention_mask(behind, window).to(device)


def empty_past(spec: ModelSpec, layer: int, like: Tensor) -> Past:
    """Make a layer's carried tensors as they are at the start of a conversation."""
    return tuple(
        like.new_zeros(declared.input_shape(0, 0)) for declared in spec.layer_kinds[layer].carried
    )


def updated(tensor: TensorSpec, past: Tensor, output: Tensor) -> Tensor:
    """Give a carried tensor as the next step gets it."""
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
    """Pick what a layer declares of a step's tensors, and put its past with that."""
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
    """Make a layer's other inputs, for tokens whose sequence starts at position `offset`."""
    past = empty_past(spec, layer, hidden) if past is None else past
    carried = zip(spec.layer_kinds[layer].carried, past, strict=True)
    seen = next(
        (x.shape[declared.axis] for declared, x in carried if declared.carry is Carry.APPEND), 0
    )
    tokens = hidden.shape[2]
    mask = _causal_mask(tokens, seen, spec.sliding_windows[layer], hidden.device)
    tables = rope_tables(spec, torch.arange(tokens) + (offset + seen))
    return layer_inputs(spec, layer, mask, tables, past, hidden, given)


def advance(
    block: BlockFunction,
    spec: ModelSpec,
    layer: int,
    hidden: Tensor,
    forward_context: ForwardContext,
    past: Past | None = None,
) -> tuple[Tensor, Past]:
    """Run tokens through a layer after `past`. Returns their output, and the past with them."""
    outputs, past = [], empty_past(spec, layer, hidden) if past is None else past
    for number, step in enumerate(hidden.split(_STEP, 2)):
        given = forward_context.inputs(layer, number * _STEP, step.shape[2])
        output, *updates = block(step, *side_inputs(spec, layer, step, past, given=given))
        forward_context.keep(layer, updates)
        past = tuple(map(updated, spec.layer_kinds[layer].carried, past, updates))
        outputs.append(output)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2), past
