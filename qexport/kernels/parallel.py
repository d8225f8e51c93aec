"""Runs windows side by side. A layer's many small ops keep threads waiting for each other, so
two windows on a thread each are faster than one on two."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain, islice
from typing import TypeVar

import torch
from torch import Tensor

from qexport.host import windows_at_once

T = TypeVar("T")
Part = TypeVar("Part")


@cache
def _pool(workers: int, threads_each: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads_each,))


def leave_room_for_compiles() -> None:
    """Halve the threads. Each small op of a step would wait for the one that a compile holds up."""
    torch.set_num_threads(max(torch.get_num_threads() // 2, 1))


def map_windows(function: Callable[[int, Tensor], T], windows: Iterable[Tensor]) -> Iterator[T]:
    """Yield `function(number, window)` for each window, in order."""
    rest = enumerate(windows)
    if first := next(rest, None):
        yield from map_parts(lambda own: function(*own), chain([first], rest), first[1].device)


def map_parts(
    function: Callable[[Part], T], parts: Iterable[Part], device: torch.device
) -> Iterator[T]:
    """Yield `function(part)` for each part of some work on `device`, in order."""
    threads, rest = torch.get_num_threads(), iter(parts)
    first = list(islice(rest, windows_at_once(threads)))
    workers = len(first)  # a few parts each get more threads
    if workers <= 1 or device.type != "cpu":
        yield from map(function, chain(first, rest))
        return
    pool = _pool(workers, threads // workers)
    pending = deque(pool.submit(function, part) for part in chain(first, islice(rest, workers)))
    del first
    while pending:
        result = pending.popleft().result()
        pending.extend(pool.submit(function, part) for part in islice(rest, 1))
        yield result
