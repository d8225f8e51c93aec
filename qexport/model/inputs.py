"""What a block takes besides the hidden state: the mask, the position tables and the past."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from qexport.model.decoder import MASKED
from qexport.model.spec import ModelSpec

BlockFunction = Callable[..., Sequence[Tensor]]
Past = tuple[Tensor, Tensor]

_STEP = 512  # tokens a call; it bounds the memory of the attention scores


def attention_mask(behind: Tensor, window: int | None) -> Tensor:
    """[1, 1, T, P + T], from how far each token stands behind each of the T new ones."""
    hidden = behind < 0 if window is None else (behind < 0) | (behind >= window)
    return (hidden * MASKED)[None, None]


def rope_tables(spec: ModelSpec, positions: Tensor) -> tuple[Tensor, Tensor]:
    """cos and sin, [1, 1, T, pairs of every RoPE], in float64."""
    frequencies = [frequency for rope in spec.ropes for frequency in rope.frequencies]
    angles = (positions[:, None] * torch.tensor(frequencies, dtype=torch.float64))[None, None]
    return angles.cos(), angles.sin()


@lru_cache(maxsize=4)
def _causal_mask(tokens: int, past: int, window: int | None, device: torch.device) -> Tensor:
    behind = torch.arange(past, past + tokens)[:, None] - torch.arange(past + tokens)
    return attention_mask(behind, window).to(device)


def side_inputs(
    spec: ModelSpec, layer: int, hidden: Tensor, past: Past | None = None, offset: int = 0
) -> tuple[Tensor, ...]:
    """Mask, cos, sin, past keys and past values for tokens whose sequence starts at `offset`."""
    if past is None:
        heads, size = spec.num_key_value_heads, spec.head_dim
        past = hidden.new_empty(heads, 1, size, 0), hidden.new_empty(heads, 1, 0, size)
    tokens, seen = hidden.shape[2], past[0].shape[3]
    cos, sin = rope_tables(spec, torch.arange(tokens) + (offset + seen))
    mask = _causal_mask(tokens, seen, spec.layer_windows[layer], hidden.device)
    return mask, cos.to(hidden), sin.to(hidden), *past


def advance(
    block: BlockFunction, spec: ModelSpec, layer: int, hidden: Tensor, past: Past | None = None
) -> tuple[Tensor, Past]:
    """Run tokens through a layer after `past`. Returns their output, and the past with them."""
    outputs = []
    for step in hidden.split(_STEP, 2):
        output, key, value = block(step, *side_inputs(spec, layer, step, past))
        if past is not None:
            key, value = torch.cat([past[0], key], 3), torch.cat([past[1], value], 2)
        past = key, value
        outputs.append(output)
    assert past is not None
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2), past
