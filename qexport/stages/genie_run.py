"""Hold a conversation in Genie with the files that ship, and compare it with the simulation.

An x86 host cannot load weight-shared binaries. So unshared binaries replace them: files with the
same names and graphs, in which each graph has a copy of the weights.
"""

import contextlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from qexport.bundle.contents import Content, identities, lay_out
from qexport.cache.store import Entry
from qexport.evaluate import gates
from qexport.execution.events import Meter
from qexport.execution.session import Session
from qexport.execution.task import FileDigest, Task
from qexport.files import read_json_object, write_json
from qexport.genie.config import GENIE_CONFIG, TOKENIZER_FILE
from qexport.genie.interface import Split
from qexport.plan.planner import Binary, ChipPlan, Plan
from qexport.qnn.backends import local
from qexport.runtime.genie_replay import ReplayedTurn, TurnResult
from qexport.stages.compile import Compiled, CompileTask
from qexport.stages.load import Loaded
from qexport.stages.lower import Lowered
from qexport.stages.quantize import Quantized
from qexport.stages.runtime_files import runtime_files
from qexport.stages.sample import AnswersSample
from qexport.stages.targets import Targets

_TURNS_FILE, _LOGITS_FILE = "turns.json", "logits.npz"
_FOLLOW_UP = "Are you sure?"
_ANSWER_TOKENS = 4  # each takes the emulator seconds


@dataclass(frozen=True, kw_only=True)
class ConversationTask(AnswersSample[Entry]):
    """Simulates the sample prompt and a follow-up, with the start of an answer to each."""

    stage = "verify"

    follow_up: str | None  # as an app sends it
    has_table: bool
    longest_prompt: int

    def depends_on(self, digest: FileDigest) -> object:
        return [super().depends_on(digest), self.follow_up, self.has_table, self.longest_prompt]

    def build(self, folder: Path, meter: Meter) -> None:
        import numpy as np
        import torch
        from tokenizers import Tokenizer

        from qexport.runtime.conversation import ModelRunner
        from qexport.runtime.decoding import decode

        texts, runner = self.texts, ModelRunner(self.simulated(meter))
        tokenizer = Tokenizer.from_file(str(self.load_entry.path / TOKENIZER_FILE))
        prompts = [(texts.sample_prompt, texts.sample_ids)]
        if self.follow_up and texts.stop_tokens:
            later = tokenizer.encode(self.follow_up, add_special_tokens=False).ids
            later = later if self.has_table else texts.stop_tokens[:1] + later  # Genie's doing
            if len(texts.sample_ids) + _ANSWER_TOKENS + len(later) <= self.longest_prompt:
                prompts.append((self.follow_up, later))
        conversation, turns, logits, held = runner.start(), [], [], 0
        with torch.inference_mode():
            for text, ids in prompts:
                first = runner.step([(conversation, ids)])
                limits = _ANSWER_TOKENS + 1, texts.stop_tokens
                steps = list(decode(runner, [conversation], first, *limits))
                answer = [step.token for step in steps[:-1]]  # a stop token replaces the last
                held += len(ids) + len(answer)
                printed = tokenizer.decode(answer, skip_special_tokens=False)
                turns.append(ReplayedTurn(text, [*answer, *texts.stop_tokens[:1]], printed, held))
                logits.append(torch.stack([step.logits for step in steps]).cpu().numpy())
        write_json(folder / _TURNS_FILE, [asdict(turn) for turn in turns])
        np.savez(folder / _LOGITS_FILE, *logits)

    def result(self, entry: Entry) -> Entry:
        return entry


@dataclass(frozen=True, kw_only=True)
class ReplayTask(Task[list[TurnResult]]):
    stage = "verify"
    packages = ("onnxruntime-qnn",)
    native: bool = True

    files: Mapping[str, Content]
    conversation: Entry

    def depends_on(self, digest: FileDigest) -> object:
        return [identities(self.files), self.conversation.digest()]

    def items(self) -> dict[str, int]:
        return {"verify": 1}

    def build(self, folder: Path, meter: Meter) -> None:
        import numpy as np

        from qexport.runtime.genie_replay import replay

        simulated = self.conversation.path
        turns = [ReplayedTurn(**turn) for turn in json.loads((simulated / _TURNS_FILE).read_text())]
        with tempfile.TemporaryDirectory() as bundle, contextlib.chdir(bundle):
            lay_out(self.files, Path(bundle))
            logits = list(np.load(simulated / _LOGITS_FILE).values())
            results = replay(read_json_object(Path(GENIE_CONFIG)), turns, logits)
        write_json(folder / _TURNS_FILE, [asdict(turn) for turn in results])

    def result(self, entry: Entry) -> list[TurnResult]:
        return [TurnResult(**turn) for turn in json.loads((entry.path / _TURNS_FILE).read_text())]


def run_in_genie(
    session: Session,
    plan: Plan,
    loaded: Loaded,
    model: Quantized,
    targets: Targets,
    compiled: Mapping[str, Sequence[Compiled]],
    lowered: Mapping[Split, Lowered],
) -> None:
    """Check each chip's bundle, if the config asks for it. One that fails leaves `targets`."""
    if not plan.config.target.verify_in_genie:
        return
    texts = loaded.texts
    later = texts.later_turn
    follow_up = texts.later_before(plan.has_table) + _FOLLOW_UP + later.after if later else None
    simulating = session.start(
        ConversationTask(
            **ConversationTask.fields(session, plan, loaded, model),
            follow_up=follow_up,
            has_table=plan.has_table,
            longest_prompt=plan.config.target.longest_prompt,
        )
    )
    for target in targets:
        with targets.guard(target):
            loads_here = plan.backend.RUNS_HERE and not target.weight_sharing
            binaries = (
                compiled[target.soc.id] if loads_here else _unshared(session, plan, target, lowered)
            )
            files = runtime_files(session, plan, loaded, model, target, binaries)
            memory = 2 * sum(binary.file.stat().st_size for binary in binaries)
            results = session.ensure(
                ReplayTask(files=files, conversation=simulating.result(), memory=memory)
            )
            session.report.in_genie.append(gates.judge_genie(target.soc.id, plan.spec, results))
            gates.check_genie(session.report.in_genie[-1])


def _unshared(
    session: Session, plan: Plan, target: ChipPlan, lowered: Mapping[Split, Lowered]
) -> list[Compiled]:
    def task_for(binary: Binary) -> CompileTask:
        task = CompileTask.of(plan, target, binary, lowered[binary.split])
        here = replace(task, backend="local", qairt=local.qairt_version(), native=True)
        return replace(here, unshared=True, memory=binary.compile_memory)

    started = [session.start(task_for(binary)) for binary in target.decoder_binaries]
    session.show_progress("compile for Genie", started)
    return [pending.result() for pending in started]
