"""Run each compiled graph on the emulator, against the simulation of the quantized model.

Only the process that compiled a weight-shared graph can run it, so the compile task calls
`Verifier.measure`. The simulation needs torch, so it is a separate task, which runs beside the
evaluation.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from qexport.cache.store import Entry
from qexport.execution.events import Meter
from qexport.execution.session import Pending, Session
from qexport.execution.task import FileDigest, Task
from qexport.files import write_json
from qexport.genie.interface import Variant
from qexport.plan.estimates import evaluate_memory
from qexport.plan.planner import Plan
from qexport.stages.load import Loaded
from qexport.stages.lower import Lowered
from qexport.stages.quantize import Quantized

_PROMPT_FILE = "prompt.json"


@dataclass(frozen=True)
class Verifier:
    model: Quantized
    simulation: Entry

    @property
    def key(self) -> list[str]:
        return [self.simulation.group, self.model.whole_digest]

    def measure(self, session: Any, lowered: Lowered, variant: Variant) -> dict[str, float]:
        """Measure each output's lowest SQNR, in dB. `session` is the graph on the emulator.

        A network with a probe is run once on that. The decoder is run on each simulated step.
        """
        from safetensors.numpy import load_file

        from qexport.qnn.emulator import check_step, step_values
        from qexport.qnn.reference import Reference, steps

        spec, split, folder = self.model.spec, lowered.split, self.simulation.path
        interface = lowered.interface(variant.graph_name(split))
        check = partial(check_step, session, interface, spec, split, variant)
        if probe := self.model.networks[split.network].probe:
            arrays = load_file(probe)
            return check(lambda port, block: arrays[f"{block.index}.{port.role}"])
        measured = [
            check(partial(step_values, spec, variant, step, Reference.load(folder, step)))
            for step in steps(variant, len(json.loads((folder / _PROMPT_FILE).read_text())))
        ]
        return {name: min(ratios[name] for ratios in measured) for name in measured[0]}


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
        from qexport.qnn.reference import steps
        from qexport.quantize.device import open_on_device
        from qexport.runtime.models import SimulatedModel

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


def start_verifier(
    session: Session, plan: Plan, loaded: Loaded, model: Quantized
) -> Pending[Verifier | None]:
    """Start the simulation that the binaries are verified against, if this run verifies them."""
    if not (plan.config.target.verify and plan.backend.RUNS_HERE) or session.stops_before("verify"):
        return Pending(None, lambda: None)
    task = ReferenceTask(
        model=model,
        prompt=loaded.texts.probe_ids,
        variants=plan.variants,
        device=session.options.device,
        memory=evaluate_memory(plan.spec, plan.config),
    )
    return Pending(session.start(task).job, partial(Verifier, model, session.entry(task)))
