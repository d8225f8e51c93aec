"""The jobs that talk to Qualcomm AI Hub."""

import tempfile
from pathlib import Path

from qexport.cache.store import Entry
from qexport.events import Meter
from qexport.qnn import aihub
from qexport.socs import Soc
from qexport.stages.tasks import BINARY_FILE, CompileTask


def _device(soc: Soc) -> str:
    assert soc.aihub_device  # the plan has checked
    return soc.aihub_device


def _journal(binary: Entry) -> Path:
    """Beside the binary's entry, where it outlives an attempt that fails or is killed."""
    return binary.path.with_name("journal")


def check_access(meter: Meter, soc: Soc) -> None:
    with meter.stage("plan"):
        aihub.check_access(_device(soc))


def _compile(task: CompileTask, folder: Path, timeout_s: float) -> None:
    journal = _journal(task.binary)
    aihub.compile_binary(task.graphs, _device(task.soc), folder / BINARY_FILE, journal, timeout_s)


def compile_remotely(meter: Meter, task: CompileTask, timeout_s: float) -> None:
    with meter.stage("compile"):
        cached = task.binary.ensure(lambda folder: _compile(task, folder, timeout_s))
    meter.count("compile", len(task.variants), cached)


def profile(meter: Meter, task: CompileTask, timeout_s: float) -> dict[str, float]:
    """Seconds for one run of each of a binary's graphs on the device."""
    names = [graph.stem for graph in task.graphs]
    arguments = (names, _device(task.soc), _journal(task.binary), timeout_s)
    with task.binary.locked():
        if not aihub.is_linked(_device(task.soc), _journal(task.binary)):
            with tempfile.TemporaryDirectory(dir=task.binary.path.parent) as scratch:
                _compile(task, Path(scratch), timeout_s)
        return aihub.profile_binary(*arguments)
