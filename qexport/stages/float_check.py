"""Check the float model against transformers, while the quantization begins."""

import json
from dataclasses import dataclass
from pathlib import Path

from qexport.cache.store import Entry
from qexport.checkpoint.source import ModelFiles
from qexport.evaluate import gates
from qexport.execution.events import Meter
from qexport.execution.session import Pending, Session
from qexport.execution.task import FileDigest, Task
from qexport.files import read_json_object, write_json
from qexport.model.spec import ModelSpec
from qexport.plan.estimates import float_check_memory
from qexport.plan.planner import Plan
from qexport.report.results import FloatCheck
from qexport.stages.load import Loaded

_FILE = "errors.json"


@dataclass(frozen=True, kw_only=True)
class FloatCheckTask(Task[FloatCheck]):
    stage = "load"
    packages = ("torch", "transformers")

    files: ModelFiles
    spec: ModelSpec
    ids: list[int]
    context: int

    def input_files(self) -> list[Path]:
        return self.files.weight_files

    def depends_on(self, digest: FileDigest) -> object:
        weights = [digest(file) for file in self.files.weight_files]
        return [weights, len(self.files.switchable), self.spec.as_key(), self.ids, self.context]

    def items(self) -> dict[str, int]:
        return {}

    def build(self, folder: Path, meter: Meter) -> None:
        import torch

        from qexport.checkpoint.reader import open_checkpoint
        from qexport.evaluate.float_check import reference_errors

        checkpoint = open_checkpoint(self.files, self.spec, "cpu")
        config = read_json_object(self.files.config)
        with torch.no_grad():
            write_json(folder / _FILE, reference_errors(checkpoint, config, self.ids, self.context))

    def result(self, entry: Entry) -> FloatCheck:
        return gates.judge_float(json.loads((entry.path / _FILE).read_text()))


def start_float_check(session: Session, plan: Plan, loaded: Loaded) -> Pending[FloatCheck]:
    return session.start(
        FloatCheckTask(
            files=loaded.files,
            spec=plan.spec,
            ids=loaded.texts.probe_ids,
            context=plan.config.target.context_lengths[-1],
            memory=float_check_memory(plan.spec),
        )
    )
