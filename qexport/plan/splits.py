"""Cuts the blocks into splits that each fit a binary and a compile."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain, pairwise
from typing import Literal

from qexport.genie.interface import Split, Variant
from qexport.model.network import BlockSpec
from qexport.model.spec import ModelSpec
from qexport.plan import estimates
from qexport.plan.estimates import BlockSize, Sizes
from qexport.qnn.socs import MAX_BINARY_BYTES

_SIZE_MARGIN = 0.9  # for the error of the estimate
# Splits compile side by side, but each is one more call to the NPU for every token. So a few are
# cut for the compile's sake alone, whatever --jobs is: all machines make the same binaries.
_TWO_FROM_LAYERS, _TWO_FROM_SECONDS, _FOUR_FROM_SECONDS = 8, 60, 480
_SMALL_COMPILE_MEMORY = 3840 << 20  # two such compiles fit a laptop of 8 GiB
# Qualcomm's own bundles have 2 splits, and one more from each of these numbers of weights.
_MORE_SPLITS_FROM = (1e9, 3.5e9, 6e9)


class Splitter:
    def __init__(
        self, spec: ModelSpec, sizes: Sizes, variants: Sequence[Variant], memory: int
    ) -> None:
        """`sizes` has the blocks that are compiled."""
        self.spec, self.sizes, self.variants, self.memory = spec, sizes, variants, memory
        self.blocks = list(sizes.values())
        self.units = _units(spec, list(sizes), variants[-1].for_geniex)
        # The search asks about the same blocks again and again, and most layers are alike.
        self._memory = cache(lambda blocks: estimates.compile_memory(spec, blocks, variants))
        self._bytes = cache(
            lambda blocks: estimates.binary_bytes(spec, blocks, variants, worst=True)
        )

    def compile_memory(self, split: Split) -> int:
        return self._memory(self._of(split))

    def binary_bytes(self, split: Split) -> int:
        return self._bytes(self._of(split))

    def fits_a_binary(self, splits: Sequence[Split]) -> bool:
        return max(map(self.binary_bytes, splits)) <= MAX_BINARY_BYTES * _SIZE_MARGIN

    def fits(self, splits: Sequence[Split]) -> bool:
        return self.fits_a_binary(splits) and max(map(self.compile_memory, splits)) <= self.memory

    def fewest(self, at_least: int = 1) -> list[Split] | None:
        if not self.fits(self.cut(len(self.units))):
            return None
        counts = range(max(at_least, self._lower_bound()), len(self.units) + 1)
        return next(filter(self.fits, map(self.cut, counts)))

    def choose(self, count: int | Literal["auto"]) -> list[Split]:
        """Cut as `target.splits` asks. The result may not fit."""
        if count == "auto":
            return self._automatic() or self.cut(len(self.units))
        return self.cut(min(count, len(self.units)))

    @property
    def most_wanted(self) -> int:
        """Count the splits that Qualcomm gives a model of this size."""
        spec = self.spec  # a tied embedding is not counted twice in a model's size
        weights = sum(k.parameters for k in spec.layer_kinds) + spec.vocab_size * spec.hidden_size
        return min(2 + bisect_right(_MORE_SPLITS_FROM, weights), len(self.units))

    def with_memory(self, memory: int) -> "Splitter":
        return Splitter(self.spec, self.sizes, self.variants, memory)

    def _automatic(self) -> list[Split] | None:
        """Cut for a short and small compile up to `most_wanted`, and further only if forced."""
        largest_block = max(map(self.compile_memory, self.cut(len(self.units))))
        small = self.with_memory(min(self.memory, max(_SMALL_COMPILE_MEMORY, largest_block)))
        splits = small.fewest(min(self._side_by_side(), self.most_wanted))
        if splits and len(splits) <= self.most_wanted:
            return splits
        # Even out the memory, so that the cuts are the same with every budget that they fit.
        fewest = self.fewest(self.most_wanted)
        return fewest and self.cut(len(fewest), memory_first=True)

    def memory_for_fewer(self, splits: Sequence[Split]) -> tuple[int, int] | None:
        """If the budget forced more splits, give the number wanted and the memory that it needs."""
        if len(splits) <= self.most_wanted:
            return None
        wanted = self.with_memory(1 << 60).choose("auto")
        needed = max(map(self.compile_memory, wanted))
        return (len(wanted), needed) if len(wanted) < len(splits) else None

    def _side_by_side(self) -> int:
        """Count the splits that the time to compile and verify is worth."""
        seconds = self._seconds(self.blocks)
        if seconds >= _FOUR_FROM_SECONDS:
            return 4
        is_deep = self.spec.num_hidden_layers >= _TWO_FROM_LAYERS
        return 2 if is_deep or seconds >= _TWO_FROM_SECONDS else 1

    def cut(self, count: int, memory_first: bool = False) -> list[Split]:
        """Cut splits that are even in time, or else in memory, or else in size: the first way that
        fits.
        """
        ways = self._costs[memory_first:]
        cuts = [self._mended(_even(self.units, costs, count)) for costs in ways]
        return next(filter(self.fits, cuts), next(filter(self.fits_a_binary, cuts), cuts[-1]))

    def _mended(self, splits: list[Split]) -> list[Split]:
        """Leave the head alone in the last split, if the layers there have a state and no KV cache.

        Genie runs such a split only on a prompt's last step, so the state would miss the others.
        """
        *others, last = splits
        kinds = [
            self.spec.layer_kinds[block.layer] for block in last.blocks if block.layer is not None
        ]
        if not others or not kinds or not all(kind.has_state for kind in kinds):
            return splits
        before = replace(others.pop(), blocks=(*splits[-2].blocks, *last.blocks[:-1]))
        return [*others, before, replace(last, blocks=last.blocks[-1:])]

    @cached_property
    def _costs(self) -> tuple[Sequence[float], ...]:
        """Give each unit's time, compile memory and size."""
        units = [tuple(map(self.sizes.__getitem__, unit)) for unit in self.units]
        return (
            [self._seconds(unit) - self._seconds([]) for unit in units],
            [self._memory(unit) - self._memory(()) for unit in units],
            [sum(block.worst_bytes for block in unit) for unit in units],
        )

    def _seconds(self, blocks: Sequence[BlockSize]) -> float:
        """Estimate a block's time.

        Verification always counts, so that turning it off changes no binary.
        """
        compiling = estimates.compile_seconds(blocks, len(self.variants))
        return compiling + estimates.verify_seconds(self.spec, blocks, self.variants)

    def _lower_bound(self) -> int:
        """Count the splits if each is filled to the brim. No cut into fewer can fit."""
        count, memory, size = 1, self._memory(()), self._bytes(())
        for block in self.blocks:
            more_memory = self._memory((block,)) - self._memory(())
            more_size = self._bytes((block,)) - self._bytes(())
            memory, size = memory + more_memory, size + more_size
            if memory > self.memory or size > MAX_BINARY_BYTES * _SIZE_MARGIN:
                count, memory, size = count + 1, self._memory((block,)), self._bytes((block,))
        return count

    def _of(self, split: Split) -> tuple[BlockSize, ...]:
        return tuple(self.sizes[block] for block in split.blocks)


def _units(spec: ModelSpec, blocks: list[BlockSpec], for_geniex: bool) -> list[list[BlockSpec]]:
    """Group the blocks that no cut may part. GenieX passes no KV cache from split to split."""
    first_source = min(spec.kv_source_layers if for_geniex else (), default=None)
    units: list[list[BlockSpec]] = []
    for block in blocks:
        if first_source is not None and (block.layer or 0) > first_source:
            units[-1].append(block)
        else:
            units.append([block])
    return units


def _even(units: Sequence[list[BlockSpec]], costs: Sequence[float], count: int) -> list[Split]:
    """Cut `count` consecutive runs, the costliest of which is as cheap as it can be."""

    def starts(limit: float) -> list[int]:
        found, total = [0], 0.0
        for index, cost in enumerate(costs):
            needed_for_the_rest = len(costs) - index <= count - len(found)
            if index and (total + cost > limit or needed_for_the_rest):
                found.append(index)
                total = 0.0
            total += cost
        return found

    low, high = max(costs), sum(costs) * 1.001
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (low, middle) if len(starts(middle)) <= count else (middle, high)
    bounds = pairwise([*starts(high), len(costs)])
    runs = (tuple(chain.from_iterable(units[start:stop])) for start, stop in bounds)
    return [Split(n, count, blocks) for n, blocks in enumerate(runs, 1)]
