"""Measure what each width of a recurrent state costs, with the state rounded after every token.

python scripts/state_width.py
"""

from collections.abc import Callable

import numpy as np
from measure import print_row

from qexport.ir.block import Array

_TOKENS, _SIZE, _PARTS = 2048, 128, 4
# A head's decay, and the size of its values. Trained heads differ in both, and share one encoding.
_DECAYS = np.array([0.9999, 0.999, 0.9999, 0.9])[:, None, None]
_VALUE_SIZES = np.array([1, 1, 0.02, 0.02])[:, None, None]


def outputs(stored: Callable[[Array], Array]) -> tuple[Array, float]:
    """Run the delta rule. Give each token's outputs, and the state's largest value."""
    random, state = np.random.default_rng(0), np.zeros((len(_DECAYS), _SIZE, _SIZE))
    rows, largest = [], 0.0
    for _ in range(_TOKENS):
        query, key, value = random.normal(size=(3, len(_DECAYS), 1, _SIZE))
        key /= np.linalg.norm(key, axis=2, keepdims=True)
        state = state * _DECAYS
        update = random.uniform() * (value * _VALUE_SIZES - key @ state)
        state = stored(state + key.swapaxes(1, 2) @ update)
        rows.append(query @ state)
        largest = max(largest, np.abs(state).max())
    return np.array(rows), largest


def integers(bits: int, largest: float) -> Callable[[Array], Array]:
    step = 1.25 * largest / (1 << bits - 1)
    return lambda state: np.rint(state / step) * step


if __name__ == "__main__":
    wanted, largest = outputs(lambda state: state)
    widths = {f"uint{bits}": integers(bits, largest) for bits in (8, 16)}
    print("The worst head's dB, in each quarter of the tokens:")
    for name, stored in (widths | {"float16": lambda state: state.astype(np.float16)}).items():
        noise, signal = (
            np.square(x).reshape(_PARTS, -1, len(_DECAYS), _SIZE).sum((1, 3))
            for x in (outputs(stored)[0] - wanted, wanted)
        )
        print_row(name, *np.round(-10 * np.log10(noise / signal).max(1), 1))
