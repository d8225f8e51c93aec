"""Times one step of a lowered graph on the cycle simulator inside Qualcomm's compiler.

The result is deterministic and needs no device. Like the compiler, it must run in a child process.
"""

import contextlib
import csv
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime

from qexport.errors import CompilerError
from qexport.qnn.compiler import as_lowered, session_options
from qexport.qnn.socs import SIMULATED_SOC_MODELS

_TIME = "Simulated (Accelerator exec time us)"
_READ, _SPILLED, _FILLED = "Input Fill", "Intermediate Spill", "Intermediate Fill"


@dataclass(frozen=True)
class SimulatedStep:
    microseconds: int
    read_bytes: int  # weights and inputs, from DDR
    spilled_bytes: int  # intermediate results that did not fit in VTCM, written to DDR
    filled_bytes: int  # spilled results that were read back from DDR


def simulate_step(graph: Path, soc_model: int, vtcm_mb: int | None = 8) -> SimulatedStep:
    """Compile an ONNX file with the options of a real build, and read the simulator's report."""
    onnxruntime.disable_telemetry_events()
    graph = graph.absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        report = Path(scratch) / "profile.csv"
        options = session_options(
            f"simulated_{uuid.uuid4().hex}",
            soc_model,
            vtcm_mb,
            Path(scratch),
            profiling_level="basic",
            profiling_file_path=str(report),
        )
        try:
            with as_lowered(onnx.load(graph, load_external_data=False).graph):
                onnxruntime.InferenceSession(str(graph), options, enable_fallback=False)
        except Exception as error:  # onnxruntime's errors share no base class
            raise CompilerError(f"{graph.stem}: {error}") from error
        lines = report.read_text().splitlines() if report.exists() else []
    events = {row[-1]: row[2] for row in csv.reader(lines) if len(row) > 2}
    if _TIME not in events:
        raise CompilerError(
            f"Qualcomm's compiler has no cycle simulator for soc_model {soc_model}. "
            f"From QAIRT 2.50 on, it has one for {', '.join(map(str, SIMULATED_SOC_MODELS))}."
        )
    return SimulatedStep(*(int(events[name]) for name in (_TIME, _READ, _SPILLED, _FILLED)))
