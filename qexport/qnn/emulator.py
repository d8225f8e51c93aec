"""Runs one step of a graph, on the HTP emulator or the CPU, against the simulation."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qexport.genie.interface import FULL, UNREAD, Port, Split, Variant, block_ports, layer_cache
from qexport.genie.qwen_drivers import PICTURE_MASK
from qexport.ir.block import Array, Encoding
from qexport.model.network import BlockSpec, Network
from qexport.model.spec import ModelSpec
from qexport.model.sublayers.declarations import TOKEN_INPUT, Carry
from qexport.qnn.reference import Reference, Step

_FLOAT16_STEP = 2.0**-14  # the smallest normal float16


def check_step(
    session: Any,
    interface: Mapping[str, Mapping[str, Any]],
    spec: Network,
    split: Split,
    variant: Variant,
    simulated: Callable[[Port, BlockSpec], Array],
    free_steps: int = 0,
    excused: Callable[[Sequence[BlockSpec]], Array] | None = None,
) -> dict[str, float]:
    """Measure each output's SQNR against the simulation, in dB.

    The split gets the simulation's inputs and KV cache, so only its own errors are measured. The
    first `free_steps` quantization steps of each value's error do not count. Nor does the relative
    squared error that `excused` gives for each token, after some blocks.
    """
    ports = [(port, b) for b in split.blocks for port in block_ports(spec, split, variant, b)]
    feed = {}
    for port, block in ports:
        if port.name in interface["inputs"] and port.name not in feed:
            real = simulated(port, block).reshape(port.shape)
            dtype, encoding = (interface["inputs"][port.name][key] for key in ("dtype", "encoding"))
            feed[port.name] = (
                Encoding(**encoding).quantize(real) if encoding else real.astype(dtype)
            )
    outputs = [(port, block) for port, block in ports if not port.is_input]
    with on_one_core():
        results = session.run([port.name for port, _ in outputs], feed)
    ratios = {}
    for (port, block), result in zip(outputs, results, strict=True):
        fields = interface["outputs"][port.name]["encoding"]
        got = Encoding(**fields).dequantize(result) if fields else result.astype(np.float32)
        wanted = simulated(port, block).reshape(port.shape)
        if port.tensor and port.tensor.carry is Carry.APPEND:
            got, wanted = (array.swapaxes(port.tensor.axis, -2) for array in (got, wanted))
        step = fields["scale"] if fields else _FLOAT16_STEP
        got = got - np.clip(got - wanted, -free_steps * step, free_steps * step)
        # A layer's caches and states come before its experts.
        earlier = split.blocks[: split.blocks.index(block) + (not port.tensor)]
        ratios[port.name] = decibels_by_token(got, wanted, step, excused and excused(earlier))
    return ratios


def cpu_session(graph: Path) -> Any:
    """Open a lowered graph on the CPU, to run each of its ops as it is written."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """Pin the emulator to one core.

    One of the emulator's threads does nearly all the work, and six spin while they wait for it.
    Kept on its core, they cannot slow other jobs or use up a container's quota.
    """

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


def probe_values(arrays: Mapping[str, Array], port: Port, block: BlockSpec) -> Array:
    """Give a port's values from a network's probe, whose arrays are named BLOCK.ROLE."""
    if port.role == UNREAD:
        return np.zeros(port.shape)
    values = arrays[f"{block.index}.{port.role}"]
    return values[list(port.rows)] if port.rows else values


def step_values(
    spec: ModelSpec,
    variant: Variant,
    step: Step,
    reference: Reference,
    port: Port,
    block: BlockSpec,
) -> Array:
    """Give the simulation's unquantized values at a port, to be reshaped to `port.shape`."""
    layer = block.layer or 0
    mask, slots, index = step.mask(spec.sliding_windows[layer]), step.slots, np.empty(0)
    if variant.sliding_slots:
        mask, slots, index = step.scattered(mask, layer_cache(spec, variant, layer)[1])
    elif port.name == FULL.mask:  # a graph that needs a sliding mask works it out from this one
        mask = step.mask(None)
    elif layer in variant.short_caches:
        mask, slots = step.shortened(mask, spec.sliding_window or 0)
    if port.role == TOKEN_INPUT:  # one input holds the embeddings of all layers
        unread = np.zeros_like(reference.by_layer[f"{layer}.{TOKEN_INPUT}"])  # by this split
        names = (f"{n}.{TOKEN_INPUT}" for n in range(spec.num_hidden_layers))
        return np.concatenate([reference.by_layer.get(name, unread) for name in names], -1)
    if (stored := reference.by_layer.get(f"{layer}.{port.role}")) is not None:
        if port.is_input and port.tensor and port.tensor.carry is Carry.APPEND:
            return stored.take(slots, port.tensor.axis)
        return stored
    values: dict[str, Callable[[], Array]] = {
        "input_ids": lambda: reference.ids,
        "hidden": lambda: reference.hidden[block.index - 1 if port.is_input else block.index],
        "mask": lambda: np.where(mask, 0, -np.inf),
        "index": lambda: index,
        PICTURE_MASK: lambda: np.zeros(port.shape),
        "cos": lambda: np.cos(step.angles(spec)),
        "sin": lambda: np.sin(step.angles(spec)),
        "logits": lambda: reference.logits[:, : spec.vocab_size],
    }
    return values[port.role]()


def decibels_by_token(
    got: Array, wanted: Array, step: float, excused: Array | None = None
) -> float:
    """Measure the SQNR per token, so that a token with large activations does not mask the rest.

    Both arrays are [..., tokens, channels], and `step` is the quantization step of `got`. The
    result is -10 log10 of the mean, over the tokens, of |got - wanted|^2 / |wanted|^2.
    """
    others = tuple(axis for axis in range(got.ndim) if axis != got.ndim - 2)
    noise, signal = np.square(got - wanted).sum(others), np.square(wanted).sum(others)
    # A token of zeros has no signal to measure against. It is right if it is within one step.
    noise[(signal == 0) & (np.abs(got).max(others) < 1.5 * step)] = 0
    errors = noise / (signal + 1e-30)
    if excused is not None and excused.any():  # a state's rows end with the step's tokens
        errors[-len(excused) :] = (errors[-len(excused) :] - excused).clip(0)
    error = np.nan_to_num(np.mean(errors), nan=1e10, posinf=1e10)
    return round(float(-10 * np.log10(error + 1e-10)), 1)
