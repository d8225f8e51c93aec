"""Runs one step of a compiled graph on the HTP emulator, and measures it against the simulation."""

import contextlib
import ctypes
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from qexport.genie.interface import SIDE_INPUTS, Split, Variant, cache_name, hidden_name
from qexport.ir.block import Array, Encoding
from qexport.model.spec import ModelSpec
from qexport.qnn.reference import Reference


def check_graph(
    session: Any,
    interface: Mapping[str, Mapping[str, Any]],
    spec: ModelSpec,
    split: Split,
    variant: Variant,
    reference: Reference,
) -> dict[str, float]:
    """Each output's signal-to-noise ratio, in dB.

    The split starts from the simulation's own inputs and past, so it answers for its errors alone.
    """
    total = min(len(reference.ids), variant.context)
    count = min(variant.tokens, total - 1)
    seen = min(total - count, variant.context - variant.tokens)
    new = slice(seen, seen + count)
    given, wanted = _step(spec, split, variant, reference, new)

    feed = {}
    for name, port in interface["inputs"].items():
        real = np.zeros(port["shape"], given[name].dtype)
        real[tuple(map(slice, given[name].shape))] = given[name]
        feed[name] = Encoding(**port["encoding"]).quantize(real) if port["encoding"] else real
    names = list(interface["outputs"])
    with _on_one_core():
        outputs = session.run(names, feed)
    ratios = {}
    for name, integers in zip(names, outputs, strict=True):
        encoding = Encoding(**interface["outputs"][name]["encoding"])
        got = encoding.dequantize(integers)
        got = got.swapaxes(2, 3) if name.startswith("past_key") else got
        ratios[name] = _decibels(got[..., :count, :], wanted[name], encoding.scale)
    return ratios


@contextlib.contextmanager
def _on_one_core() -> Iterator[None]:
    """One of the emulator's threads does nearly all the work, and six spin while they wait for it.
    Kept on its core, they cannot slow other jobs or use up a container's quota."""

    def allow(cores: set[int]) -> None:
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(int(thread), cores)

    before = os.sched_getaffinity(0)
    allow({ctypes.CDLL(None).sched_getcpu()} & before or before)
    try:
        yield
    finally:
        allow(before)


def _step(
    spec: ModelSpec, split: Split, variant: Variant, reference: Reference, new: slice
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Real inputs as Genie lays them out, before padding; and outputs with tokens on axis -2."""
    frequencies = [frequency for rope in spec.ropes for frequency in rope.frequencies]
    angles = np.outer(np.arange(new.start, new.stop), frequencies)[None, None]
    mask = np.full((variant.tokens, variant.context), -np.inf)
    mask[:, : new.start] = 0
    mask[:, -variant.tokens :][np.tril_indices(variant.tokens)] = 0
    given = {
        "input_ids": reference.ids[None, new],
        SIDE_INPUTS["mask"]: mask[None, None],
        SIDE_INPUTS["cos"]: np.cos(angles),
        SIDE_INPUTS["sin"]: np.sin(angles),
    }
    wanted = {"logits": reference.logits[None, new]}
    for block, hidden in enumerate(reference.hidden, 1):
        (given if block == split.start else wanted)[hidden_name(block)] = hidden[None, new]
    for layer, (keys, values) in enumerate(zip(reference.keys, reference.values, strict=True)):
        given[cache_name("key", layer, "in")] = keys[:, :, : new.start].swapaxes(2, 3)
        given[cache_name("value", layer, "in")] = values[:, :, : new.start]
        wanted[cache_name("key", layer, "out")] = keys[:, :, new]
        wanted[cache_name("value", layer, "out")] = values[:, :, new]
    return given, wanted


def _decibels(got: Array, wanted: Array, step: float) -> float:
    """Token by token, so that one with huge values hides nothing."""
    others = tuple(axis for axis in range(got.ndim) if axis != got.ndim - 2)
    noise, signal = np.square(got - wanted).sum(others), np.square(wanted).sum(others)
    # A token of zeros has no signal to measure against. It is right if it is within one step.
    noise[(signal == 0) & (np.abs(got).max(others) < 1.5 * step)] = 0
    return round(float(-10 * np.log10(np.mean(noise / (signal + 1e-30)) + 1e-10)), 1)
