"""Runs several sequences through a model at once, each with its own KV cache.

A block takes one row of tokens, so sequences are packed side by side in it, and the mask keeps
each from seeing the others. A prefix that they share, such as a system prompt, is there only once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from qexport.evaluate.models import Streamed, logits
from qexport.model.inputs import BlockFunction, Past, attention_mask, rope_tables
from qexport.model.spec import ModelSpec
from qexport.quantize.parallel import map_windows

SHARED = -1  # the owner of a token that every sequence in the pack sees

SPARE_SLOTS = 128
_ROWS = 256  # tokens a call; it bounds the memory of the attention scores


def _no_tokens() -> Tensor:
    return torch.empty(0, dtype=torch.long)


@dataclass
class Pack:
    """The tokens seen so far, in the order of the cache's slots."""

    owners: Tensor = field(default_factory=_no_tokens)
    positions: Tensor = field(default_factory=_no_tokens)
    # By layer, with room to spare: caches that grew a token at a time would fragment the heap.
    pasts: dict[int, Past] = field(default_factory=dict)

    def branch(self) -> "Pack":
        """Another that goes on from this one's tokens."""
        seen = len(self.owners)
        pasts = {n: (k[..., :seen], v[:, :, :seen]) for n, (k, v) in self.pasts.items()}
        # The slices have no room to spare, so it copies them before it writes.
        return Pack(self.owners, self.positions, pasts)

    def rewind(self, length: int) -> None:
        self.owners, self.positions = self.owners[:length], self.positions[:length]

    def append(self, owner: int, count: int) -> None:
        seen = int(((self.owners == owner) | (self.owners == SHARED)).sum())
        self.owners = torch.cat([self.owners, torch.full((count,), owner)])
        self.positions = torch.cat([self.positions, torch.arange(seen, seen + count)])

    def through(self, block: BlockFunction, spec: ModelSpec, layer: int, hidden: Tensor) -> Tensor:
        """Run the tokens that were appended last through a layer."""
        heads, size, outputs = spec.num_key_value_heads, spec.head_dim, []
        empty = hidden.new_empty(heads, 1, size, 0), hidden.new_empty(heads, 1, 0, size)
        keys, values = self.pasts.get(layer, empty)
        if (missing := len(self.owners) - keys.shape[3]) > 0:
            more = missing + SPARE_SLOTS
            keys, values = pad(keys, (0, more)), pad(values, (0, 0, 0, more))
            self.pasts[layer] = keys, values
        seen = len(self.owners) - hidden.shape[2]
        for step in hidden.split(_ROWS, 2):
            rows = slice(seen, seen + step.shape[2])
            owners, positions = self.owners[: rows.stop], self.positions[: rows.stop]
            visible = (owners == owners[rows, None]) | (owners == SHARED)
            behind = (positions[rows, None] - positions).where(visible, -1)
            mask = attention_mask(behind, spec.layer_windows[layer])
            sides = mask, *rope_tables(spec, positions[rows])
            past = keys[..., :seen], values[:, :, :seen]
            output, keys[..., rows], values[:, :, rows] = block(
                step, *(side.to(step) for side in sides), *past
            )
            outputs.append(output)
            seen = rows.stop
        return torch.cat(outputs, 2)


Feed = tuple[Pack, dict[int, Sequence[int]]]  # the new tokens of each of its sequences


def next_logits(
    model: Streamed, feeds: Sequence[Feed], on_layer: Callable[[], None] = lambda: None
) -> Tensor:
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
        on_layer()
    ends = [torch.tensor([*map(len, tokens.values())]).cumsum(0) - 1 for _, tokens in feeds]
    return logits(model, torch.cat([x[:, :, at] for x, at in zip(hidden, ends, strict=True)], 2))
