"""Where a quantized model's error comes from, and where its answer parts from the float one's."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from qexport.commands.conversation import check_fits
from qexport.commands.generator import check_adapter
from qexport.commands.model_source import ModelSource
from qexport.commands.ungated import ungated
from qexport.evaluate.advice import by_kind
from qexport.execution.events import Meter
from qexport.execution.session import Options
from qexport.execution.task import Job
from qexport.genie.config import TOKENIZER_FILE
from qexport.plan.planner import Plan
from qexport.report.results import KindError, TensorError
from qexport.stages.evaluate import answering_memory
from qexport.stages.explain import advice_for, rank_tensors
from qexport.stages.load import open_chat_format
from qexport.stages.quantize import Quantized
from qexport.text.grammar import Grammar

_CHOICES = 5
# A lead in nats below which sound 8-bit rounding turns choices too: a ratio of 1.35.
_NEAR_TIE = 0.3


@dataclass(frozen=True)
class Choice:
    token: str
    id: int
    probability: float


@dataclass(frozen=True)
class FirstDivergence:
    """The first token at which two greedy answers differ."""

    position: int  # in the answer, from 0
    shared: str  # the answer up to there
    choices: dict[str, list[Choice]]  # of each side, likeliest first
    margin: float  # the float model's lead, in nats, of its own choice over the other's
    quantized_margin: float  # the same for the quantized model
    near_tie: bool


@dataclass(frozen=True)
class Answers:
    answers: dict[str, str]  # of each side
    parting: FirstDivergence | None


@dataclass(frozen=True)
class Explanation:
    tensors: list[TensorError]
    kinds: list[KindError]
    advice: list[str]
    prompt: Answers | None


@dataclass(frozen=True, kw_only=True)
class _AnswerBoth(Job[Answers]):
    stage = "evaluate"

    plan: Plan
    model: Quantized
    grammar: Grammar | None
    tokenizer_file: Path  # the bundle's, with which a grammar is compiled
    adapter: int | None
    question: str
    max_tokens: int
    device: str
    spare_bytes: int

    def run(self, meter: Meter) -> Answers:
        import torch
        from tokenizers import Tokenizer

        from qexport.evaluate.answers import answer_all
        from qexport.quantize.device import open_on_device
        from qexport.runtime.constraints import Constraints
        from qexport.runtime.conversation import HostRuntime
        from qexport.runtime.models import FloatModel, SimulatedModel, Streamed
        from qexport.text.chat import Chat

        plan, target = self.plan, self.plan.config.target
        chat_format = open_chat_format(plan.text_files, plan.spec.vocab_size, plan.config.chat)
        decode, stops = chat_format.tokenizer.decode, chat_format.stop_tokens()
        ids = chat_format.tokenizer.encode(chat_format.prompt(Chat.asking(self.question)))
        check_fits(ids, target)
        length = min(self.max_tokens, target.context_lengths[-1] - len(ids))
        files = self.model.files
        checkpoint = open_on_device(files, plan.spec, self.device, meter.warn, self.adapter)
        sides: dict[str, Streamed] = {
            "float": FloatModel(checkpoint),
            "quantized": SimulatedModel(self.model.open(self.adapter), checkpoint),
        }
        constraint = None
        if self.grammar:
            shipped = Tokenizer.from_file(str(self.tokenizer_file))
            constraint = Constraints(shipped, plan.spec.vocab_size, stops).compile(self.grammar)
        with torch.no_grad():
            said = [
                answer_all(model, [ids], length, stops, self.spare_bytes, constraint)[0]
                for model in sides.values()
            ]
            answers = dict(zip(sides, map(decode, said), strict=True))
            if (position := _first_difference(*said)) is None:
                return Answers(answers, None)
            shared, scores, choices = said[0][:position], {}, {}
            matcher = constraint.start() if constraint else None
            fed = matcher.replay(shared) if matcher else shared
            for side, model in sides.items():
                runtime = HostRuntime(model)
                logits = runtime.step([(runtime.start(), ids + fed)])[0]
                scores[side] = (matcher.allowed(logits) if matcher else logits).log_softmax(0)
                best = scores[side].topk(min(_CHOICES, int(scores[side].isfinite().sum())))
                pairs = zip(best.indices.tolist(), best.values.exp().tolist(), strict=True)
                choices[side] = [Choice(decode([token]), token, share) for token, share in pairs]
        # An answer that has ended chose a stop token there.
        first, second = (own[position : position + 1] or stops for own in said)
        margin, other = (float(own[first].max() - own[second].max()) for own in scores.values())
        near_tie = max(margin, -other) < _NEAR_TIE
        return Answers(
            answers, FirstDivergence(position, decode(shared), choices, margin, -other, near_tie)
        )


def _first_difference(first: Sequence[int], second: Sequence[int]) -> int | None:
    return next((n for n, (a, b) in enumerate(zip_longest(first, second)) if a != b), None)


def explain(
    model_source: ModelSource,
    options: Options,
    adapter: str | None,
    question: str | None,
    max_tokens: int,
) -> Explanation:
    check_adapter(model_source.config, adapter)
    with ungated(model_source, options, "evaluate") as run:
        plan, model, answers = run.plan, run.quantize(), None
        applied = None if adapter is None else list(plan.switchable).index(adapter)
        if question is not None:
            least, spare = answering_memory(plan, options)
            job = _AnswerBoth(
                plan=plan,
                model=model,
                grammar=run.loaded.texts.grammar,
                tokenizer_file=run.loaded.entry.path / TOKENIZER_FILE,
                adapter=applied,
                question=question,
                max_tokens=max_tokens,
                device=options.device,
                spare_bytes=spare,
                memory=least + spare,
            )
            answers = run.session.submit(job).result()
        tensors = rank_tensors(run.session, plan, run.loaded, model, applied)
        return Explanation(tensors, by_kind(tensors), advice_for(plan, model, tensors), answers)
