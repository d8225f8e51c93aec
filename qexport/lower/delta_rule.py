"""Writes the gated delta rule in float16, whose precision follows each head's own size.

For each token, S = decay * S + outer(k, u), where u = beta * (v - decay * k S); the output is q S.
A prefill step takes a chunk of tokens at a time (Yang et al., 2024): the chunk's u are the solution
of one triangular system, so the state is read and written once for them all.

Rows are [1, heads, tokens, D], and the state is [1, heads, D of a key, D of a value].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from qexport.lower.builder import GraphBuilder, Value
from qexport.model.sublayers.delta_constants import CHUNK_TOKENS, L2_EPS

_FASTEST_DECAY = -16.0  # as a logarithm. Nothing is left after it, and a chunk's sum stays finite.
_NEAR_ONE = -1 / 16  # the logarithm from which a decay is worked out by its series
# log(1 + x) / x on [0, 1], from the highest power down. It is within 0.05%.
_LOG1P = (-0.07389, 0.25187, -0.48464, 0.99957)


@dataclass(frozen=True)
class _Half:
    """Is a tensor with no encoding, which the NPU computes in float16."""

    graph: GraphBuilder
    name: str

    def op(self, op: str, *others: Any, **fields: Any) -> "_Half":
        """Apply an op to it. The other inputs are tensors, names, or constants."""
        names = [self._name(other) for other in others]
        self.graph.node(op, [self.name, *names], [result := self.graph.temporary()], **fields)
        return _Half(self.graph, result)

    def _name(self, operand: Any) -> str:
        if isinstance(operand, _Half | str):
            return operand if isinstance(operand, str) else operand.name
        return self.graph.floats(operand)

    def __add__(self, other: Any) -> "_Half":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "_Half":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "_Half":
        return self.op("Mul", other)

    def __matmul__(self, other: Any) -> "_Half":
        return self.op("MatMul", other)

    def exp(self) -> "_Half":
        """The NPU's exponential of a large negative number is NaN."""
        return self.op("Max", _FASTEST_DECAY).op("Exp")

    def normed(self, heads: int, size: int, gain: Any, eps: float) -> "_Half":
        """Take each row's RMSNorm. The compiler's is wrong unless all the rows are on one axis."""
        rows = self.reshape(1, 1, -1, size).op("RMSNormalization", gain, epsilon=eps)
        return rows.reshape(1, heads, -1, size)

    def reshape(self, *shape: int) -> "_Half":
        return self.op("Reshape", self.graph.integers(shape))

    def permute(self, *order: int) -> "_Half":
        return self.op("Transpose", perm=order)

    def rows(self, start: int, stop: int) -> "_Half":
        return self.op("Slice", *(self.graph.integers([n]) for n in (start, stop, 2)))


def lower_delta_rule(graph: GraphBuilder, out: Sequence[Value], *arguments: Any) -> None:
    """Write `qexport::delta_rule`, whose arguments these are."""
    *values, (key_heads, heads, key_size, value_size), eps = arguments
    query, key, value, step, write, real, state, log_rates, gain = (
        _Half(graph, graph.dequantized(operand)) for operand in values
    )

    def unit_heads(x: _Half) -> _Half:
        x = x.reshape(1, -1, key_heads, key_size).permute(0, 2, 1, 3)
        x = x.normed(key_heads, key_size, np.full(key_size, key_size**-0.5), L2_EPS / key_size)
        repeats = [head * key_heads // heads for head in range(heads)]
        return x if heads == key_heads else x.op("Gather", graph.integers(repeats), axis=1)

    query, key = unit_heads(query), unit_heads(key)
    value = value.reshape(1, -1, heads, value_size).permute(0, 2, 1, 3)
    # Padding neither decays the state nor writes to it, even if its mask is a step away from 0.
    real = real.op("Round")
    log_decay = (_softplus(step) * log_rates.op("Exp") * real * -1).op("Max", _FASTEST_DECAY)
    log_decay, beta = (x.permute(0, 3, 2, 1) for x in (log_decay, write * real))
    rows, state = (query, key, value, log_decay, beta), state.op("Cast", to=TensorProto.FLOAT)
    outputs = []
    for start in range(0, graph.tokens, CHUNK_TOKENS):
        size = min(CHUNK_TOKENS, graph.tokens - start)
        chunk = rows if size == graph.tokens else [x.rows(start, start + size) for x in rows]
        output, state = _token(state, *chunk) if size == 1 else _chunk(size, state, *chunk)
        outputs.append(output)
    joined = outputs[0].op("Concat", *outputs[1:], axis=2) if outputs[1:] else outputs[0]
    normed = joined.normed(heads, value_size, gain, eps).permute(0, 2, 1, 3)
    graph.quantize(normed.reshape(1, 1, -1, heads * value_size).name, out[0])
    graph.node("Cast", [state.name], [out[1].name], to=TensorProto.FLOAT16)


def _softplus(x: _Half) -> _Half:
    """The NPU's own is 8% too high at -2, and in float16 log(1 + small) is all rounding."""
    small = (x.op("Abs") * -1).exp()
    total = small * _LOG1P[0]
    for coefficient in _LOG1P[1:]:
        total = (total + coefficient) * small
    return total + x.op("Relu")


def _decayed(state: _Half, log_decay: _Half, written: _Half) -> _Half:
    """Add the change to the state in one rounding. In float16, a decay of 0.9998 would be 1."""
    series = (log_decay * 0.5 + 1) * log_decay
    change = log_decay.op("Greater", _NEAR_ONE).op("Where", series, log_decay.exp() - 1)
    return state + (state * change + written)


def _token(
    state: _Half, query: _Half, key: _Half, value: _Half, log_decay: _Half, beta: _Half
) -> tuple[_Half, _Half]:
    update = (value - (key @ state) * log_decay.op("Exp")) * beta
    state = _decayed(state, log_decay, key.permute(0, 1, 3, 2) @ update)
    return query @ state, state


def _chunk(
    size: int, state: _Half, query: _Half, key: _Half, value: _Half, log_decay: _Half, beta: _Half
) -> tuple[_Half, _Half]:
    seen, earlier = np.tri(size), np.tri(size, k=-1)
    # Sums of the very tokens between two, since a difference of running sums would cancel.
    so_far = log_decay.permute(0, 1, 3, 2) * seen
    between = (so_far @ earlier).exp() * seen
    since_start = so_far @ np.ones((size, 1))
    kept, columns = since_start.exp(), key.permute(0, 1, 3, 2)
    inverse = _inverse(size, (key @ columns) * between * beta)
    updates = inverse @ ((value - (key @ state) * kept) * beta)
    output = (query @ state) * kept + ((query @ columns) * between) @ updates
    written = (columns * between.rows(size - 1, size)) @ updates
    return output, _decayed(state, since_start.rows(size - 1, size), written)


def _inverse(size: int, below: _Half) -> _Half:
    """Invert the matrix that has ones on its diagonal, and `below`'s values under it.

    The inverted blocks on the diagonal double in size, and no value on the way is much over 1. The
    shorter product (I - A)(I + A^2)(I + A^4)... overflows as soon as a token is repeated.
    """
    row, column = np.indices((size, size))

    def joining(width: int) -> _Half:
        """Keep, negated, what lies between the two blocks of each pair."""
        is_joint = (row // width == column // width + 1) & (row // width % 2 == 1)
        return below.op("Mul", -is_joint.astype(np.float32))

    inverse, width = joining(1).op("Add", np.eye(size)), 2
    while width < size:
        inverse, width = inverse + inverse @ joining(width) @ inverse, 2 * width
    return inverse
