"""What the parent hands to a job, and the names of the files that the job leaves."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from qexport.cache.store import Entry
from qexport.config.schema import Recipe, Rule
from qexport.genie.interface import Split, Variant
from qexport.model.source import ModelFiles
from qexport.model.spec import ModelSpec
from qexport.qnn.socs import Soc

BINARY_FILE = "context.bin"
CHECKS_FILE = "checks.json"
ERRORS_FILE = "errors.json"
EVALUATION_FILE = "evaluation.json"
INTERFACE_FILE = "graphs.json"
REFERENCE_FILE = "reference.safetensors"
RULES_FILE = "rules.json"


def block_entries(group: Entry, spec: ModelSpec) -> list[Entry]:
    """The embedding, each layer, the head."""
    return [replace(group, item=f"block-{index}") for index in range(spec.num_hidden_layers + 2)]


@dataclass(frozen=True)
class Trial:
    """One block to compile before a long calibration."""

    soc: Soc
    variant: Variant
    log: Path


@dataclass(frozen=True)
class QuantizeTask:
    files: ModelFiles
    spec: ModelSpec
    recipe: Recipe
    calibration: Path
    device: str
    rules: Entry  # those that mixed precision chose; the other entries are in its group
    until: str
    trial: Trial | None = None

    @property
    def blocks(self) -> list[Entry]:
        return block_entries(self.rules, self.spec)

    @property
    def items(self) -> dict[str, int]:
        """What each of its stages that runs works through: distinct blocks, or layers."""
        kinds, layers = len(set(self.spec.layer_ropes)) + 2, self.spec.num_hidden_layers
        items = {"export": kinds, "prepare": kinds, "calibrate": layers, "convert": layers}
        return dict(list(items.items())[: {"export": 1, "prepare": 2}.get(self.until)])

    def final_recipe(self) -> Recipe:
        """With the rules that mixed precision chose."""
        chosen = [Rule(**rule) for rule in json.loads((self.rules.path / RULES_FILE).read_text())]
        return self.recipe.model_copy(update={"rules": self.recipe.rules + chosen})

    def state(self, index: int) -> Entry:
        """The activations that enter a block."""
        return replace(self.rules, item=f"state-{index}")


@dataclass(frozen=True)
class CompileTask:
    spec: ModelSpec
    soc: Soc
    split: Split
    variants: tuple[Variant, ...]
    lowered: Entry
    binary: Entry
    checks: Entry | None = None  # None skips verification
    reference: Entry | None = None

    @property
    def graphs(self) -> list[Path]:
        return [self.lowered.path / f"{v.graph_name(self.split)}.onnx" for v in self.variants]
