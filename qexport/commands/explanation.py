"""Where a quantized model's error comes from, and where its answer diverges from float's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from qexport.commands.conversation import check_fits
from qexport.commands.embedder.ungated import ungated_embedder
from qexport.commands.model_source import ModelSource
from qexport.commands.runtimes import check_adapter
from qexport.commands.ungated import ungated
from qexport.errors import InputError
from qexport.evaluate.advice import advise, by_kind
from qexport.execution.events import Meter
from qexport.execution.session import Options
from qexport.execution.task import Job
from qexport.genie.config import TOKENIZER_FILE
from qexport.plan.needs import answering_memory
from qexport.plan.planner import Plan
from qexport.report.results import KindError, TensorError
from qexport.stages.embedder.evaluate import rank_by_cosine
from qexport.stages.explain import advice_for, rank_tensors
from qexport.stages.load import open_chat_format
from qexport.stages.quantize import Quantized
from qexport.text.grammar import Grammar

if TYPE_CHECKING:
    from torch import Tensor

    from qexport.runtime.constraints import Constraint
    from qexport.runtime.models import Streamed

_CHOICES = 5
# Below this margin in nats, a probability ratio of 1.35, even good 8-bit rounding flips a choice.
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
    choices: dict[str, list[Choice]]  # of each model, likeliest first
    margin: float  # the float model's lead, in nats, of its own choice over the other's
    quantized_margin: float  # the same for the quantized model
    near_tie: bool


@dataclass(frozen=True)
class Answers:
    answers: dict[str, str]  # of each model
    parting: FirstDivergence | None  # the name of the JSON field


@dataclass(frozen=True)
class Explanation:
    tensors: list[TensorError]
    kinds: list[KindError]
    advice: list[str]
    prompt: Answers | None
    measure: str = "KL"  # what each `kl` is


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
        from tokenizers import Tokenizer

        from qexport.evaluate.answers import answer_all
        from qexport.quantize.device import open_on_device
        from qexport.runtime.constraints import Constraints
        from qexport.runtime.models import FloatModel, SimulatedModel
        from qexport.text.chat import Chat

        plan, target = self.plan, self.plan.config.target
        chat_format = open_chat_format(plan.text_files, plan.spec.vocab_size, plan.config.chat)
        decode, stops = chat_format.tokenizer.decode, chat_format.stop_tokens()
        ids = chat_format.tokenizer.encode(chat_format.prompt(Chat.asking(self.question)))
        check_fits(ids, target)
        length = min(self.max_tokens, target.longest_conversation - len(ids))
        files = self.model.files
        checkpoint = open_on_device(files, plan.spec, self.device, meter.warn, self.adapter)
        models: dict[str, Streamed] = {
            "float": FloatModel(checkpoint),
            "quantized": SimulatedModel(self.model.open(self.adapter), checkpoint),
        }
        constraint = None
        if self.grammar:
            shipped = Tokenizer.from_file(str(self.tokenizer_file))
            constraint = Constraints(shipped, plan.spec.vocab_size, stops).compile(self.grammar)
        generated = [
            answer_all(model, [ids], length, stops, self.spare_bytes, constraint)[0]
            for model in models.values()
        ]
        answers = dict(zip(models, map(decode, generated), strict=True))
        if (position := _first_difference(*generated)) is None:
            return Answers(answers, None)
        shared = generated[0][:position]
        logprobs = {
            name: _next_logprobs(model, ids, shared, constraint) for name, model in models.items()
        }
        choices = {name: _likeliest(row, decode) for name, row in logprobs.items()}
        # An answer that has ended chose a stop token there.
        first, second = (tokens[position : position + 1] or stops for tokens in generated)
        margin, other = (float(row[first].max() - row[second].max()) for row in logprobs.values())
        near_tie = max(margin, -other) < _NEAR_TIE
        return Answers(
            answers, FirstDivergence(position, decode(shared), choices, margin, -other, near_tie)
        )


def _next_logprobs(
    model: "Streamed", prompt: list[int], answer: list[int], constraint: "Constraint | None"
) -> "Tensor":
    """Compute the log-probabilities [vocabulary] of the token after the start of an answer."""
    import torch

    from qexport.runtime.conversation import ModelRunner

    runner, matcher = ModelRunner(model), constraint.start() if constraint else None
    fed = matcher.replay(answer) if matcher else answer
    with torch.no_grad():
        logits = runner.step([(runner.start(), prompt + fed)])[0]
    return (matcher.allowed(logits) if matcher else logits).log_softmax(0)


def _likeliest(logprobs: "Tensor", decode: Callable[[list[int]], str]) -> list[Choice]:
    """List the likeliest tokens under `logprobs`, [vocabulary], that the grammar allows."""
    best = logprobs.topk(min(_CHOICES, int(logprobs.isfinite().sum())))
    pairs = zip(best.indices.tolist(), best.values.exp().tolist(), strict=True)
    return [Choice(decode([token]), token, probability) for token, probability in pairs]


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
    if model_source.embeds():
        return _explain_embedder(model_source, options, question)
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


def _explain_embedder(source: ModelSource, options: Options, question: str | None) -> Explanation:
    if question is not None:
        raise InputError("An embedding model gives no answer to compare. Leave out the prompt.")
    with ungated_embedder(source, options, "evaluate") as run:
        tensors = rank_by_cosine(run.session, run.plan, run.loaded, run.quantize())
    advice = list(advise(run.plan.config, tensors, True, "loss of cosine"))
    return Explanation(tensors, by_kind(tensors), advice, None, "loss of cosine")
