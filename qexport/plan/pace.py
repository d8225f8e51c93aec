"""Measures in half a second how fast this machine is."""

import contextlib
import statistics
import timeit
from dataclasses import dataclass
from pathlib import Path

_SIZE = 1024
_REFERENCE_S = 0.0215  # what the loop below takes on the machine that the estimates were fitted on


@dataclass(frozen=True)
class Pace:
    flops: float  # of float32 matrix products, on all cores
    rough_flops: float  # of calibration's, which are in bfloat16 where the processor has it
    byte_flops: float  # the same where it may multiply bytes, as it does in most linears
    slowness: float  # of one core on all other work; 1 is the reference machine


def measure_pace() -> Pace:
    import numpy as np

    def count() -> None:
        sum(number * number % 7 for number in range(300_000))

    # On a shared core this loop swings by half from second to second, and a whole run does not. So
    # the measurement counts for half, and the reference machine for the other.
    slowness = (statistics.median(timeit.repeat(count, number=1, repeat=7)) / _REFERENCE_S) ** 0.5
    matrix = np.ones((_SIZE, _SIZE), np.float32)
    flops = (
        2 * _SIZE**3 / statistics.median(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=9))
    )
    features = ""
    with contextlib.suppress(OSError):
        features = Path("/proc/cpuinfo").read_text()
    if "avx512_bf16" in features:
        return Pace(flops, flops * 1.7, flops * 1.7, slowness)
    return Pace(flops, flops, flops * (1.4 if "avx2" in features else 1), slowness)
