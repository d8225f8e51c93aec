"""Runs several sequences through a model at once, each with its own KV cache.

A block takes one row of tokens, so sequences are packed side by side in it, and the mask keeps
each from seeing the others. A prefix that they share, such as a system prompt, is there only once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qexport.evaluate.models import Streamed, logits
from qexport.model.decoder import MASKED
from qexport.model.inputs import BlockFunction, Past
from qexport.model.spec import ModelSpec
from qexport.quantize.parallel import map_windows

SHARED = -1  # the owner of a token that every sequence in the pack sees

_ROWS = 256  # tokens a call; it bounds the memory of the attention scores


def _no_tokens() -> Tensor:
    return torch.empty(0, dtype=torch.long)


@dataclass
class Pack:
    """The tokens seen so far, in the order of the cache's slots."""

    owners: Tensor = field(default_factory=_no_tokens)
    positions: Tensor = field(default_factory=_no_tokens)
    pasts: dict[int, Past] = field(default_factory=dict)  # by layer

    def branch(self, length: int | None = None) -> "Pack":
        """Another that goes on from this one's first tokens."""
        pasts = {n: (k[..., :length], v[:, :, :length]) for n, (k, v) in self.pasts.items()}
        return Pack(self.owners[:length], self.positions[:length], pasts)

    def append(self, owner: int, count: int) -> None:
        seen = int(((self.owners == owner) | (self.owners == SHARED)).sum())
        self.owners = torch.cat([self.owners, torch.full((count,), owner)])
        self.positions = torch.cat([self.positions, torch.arange(seen, seen + count)])

    def through(self, block: BlockFunction, spec: ModelSpec, layer: int, hidden: Tensor) -> Tensor:
        """Run the tokens that were appended last through a layer."""
        heads, size, outputs = spec.num_key_value_heads, spec.head_dim, []
        empty = hidden.new_empty(heads, 1, size, 0), hidden.new_empty(heads, 1, 0, size)
        keys, values = self.pasts.get(layer, empty)
        frequencies = torch.tensor(
            [f for r in spec.ropes for f in r.frequencies], dtype=torch.float64
        )
        for step in hidden.split(_ROWS, 2):
            rows = slice(keys.shape[3], keys.shape[3] + step.shape[2])
            owners, positions = self.owners[: rows.stop], self.positions[: rows.stop]
            behind = positions[rows, None] - positions
            visible = (owners == owners[rows, None]) | (owners == SHARED)
            visible &= (behind >= 0) & (behind < (spec.layer_windows[layer] or rows.stop))
            angles = (positions[rows, None] * frequencies)[None, None]
            sides = (~visible[None, None] * MASKED, angles.cos(), angles.sin())
            output, key, value = block(step, *(side.to(step) for side in sides), keys, values)
            keys, values = torch.cat([keys, key], 3), torch.cat([values, value], 2)
            outputs.append(output)
        self.pasts[layer] = keys, values
        return torch.cat(outputs, 2)


Feed = tuple[Pack, dict[int, Sequence[int]]]  # the new tokens of each of its sequences


def next_logits(model: Streamed, feeds: Sequence[Feed]) -> Tensor:
    """[sequences, vocabulary]: what follows each one's new tokens. Each layer is read once."""
    for pack, tokens in feeds:
        for owner, ids in tokens.items():
            pack.append(owner, len(ids))
    rows = [[token for ids in tokens.values() for token in ids] for _, tokens in feeds]
    hidden = list(model.embed(rows))
    for layer in range(model.spec.num_hidden_layers):
        block = model.layer(layer)

        def run(n: int, x: Tensor, block: BlockFunction = block, layer: int = layer) -> Tensor:
            return feeds[n][0].through(block, model.spec, layer, x)

        hidden = list(map_windows(run, hidden))
    ends = [torch.tensor([*map(len, tokens.values())]).cumsum(0) - 1 for _, tokens in feeds]
    return logits(model, torch.cat([x[:, :, at] for x, at in zip(hidden, ends, strict=True)], 2))
