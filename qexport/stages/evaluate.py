"""Score the quantized model against the float one, and stop a bad one before it is compiled."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qexport.cache.store import Entry
from qexport.data.prepared import Texts
from qexport.evaluate import gates
from qexport.execution.events import Meter
from qexport.execution.session import Session
from qexport.execution.task import FileDigest, Task
from qexport.files import write_json
from qexport.genie.config import TOKENIZER_FILE
from qexport.plan.planner import Plan
from qexport.report.results import Quality
from qexport.stages.load import Loaded
from qexport.stages.quantize import Quantized

_FILE = "evaluation.json"


@dataclass(frozen=True, kw_only=True)
class EvaluateTask(Task[dict[str, Any]]):
    stage = "evaluate"
    packages = ("torch",)

    model: Quantized
    texts: Entry
    answer_tokens: int
    device: str = "auto"

    @classmethod
    def of(cls, plan: Plan, texts: Entry, model: Quantized) -> "EvaluateTask":
        length = plan.config.evaluation.answer_tokens
        return cls(model=model, texts=texts, answer_tokens=length, memory=plan.quantize_memory)

    def input_files(self) -> list[Path]:
        return self.model.files.weight_files

    def depends_on(self, digest: FileDigest) -> object:
        return [self.model.digest, self.texts.digest(), self.answer_tokens]

    def items(self) -> dict[str, int]:
        return {"evaluate": len(self.model.spec.layers)}

    def build(self, folder: Path, meter: Meter) -> None:
        from qexport.evaluate.models import FloatModel, SimulatedModel
        from qexport.evaluate.scores import evaluate
        from qexport.model.checkpoint import open_checkpoint

        checkpoint = open_checkpoint(self.model.files, self.model.spec, self.device)
        models = FloatModel(checkpoint), SimulatedModel(self.model.open(), checkpoint)
        texts, tokenizer = Texts.load(self.texts.path), self.texts.path / TOKENIZER_FILE
        found = evaluate(
            meter, *models, self.model.recipe, texts, tokenizer, self.answer_tokens, folder
        )
        write_json(folder / _FILE, found)

    def result(self, entry: Entry) -> dict[str, Any]:
        return dict(json.loads((entry.path / _FILE).read_text()))


def evaluate(session: Session, plan: Plan, loaded: Loaded, model: Quantized) -> None:
    """Puts the results in the report, and applies the gates."""
    evaluation, report = plan.config.evaluation, session.report
    if not evaluation.tokens and not evaluation.prompts:
        return
    task = EvaluateTask.of(plan, loaded.entry, model)
    result = session.ensure(replace(task, device=session.options.device))
    report.answers = result.get("answers", [])
    if evaluation.tokens:
        report.max_kl = evaluation.max_kl
        report.quality = Quality(**result["quality"])
        report.full_context = Quality(**result["full_context"])
        report.layers, report.modules = result["layers"], model.rounding_errors()
        report.predictions, report.evaluation_seconds = result["predictions"], result["seconds"]
    gates.check_quality(plan.config, report)
