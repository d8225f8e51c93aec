"""Run each compiled graph on the emulator, against the simulation of the quantized model.

Only the process that compiled a weight-shared graph can run it, so the compile task calls
`Verifier.measure`. What is done apart is the simulation, which needs torch, and which runs
beside the evaluation.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from qexport.cache.store import Entry
from qexport.evaluate import gates
from qexport.execution.events import Meter
from qexport.execution.session import Pending, Session
from qexport.execution.task import FileDigest, Task
from qexport.files import write_json
from qexport.genie.interface import Split, Variant
from qexport.model.spec import ModelSpec
from qexport.plan.estimates import evaluate_memory
from qexport.plan.planner import Plan
from qexport.report.results import GraphCheck
from qexport.stages.encoder import EncoderVerifier
from qexport.stages.load import Loaded
from qexport.stages.lower import Lowered
from qexport.stages.quantize import Quantized

Ratios = dict[str, float]  # each output's signal-to-noise ratio, in dB

_PROMPT_FILE = "prompt.json"


@dataclass(frozen=True)
class Verifier:
    spec: ModelSpec
    simulation: Entry
    encoder: EncoderVerifier | None = None

    @property
    def key(self) -> str:
        return self.simulation.group

    def measure(self, session: Any, lowered: Lowered, variant: Variant) -> Ratios:
        """Measure the worst of a graph's steps. `session` is the graph on the emulator."""
        from qexport.qnn.emulator import check_step
        from qexport.qnn.reference import Reference, steps

        folder = self.simulation.path
        prompt = json.loads((folder / _PROMPT_FILE).read_text())
        graph = (
            session,
            lowered.interface(variant.graph_name(lowered.split)),
            self.spec,
            lowered.split,
            variant,
        )
        measured = [
            check_step(*graph, step, Reference.load(folder, step))
            for step in steps(variant, len(prompt))
        ]
        return {name: min(ratios[name] for ratios in measured) for name in measured[0]}

    def judge(self, soc: str, split: Split, variant: Variant, ratios: Ratios) -> GraphCheck:
        return gates.judge_graph(soc, self.spec, split, variant, ratios)


@dataclass(frozen=True, kw_only=True)
class ReferenceTask(Task[None]):
    stage = "verify"
    packages = ("torch",)

    model: Quantized
    prompt: Sequence[int]
    variants: tuple[Variant, ...]
    device: str

    def input_files(self) -> list[Path]:
        return self.model.files.weight_files

    def depends_on(self, digest: FileDigest) -> object:
        return [self.model.digest, self.prompt, [asdict(variant) for variant in self.variants]]

    def items(self) -> dict[str, int]:
        return {}  # the graphs are counted as they are verified

    def build(self, folder: Path, meter: Meter) -> None:
        import torch

        from qexport.evaluate.sample import simulate_steps, usable_prompt
        from qexport.kernels.parallel import leave_room_for_compiles
        from qexport.qnn.reference import steps
        from qexport.quantize.device import open_on_device
        from qexport.runtime.models import SimulatedModel

        leave_room_for_compiles()
        checkpoint = open_on_device(self.model.files, self.model.spec, self.device, meter.warn)
        with torch.no_grad():
            model = SimulatedModel(self.model.open(), checkpoint)
            prompt = usable_prompt(model, self.prompt)
            chosen = [step for variant in self.variants for step in steps(variant, len(prompt))]
            references = simulate_steps(model, prompt, chosen)
        for step, reference in zip(chosen, references, strict=True):
            reference.save(folder, step)
        write_json(folder / _PROMPT_FILE, prompt)

    def result(self, entry: Entry) -> None:
        pass


def start_reference(
    session: Session, plan: Plan, loaded: Loaded, model: Quantized
) -> tuple[Verifier, Pending[None]] | tuple[None, None]:
    """Start the simulation, which runs beside the evaluation."""
    if not (plan.config.target.verify and plan.backend.RUNS_HERE) or session.stops_before("verify"):
        return None, None
    task = ReferenceTask(
        model=model,
        prompt=loaded.texts.probe_ids,
        variants=plan.variants,
        device=session.options.device,
        memory=evaluate_memory(plan.spec, plan.config),
    )
    encoder = EncoderVerifier(model.vision) if model.vision else None
    return Verifier(plan.spec, session.entry(task), encoder), session.start(task)
