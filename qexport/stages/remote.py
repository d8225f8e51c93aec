"""The jobs that talk to Qualcomm AI Hub."""

import tempfile
from pathlib import Path

from qexport.cache.store import Entry
from qexport.cache.versions import aihub_qairt_version
from qexport.execution.events import Meter, Notice
from qexport.qnn import hub_client
from qexport.qnn.socs import Soc
from qexport.stages.tasks import BINARY_FILE, CompileTask


def _journal(binary: Entry) -> Path:
    """Beside the binary's entry, where it outlives an attempt that fails or is killed."""
    return binary.path.with_name("journal")


def _notify(meter: Meter) -> hub_client.OnWait:
    return lambda text: meter.send(Notice(text))


def check_access(meter: Meter, soc: Soc) -> None:
    with meter.stage("plan"):
        hub_client.check_access(soc, aihub_qairt_version())


def _compile(meter: Meter, task: CompileTask, folder: Path, timeout_s: float) -> None:
    qairt, binary, journal = aihub_qairt_version(), folder / BINARY_FILE, _journal(task.binary)
    hub_client.compile_binary(
        task.graphs, task.soc, qairt, binary, journal, timeout_s, _notify(meter)
    )


def compile_remotely(meter: Meter, task: CompileTask, timeout_s: float) -> None:
    with meter.stage("compile"):
        cached = task.binary.ensure(lambda folder: _compile(meter, task, folder, timeout_s))
    meter.count("compile", len(task.variants), cached)


def profile(meter: Meter, task: CompileTask, timeout_s: float) -> dict[str, float]:
    """Seconds for one run of each of a binary's graphs on the device."""
    names = [graph.stem for graph in task.graphs]
    arguments = (task.soc, aihub_qairt_version(), _journal(task.binary), timeout_s, _notify(meter))
    with task.binary.locked():
        if not hub_client.is_linked(*arguments):
            with tempfile.TemporaryDirectory(dir=task.binary.path.parent) as scratch:
                _compile(meter, task, Path(scratch), timeout_s)
        return hub_client.profile_binary(names, *arguments)
