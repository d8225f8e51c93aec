"""compile and verify with the local compiler; and the two small compiles that come before."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from qexport.cache.store import Entry
from qexport.execution.events import Meter
from qexport.files import write_json
from qexport.genie.interface import WEIGHTS_FILE, Split
from qexport.ir.block import Encoding, Op, QuantizedBlock, Weight
from qexport.model.spec import ModelSpec
from qexport.qnn.compiler import compile_binary
from qexport.qnn.emulator import check_graph
from qexport.qnn.reference import Reference
from qexport.qnn.socs import Soc
from qexport.stages.tasks import (
    BINARY_FILE,
    CHECKS_FILE,
    INTERFACE_FILE,
    REFERENCE_FILE,
    CompileTask,
    Trial,
)


def compile_and_verify(meter: Meter, task: CompileTask) -> None:
    """One job, because only the process that compiled a weight-shared graph can run it."""
    sessions: dict[str, Any] = {}

    def compile_into(folder: Path) -> None:
        sessions.update(compile_binary(task.graphs, task.soc, folder / BINARY_FILE))

    def verify_into(folder: Path) -> None:
        assert task.reference
        if not sessions:  # the binary was cached, and the same input compiles to the same bytes
            compile_into(folder)
            (folder / BINARY_FILE).unlink()
        interfaces = json.loads((task.lowered.path / INTERFACE_FILE).read_text())
        reference = Reference.load(task.reference.path / REFERENCE_FILE)
        checks = {
            name: check_graph(session, interfaces[name], task.spec, task.split, variant, reference)
            for (name, session), variant in zip(sessions.items(), task.variants, strict=True)
        }
        write_json(folder / CHECKS_FILE, checks)

    # The lock is held throughout, so that whoever waits for it finds the checks done as well.
    with task.binary.locked():
        with meter.stage("compile"):
            if not (cached := task.binary.is_whole()):
                with task.binary.writing() as folder:
                    compile_into(folder)
        meter.count("compile", len(task.variants), cached)
        if task.checks:
            with meter.stage("verify"):
                cached = task.checks.ensure(verify_into)
            meter.count("verify", len(task.variants), cached)


def probe(meter: Meter, entry: Entry, soc: Soc) -> None:
    """Compile a single linear, to learn at once whether the compiler runs and knows the chip."""
    from qexport.lower.builder import GraphBuilder, Value, WeightFile
    from qexport.lower.ops import lower_block

    encoding, size = Encoding(16, 1 / 256, 32768), 32
    weight = Weight.signed(np.eye(size, dtype=np.int8), 8, np.ones((size, 1), np.float32))
    linear = Op("linear", ("x", "weight"), ("y",))
    block = QuantizedBlock(
        ("x",), ("y",), (linear,), {"x": encoding, "y": encoding}, {"weight": weight}
    )

    def build(folder: Path) -> None:
        with (folder / WEIGHTS_FILE).open("wb") as stream:
            graph = GraphBuilder("probe", WeightFile(stream))
            for name in "xy":
                graph.declare(Value(name, encoding), [1, 1, 1, size], is_input=name == "x")
            lower_block(graph, block, "probe", {"x": "x", "y": "y"})
        (folder / "probe.onnx").write_bytes(graph.model.SerializeToString())
        compile_binary([folder / "probe.onnx"], soc, folder / BINARY_FILE)

    with meter.stage("plan"):
        cached = entry.ensure(build)
    meter.count("plan", 1, cached)


def compile_trial(meter: Meter, folder: Path, spec: ModelSpec, trial: Trial) -> None:
    """Compile the one layer that is saved in `folder`."""
    from qexport.lower.split import lower_split

    with meter.stage("plan"):
        split = Split(1, 1, 1, 2)
        (name,) = lower_split(
            lambda _: QuantizedBlock.load(folder), spec, split, [trial.variant], folder
        )
        compile_binary([folder / f"{name}.onnx"], trial.soc, folder / BINARY_FILE)
