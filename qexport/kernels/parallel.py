"""Runs calibration windows in parallel threads.

A layer has many small ops, in which threads mostly wait for each other. So two windows with one
thread each are faster than one window at a time with two threads.
"""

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
    """Halve torch's threads, or each small op would wait for one that a compile job delays."""
    torch.set_num_threads(max(torch.get_num_threads() // 2, 1))


def map_windows(function: Callable[[int, Tensor], T], windows: Iterable[Tensor]) -> Iterator[T]:
    """Yield `function(number, window)` for each window, in order."""
    rest = enumerate(windows)
    if first := next(rest, None):
        yield from map_parts(lambda item: function(*item), chain([first], rest), first[1].device)


def map_parts(
    function: Callable[[Part], T], parts: Iterable[Part], device: torch.device
) -> Iterator[T]:
    """Yield `function(part)` for each part of some work on `device`, in order."""
    threads, rest = torch.get_num_threads(), iter(parts)
    first = list(islice(rest, windows_at_once(threads)))
    workers = len(first)  # with fewer parts, each gets more threads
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
