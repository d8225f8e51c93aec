"""Simulate the steps that a graph must reproduce, and measure a graph against them.

Only the process that compiled a weight-shared graph can run it, so the compile task calls
`Verifier.measure`. The simulation needs torch, so it is a separate task.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from qexport.cache.code import code_digest
from qexport.cache.store import Entry
from qexport.config.rules import linear_modules
from qexport.execution.events import Meter
from qexport.execution.session import Pending, Session
from qexport.execution.task import FileDigest, Task
from qexport.files import write_json
from qexport.genie.interface import Split, Variant
from qexport.model.network import BlockSpec
from qexport.model.spec import ModelSpec
from qexport.plan.estimates import evaluate_memory
from qexport.plan.planner import Plan
from qexport.plan.speculation import forecast_levels
from qexport.stages.blockwise import QuantizedNetwork
from qexport.stages.load import Loaded
from qexport.stages.lower import Lowered
from qexport.stages.quantize import Quantized

_PROMPT_FILE, _REPRESENTATIVES_FILE = "prompt.json", "representatives.json"


@dataclass(frozen=True, kw_only=True)
class ReferenceTask(Task[Entry]):
    stage = "verify"
    packages = ("torch",)

    model: Quantized  # or its first blocks
    prompt: Sequence[int]
    variants: tuple[Variant, ...]
    full: bool
    device: str

    def input_files(self) -> list[Path]:
        return self.model.files.weight_files

    def depends_on(self, digest: FileDigest) -> object:
        return [self.model.digest, self.prompt, list(map(asdict, self.variants)), self.full]

    def items(self) -> dict[str, int]:
        return {}  # the graphs are counted as they are verified

    def build(self, folder: Path, meter: Meter) -> None:
        import torch

        from qexport.evaluate.sample import simulate_steps, usable_prompt
        from qexport.kernels.parallel import reproducible
        from qexport.qnn.reference import steps
        from qexport.quantize.device import open_on_device
        from qexport.runtime.models import SimulatedModel

        checkpoint = open_on_device(self.model.files, self.model.spec, self.device, meter.warn)
        with torch.no_grad(), reproducible():  # its small ops would wait for each other's threads
            model = SimulatedModel(self.model.open(), checkpoint)
            prompt = usable_prompt(model, self.prompt)
            chosen = [
                step for each in self.variants for step in steps(each, len(prompt), self.full)
            ]
            references = simulate_steps(model, prompt, chosen)
        for step, reference in zip(chosen, references, strict=True):
            reference.save(folder, step)
        write_json(folder / _PROMPT_FILE, prompt)
        if len(self.model.blocks) == len(model.spec.blocks):
            write_json(folder / _REPRESENTATIVES_FILE, self._representatives())

    def _representatives(self) -> list[int]:
        from qexport.ir.block import QuantizedBlock
        from qexport.qnn.representatives import representatives

        spec, folders = self.model.spec, self.model.folders
        layers = {b: QuantizedBlock.load(folders[b.index], with_weights=False) for b in spec.layers}
        formats = {name: m.format for name, m in linear_modules(spec, self.model.recipe).items()}
        return [block.index for block in representatives(spec, self.variants[-1], layers, formats)]

    def result(self, entry: Entry) -> Entry:
        return entry


@dataclass(frozen=True)
class ProbeVerifier:
    """Measures a network's graph on the one input that was simulated with its last block."""

    network: QuantizedNetwork

    def key(self, split: Split) -> list[str]:
        return [self.network.digest, code_digest(__name__, None)]

    def measure(self, session: Any, lowered: Lowered, variant: Variant) -> dict[str, float]:
        from safetensors.numpy import load_file

        from qexport.qnn.emulator import check_step, probe_values

        assert self.network.probe
        graph = lowered.interface(variant.graph_name(lowered.split)), lowered.spec, lowered.split
        values = partial(probe_values, load_file(self.network.probe))
        return check_step(session, *graph, variant, values)


@dataclass(frozen=True)
class Verifier:
    reference: ReferenceTask
    simulation: Entry

    @property
    def model(self) -> Quantized:
        return self.reference.model

    @property
    def representatives(self) -> list[BlockSpec]:
        indices = json.loads((self.simulation.path / _REPRESENTATIVES_FILE).read_text())
        return [self.model.spec.blocks[index] for index in indices]

    def of(self, split: Split) -> "Verifier | ProbeVerifier":
        network = self.model.networks[split.network]
        return ProbeVerifier(network) if network.probe else self

    def key(self, split: Split) -> list[str]:
        """Identify what a split is measured against. The blocks after it make no difference."""
        earlier = replace(self.reference, model=self.model.up_to(split.blocks[-1]))
        return [earlier.key(lambda _: None)]

    def measure(
        self, session: Any, lowered: Lowered, variant: Variant, free_steps: int = 0
    ) -> dict[str, float]:
        """Measure each output's lowest SQNR over the simulated steps. `session` runs the graph."""
        from qexport.qnn.emulator import check_step, step_values
        from qexport.qnn.reference import Reference, steps

        spec, split, folder = lowered.spec, lowered.split, self.simulation.path
        interface = lowered.interface(variant.graph_name(split))
        check = partial(check_step, session, interface, spec, split, variant, free_steps=free_steps)
        assert isinstance(spec, ModelSpec)
        prompt = json.loads((folder / _PROMPT_FILE).read_text())
        measured = []
        for step in steps(variant, len(prompt), self.reference.full):
            simulated = Reference.load(folder, step)
            values = partial(step_values, spec, variant, step, simulated)
            measured.append(check(values, excused=simulated.tie_errors))
        return {name: min(ratios[name] for ratios in measured) for name in measured[0]}


def start_verifier(
    session: Session, plan: Plan, loaded: Loaded, model: Quantized
) -> Pending[Verifier | None]:
    """Start the simulation that the binaries are verified against, if this run verifies them."""
    if not (plan.config.target.verify and plan.backend.RUNS_HERE) or session.stops_before("verify"):
        return Pending.of(None)
    forecast_ids = [plan.spec.vocab_size + n for n in range(forecast_levels(plan.config.target))]
    first, *rest = loaded.texts.probe_ids
    task = ReferenceTask(
        model=model,
        prompt=[first, *forecast_ids, *rest],
        variants=plan.variants,
        full=plan.config.target.verify == "full",
        device=session.options.device,
        memory=evaluate_memory(plan.spec, plan.config),
    )
    return session.start(task).then(partial(Verifier, task))
