"""The steps on which a compiled graph is verified, and what the simulation computes for them.

Together, a graph's steps cover the start of a conversation and the end of its context. Filling a
long KV cache by real prefill would cost as much as an evaluation. So the sample prompt is run once,
at the positions just before the step's, and each of its tokens fills a range of cache slots.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from qexport.genie.interface import Variant
from qexport.ir.block import Array, save_arrays
from qexport.model.network import BlockSpec
from qexport.model.spec import ModelSpec

# The sequence that a column of the mask belongs to: none, the one at the start of the context, or
# the one at its end.
_NO_SEQUENCE, _EARLY, _LATE = 0, 1, 2
# For each token, the relative squared error of a layer whose near ties of experts go the other way.
TIE_ERROR = "tie_error"
_TIE_GROWTH = 4  # in the layers after it


@dataclass(frozen=True)
class Step:
    """One inference step. A column of its mask is a KV cache slot or, after those, a new token."""

    name: str
    start: int  # the position at which the prompt is run to fill the cache
    slots: Array  # [cache] which of the prompt's tokens each slot holds
    tokens: Array  # [step] which of them the step is given
    positions: Array  # [columns]
    sequence_ids: Array  # [columns] a token attends only to tokens of the same sequence

    def mask(self, window: int | None) -> Array:
        """Make the mask, [step, columns], which is true where a token may attend."""
        rows = slice(len(self.slots), None)
        behind = self.positions[rows, None] - self.positions
        seen = (behind >= 0) & (behind < (window or len(self.positions)))
        return np.asarray(seen & (self.sequence_ids[rows, None] == self.sequence_ids))

    @property
    def real(self) -> Array:
        """Mark the tokens that may change a state, [step]. A prefill step ends in padding."""
        count = len(self.tokens)
        return (np.arange(count) < count - count // 8).astype(np.float32)

    def scattered(self, mask: Array, size: int) -> tuple[Array, Array, Array]:
        """Return the mask, the slots and the new tokens' indices, for a scatter-updated cache.

        `mask` is [step, columns], and the results are [step, size], [size] and [step]. The new
        tokens overwrite slots that hold other values, directly after the past that they see.
        """
        cache, new = len(self.slots), len(self.tokens)
        (seen,) = np.nonzero(mask[:, :cache].any(0))
        stop = (size + len(seen) - new) // 2
        index = stop + np.argsort(np.argsort(-self.sequence_ids[cache:], kind="stable"))
        scattered, slots = np.zeros((new, size), bool), np.resize(self.slots, size)
        scattered[:, stop - len(seen) : stop], scattered[:, index] = mask[:, seen], mask[:, cache:]
        slots[stop - len(seen) : stop] = self.slots[seen]
        return scattered, slots, index.astype(np.int32)

    def shortened(self, mask: Array, size: int) -> tuple[Array, Array]:
        """Return the mask and the slots of a cache that holds only the last `size` tokens."""
        cache = len(self.slots)
        held = int((self.sequence_ids[:cache] != _NO_SEQUENCE).sum())
        slots = max(held - size, 0) + np.arange(size)
        past = mask[:, slots % cache] & (slots < held)
        return np.concatenate([past, mask[:, cache:]], 1), self.slots[slots % cache]

    def angles(self, spec: ModelSpec) -> Array:
        """Compute the new tokens' RoPE angles, [1, 1, step, frequencies]."""
        frequencies = [frequency for rope in spec.ropes for frequency in rope.frequencies]
        return np.outer(self.positions[len(self.slots) :], frequencies)[None, None]


def steps(variant: Variant, prompt_length: int, full: bool) -> list[Step]:
    """List the steps to verify.

    The emulator is slow, so one step of several tokens has some at both ends of the context. Unless
    the verification is `full`, one step of a single token tests both the mask and the whole cache.
    """
    context, cache = variant.context, variant.context - variant.tokens
    early = min(prompt_length, variant.tokens // 2)
    late = variant.tokens - early
    first, last = np.arange(early), np.arange(context - late, context)
    name = f"{variant.role}-{context}"
    if variant.for_geniex:
        # Its sliding masks assume one conversation. A few of the slots are still unused.
        held, new = cache - cache // 8, np.arange(variant.tokens)
        is_held = np.arange(cache) < held
        step = Step(
            name=f"{name}-in-order",
            start=max(held - prompt_length, 0),
            slots=np.where(is_held, np.arange(cache) * prompt_length // held, prompt_length - 1),
            tokens=1 + new % (prompt_length - 1),
            positions=np.concatenate([np.arange(cache), held + new]),
            sequence_ids=np.repeat([_LATE, _NO_SEQUENCE, _LATE], [held, cache - held, len(new)]),
        )
        return [step]
    far = Step(
        name=f"{name}-far",
        start=max(context - late - prompt_length, 0),
        slots=np.arange(cache) * prompt_length // cache,
        tokens=np.concatenate([first, 1 + np.arange(late) % (prompt_length - 1)]),
        positions=np.concatenate([early + np.arange(cache), first, last]),
        sequence_ids=np.repeat([_LATE, _EARLY, _LATE], [cache, early, late]),
    )
    if variant.tokens > 1:
        return [far]
    if not full:
        # Every other slot is hidden, and holds a token that would change the result if seen.
        is_hidden = np.arange(cache + 1) % 2 != cache % 2
        slots = np.where(is_hidden[:-1], prompt_length - 1, far.slots)
        ids = np.where(is_hidden, _NO_SEQUENCE, _LATE)
        return [replace(far, name=f"{name}-masked", slots=slots, sequence_ids=ids)]
    seen = min(prompt_length - 1, cache)
    near = Step(
        name=f"{name}-near",
        start=0,
        slots=np.arange(cache) % prompt_length,  # the unused slots hold values for the mask to hide
        tokens=np.array([seen]),
        positions=np.append(np.arange(cache), seen),
        sequence_ids=np.repeat([_EARLY, _NO_SEQUENCE, _EARLY], [seen, cache - seen, 1]),
    )
    return [near, far]


@dataclass(frozen=True)
class Reference:
    """The simulation's values for one step of T tokens, after a prompt of P."""

    ids: Array  # [T]
    hidden: Array  # [blocks - 1, T, C]: what leaves the embedding and each layer
    logits: Array  # [T, vocabulary]; empty if the simulation stopped before the head
    # Keyed by LAYER.NAME: the KV caches and states after the prompt, the step's updates to them,
    # the inputs that differ between layers, and the applied adapter's parameters.
    by_layer: dict[str, Array]

    def tie_errors(self, blocks: Sequence[BlockSpec]) -> Array:
        """Give each token's relative squared error, [T], that near ties in these blocks explain."""
        errors = (self.by_layer.get(f"{block.layer}.{TIE_ERROR}", 0) for block in blocks)
        return np.asarray(_TIE_GROWTH * sum(errors, np.zeros(len(self.ids))))

    def save(self, folder: Path, step: Step) -> None:
        arrays = {name: array for name, array in vars(self).items() if name != "by_layer"}
        save_arrays(folder / f"{step.name}.safetensors", arrays | self.by_layer)

    @classmethod
    def load(cls, folder: Path, step: Step) -> "Reference":
        arrays = load_file(folder / f"{step.name}.safetensors")
        by_layer = {name: arrays.pop(name) for name in list(arrays) if "." in name}
        return cls(**arrays, by_layer=by_layer)
