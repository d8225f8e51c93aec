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


@lru_cache(maxsize=4)
def _causal_mask(tokens: int, past: int, window: int | None, device: torch.device) -> Tensor:
    behind = torch.arange(past, past + tokens)[:, None] - torch.arange(past + tokens)
    hidden = (behind < 0) | (behind >= (window or past + tokens))
    return (hidden * MASKED).to(device)[None, None]


def side_inputs(
    spec: ModelSpec, layer: int, hidden: Tensor, past: Past | None = None, offset: int = 0
) -> tuple[Tensor, ...]:
    """Mask, cos, sin, past keys and past values for tokens whose sequence starts at `offset`."""
    if past is None:
        heads, size = spec.num_key_value_heads, spec.head_dim
        past = hidden.new_empty(heads, 1, size, 0), hidden.new_empty(heads, 1, 0, size)
    tokens, seen = hidden.shape[2], past[0].shape[3]
    frequencies = [frequency for rope in spec.ropes for frequency in rope.frequencies]
    positions = torch.arange(tokens, dtype=torch.float64) + (offset + seen)
    angles = (positions[:, None] * torch.tensor(frequencies, dtype=torch.float64))[None, None]
    mask = _causal_mask(tokens, seen, spec.layer_windows[layer], hidden.device)
    return mask, angles.cos().to(hidden), angles.sin().to(hidden), *past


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
