"""Answer the prompts of the bundle's acceptance test with the simulation."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qexport.cache.store import Entry
from qexport.data.prepared import Texts
from qexport.execution.events import Meter
from qexport.execution.session import Session
from qexport.execution.task import FileDigest, Result, Task
from qexport.files import write_json
from qexport.genie.config import TOKENIZER_FILE
from qexport.plan.estimates import SAMPLE_SPARE_MEMORY
from qexport.plan.needs import answering_memory
from qexport.plan.planner import Plan
from qexport.stages.load import Loaded
from qexport.stages.quantize import Quantized
from qexport.text.long_prompt import long_question

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from torch import Tensor

    from qexport.runtime.models import Resident

_FILE = "answer.json"
_MOST_TOKENS = 32
_LARGE_PARAMETERS = 500_000_000  # above this a token takes seconds, so the answer is half as long
_INCOMPLETE = "\ufffd"  # what is left of a character that the last token cuts
_NEAR_TIE = 0.5  # in nats. The NPU's rounding differs slightly, and can flip so small a margin.


@dataclass(frozen=True)
class SampleAnswer:
    prompt: str
    text: str
    is_whole: bool  # it ended with a stop token, and was not cut short
    certain: str  # its start, up to the first near-tie between two tokens


@dataclass(frozen=True, kw_only=True)
class AnswersSample(Task[Result]):
    """The base of the tasks that run the sample prompt through the simulated model."""

    packages = ("torch", "onnxruntime", "tokenizers")

    model: Quantized
    texts: Texts
    load_entry: Entry
    context: int
    device: str
    spare_bytes: int  # in which to keep layers from token to token

    @staticmethod
    def fields(session: Session, plan: Plan, loaded: Loaded, model: Quantized) -> dict[str, Any]:
        least, spare = answering_memory(plan, session.options)
        spare = min(spare, SAMPLE_SPARE_MEMORY)
        return {
            "model": model,
            "texts": loaded.texts,
            "load_entry": loaded.entry,
            "context": plan.config.target.longest_conversation,
            "device": session.options.device,
            "spare_bytes": spare,
            "memory": least + spare,
        }

    def input_files(self) -> list[Path]:
        return self.model.files.weight_files

    def depends_on(self, digest: FileDigest) -> object:
        texts, tokenizer = self.texts, self.load_entry.checksums()[TOKENIZER_FILE]
        asked = [texts.sample_ids, texts.stop_tokens, self.context]
        return [self.model.digest, tokenizer, asked, texts.grammar and asdict(texts.grammar)]

    def items(self) -> dict[str, int]:
        return {}

    def simulated(self, meter: Meter) -> "Resident":
        from qexport.kernels.parallel import leave_room_for_compiles
        from qexport.quantize.device import open_on_device
        from qexport.runtime.models import Resident, SimulatedModel

        leave_room_for_compiles()
        checkpoint = open_on_device(self.model.files, self.model.spec, self.device, meter.warn)
        return Resident(
            SimulatedModel(self.model.open(), checkpoint), self.spare_bytes, few_steps=True
        )


@dataclass(frozen=True, kw_only=True)
class SampleTask(AnswersSample[list[SampleAnswer]]):
    """Answers the sample prompt and, if the context has room for it, a long prompt."""

    stage = "package"

    step: int  # the tokens of a prefill step
    longest_prompt: int

    def depends_on(self, digest: FileDigest) -> object:
        turn = asdict(self.texts.first_turn)
        return [super().depends_on(digest), turn, self.step, self.longest_prompt]

    def build(self, folder: Path, meter: Meter) -> None:
        from tokenizers import Tokenizer

        from qexport.evaluate.answers import answer_all
        from qexport.runtime.constraints import Constraints

        texts, model, stops = self.texts, self.simulated(meter), self.texts.stop_tokens
        tokenizer = Tokenizer.from_file(str(self.load_entry.path / TOKENIZER_FILE))
        constraint = None
        if texts.grammar:
            constraint = Constraints(tokenizer, model.spec.vocab_size, stops).compile(texts.grammar)
        is_large = sum(kind.parameters for kind in model.spec.layer_kinds) > _LARGE_PARAMETERS
        most = _MOST_TOKENS // (1 + is_large)
        length = max(min(most, self.context - len(texts.sample_ids)), 1)
        prompts = {texts.sample_prompt: texts.sample_ids}
        prompts |= self._long_prompt(tokenizer, min(self.longest_prompt, self.context - length))
        near_ties: list[tuple[int, int]] = []

        def note_near_tie(prompt: int, position: int, logits: "Tensor") -> None:
            first, second = logits.topk(2).values.tolist()
            near_ties.extend([(prompt, position)] * (first - second < _NEAR_TIE))

        def text(ids: Sequence[int]) -> str:
            decoded: str = tokenizer.decode(ids, False)
            return decoded.removeprefix(" " * texts.adds_space).rstrip(_INCOMPLETE)

        asked = list(prompts.values())
        answers = answer_all(model, asked, length, stops, 0, constraint, on_choice=note_near_tie)
        found = []
        for number, (prompt, ids) in enumerate(zip(prompts, answers, strict=True)):
            certain = min((at for n, at in near_ties if n == number), default=len(ids))
            found.append(SampleAnswer(prompt, text(ids), len(ids) < length, text(ids[:certain])))
        write_json(folder / _FILE, list(map(asdict, found)))

    def _long_prompt(self, tokenizer: "Tokenizer", limit: int) -> dict[str, list[int]]:
        turn = self.texts.first_turn

        def encode(question: str) -> list[int]:
            text = turn.before + question + turn.after
            return list(tokenizer.encode(text, add_special_tokens=False).ids)

        question = long_question(lambda text: len(encode(text)), self.step, limit)
        return {turn.before + question + turn.after: encode(question)} if question else {}

    def result(self, entry: Entry) -> list[SampleAnswer]:
        return [SampleAnswer(**each) for each in json.loads((entry.path / _FILE).read_bytes())]
