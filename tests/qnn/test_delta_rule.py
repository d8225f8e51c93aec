"""The delta rule on the emulator, against the recurrence itself in float64."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from qexport.ir.block import Encoding
from qexport.lower import delta_rule
from qexport.lower.builder import WEIGHTS_FILE, GraphBuilder, Value, WeightFile, element_type
from qexport.qnn.socs import find_soc

HEADS, SIZE = 4, 32
WIDE, UNIT = Encoding(16, 16 / 32768, 32768), Encoding(16, 1 / 65535, 0)
ENCODINGS = {"q": WIDE, "k": WIDE, "v": WIDE, "step": WIDE, "beta": UNIT, "real": UNIT}


def random_rows(tokens, steps, beta=1.0, key_spread=1.0):
    """A head decays by exp(-softplus(its step)). The keys of a head have a part in common."""
    random, wide = np.random.default_rng(0), (tokens, HEADS * SIZE)
    rows = {
        "q": random.normal(size=wide),
        "k": key_spread * random.normal(size=wide) + random.normal(size=wide[1]),
        "v": random.normal(size=wide),
        "step": random.normal(size=(tokens, HEADS)) / 4 + steps,
        "beta": beta * random.uniform(0.5, 1, size=(tokens, HEADS)),
        "real": np.ones((tokens, 1)),
    }
    return {name: ENCODINGS[name].quantize(x) for name, x in rows.items()}


def recurrence(integers):
    rows = {name: ENCODINGS[name].dequantize(x).astype(float) for name, x in integers.items()}
    state, outputs = np.zeros((HEADS, SIZE, SIZE)), []
    for q, k, v, step, beta, _ in zip(*rows.values(), strict=True):
        q, k, v = (x.reshape(HEADS, 1, SIZE) for x in (q, k, v))
        q, k = (x / np.linalg.norm(x, axis=2, keepdims=True) for x in (q, k))
        state = state / (1 + np.exp(step))[:, None, None]
        state = state + k.swapaxes(1, 2) @ (beta[:, None, None] * (v - k @ state))
        outputs.append((q @ state)[:, 0])
    return outputs / np.sqrt(np.mean(np.square(outputs), 2, keepdims=True) + 1e-12)


def _run(integers, tokens, folder, fault):
    from qexport.qnn.compiler import compile_binary

    if fault:
        setattr(delta_rule, fault, PLAIN_FORMS[fault])
    state = np.zeros((1, HEADS, SIZE, SIZE), np.float16)
    with (folder / WEIGHTS_FILE).open("wb") as stream:
        graph = GraphBuilder("rule", WeightFile(stream), tokens)
        for name, x in integers.items():
            graph.declare(name, "uint16", [1, 1, tokens, x.shape[1]], is_input=True)
        graph.declare("state", "float16", state.shape, is_input=True)
        graph.declare("output", "uint16", [1, 1, tokens, HEADS * SIZE], is_input=False)
        graph.declare("next", "float16", state.shape, is_input=False)
        constants = [
            Value(graph.stored(name, WIDE.quantize(x), element_type("uint16"), x.shape), WIDE)
            for name, x in {"log_rates": np.zeros(HEADS), "gain": np.ones(SIZE)}.items()
        ]
        inputs = [*map(Value, ENCODINGS, ENCODINGS.values()), Value("state", None), *constants]
        results = [Value("output", WIDE), Value("next", None)]
        delta_rule.lower_delta_rule(graph, results, *inputs, [HEADS, HEADS, SIZE, SIZE], 1e-12)
    (folder / "rule.onnx").write_bytes(graph.model.SerializeToString())
    session = compile_binary([folder / "rule.onnx"], find_soc("SM8750"), folder / "rule.bin")[
        "rule"
    ]
    outputs = []
    for start in range(0, len(integers["q"]), tokens):
        feed = {name: x[None, None, start : start + tokens] for name, x in integers.items()}
        output, state = session.run(["output", "next"], feed | {"state": state})
        outputs.append(WIDE.dequantize(output).reshape(tokens, HEADS, SIZE))
    return np.concatenate(outputs)


def decibels(integers, tokens, folder, fault=None, parts=1):
    """Of the worst head, in each part of the sequence."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        got = child.submit(_run, integers, tokens, folder, fault).result()
    wanted = recurrence(integers)
    noise, signal = (
        np.square(x).reshape(parts, -1, HEADS, SIZE).sum((1, 3)) for x in (got - wanted, wanted)
    )
    return -10 * np.log10(noise / signal).max(1)


def _by_powers(size, below):
    power = below * -np.tri(size, k=-1)
    inverse = power + np.eye(size)
    for _ in range(size.bit_length() - 2):
        power = power @ power
        inverse = inverse + inverse @ power
    return inverse


PLAIN_FORMS = {
    "_softplus": lambda x: x.op("Softplus"),
    "_decayed": lambda state, log_decay, written: state * log_decay.exp() + written,
    "_inverse": _by_powers,
}
NEAR_ONE = [-14, -10, -8.5, -7]  # decays from 0.999 to 0.999999


@pytest.mark.parametrize(("tokens", "least"), [(1, 38), (128, 50)])
def test_the_error_levels_off_with_decays_near_one(tmp_path, tokens, least):
    by_quarter = decibels(random_rows(2048, NEAR_ONE, beta=0.1), tokens, tmp_path, parts=4)
    assert by_quarter.min() > least
    assert by_quarter[3] > by_quarter[2] - 1.5


@pytest.mark.parametrize(
    ("fault", "tokens", "rows"),
    [
        ("_softplus", 16, random_rows(32, [-4, -2, 0, 12])),
        ("_decayed", 1, random_rows(256, [-8.5] * 4, beta=0.02)),
        ("_inverse", 136, random_rows(136, NEAR_ONE, key_spread=0.01)),  # a repeated token
    ],
)
def test_the_plain_forms_would_be_wrong(tmp_path, fault, tokens, rows):
    ours, plain = (decibels(rows, tokens, tmp_path, variant) for variant in (None, fault))
    assert ours > 38
    assert not plain > ours - 12
