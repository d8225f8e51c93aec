"""Score the quantized model against the float one, and stop a bad one before it is compiled.

The float model's side is a separate task. It runs beside the quantization, and a second recipe
finds it in the cache.
"""

import math
import tempfile
import time
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from qexport.bundle.reports import read_report
from qexport.cache.digests import digest_of
from qexport.cache.store import Entry
from qexport.checkpoint.source import ModelFiles
from qexport.data.prepared import Texts
from qexport.data.tiles import read_tiles
from qexport.errors import QualityError
from qexport.evaluate import gates, task
from qexport.evaluate.advice import by_kind
from qexport.execution.events import Meter, Progress
from qexport.execution.session import Pending, Session
from qexport.execution.task import FileDigest, Result, Task
from qexport.files import read_json_object, write_json
from qexport.genie.config import TOKENIZER_FILE
from qexport.model.spec import ModelSpec
from qexport.plan.needs import answering_memory
from qexport.plan.planner import Plan
from qexport.report import compare
from qexport.report.results import FloatCheck, Quality, Report, Scores
from qexport.stages.explain import advice_for, rank_tensors
from qexport.stages.load import WEIGHT_SOURCES, Loaded
from qexport.stages.pictures import PicturesTask
from qexport.stages.quantize import Quantized
from qexport.stages.scan import QUANTIZING_CODE

if TYPE_CHECKING:
    from qexport.runtime.models import FloatModel, SimulatedModel, Streamed

_FILE = "evaluation.json"
_REPORTED_TENSORS = 20
_FEWEST_SCORED_ANSWERS = 8
_CATEGORY_RISK = 0.05
_MOST_KEPT_BYTES = 512 << 20  # of the float model's hidden states; more is computed each time


@dataclass
class EvaluationResult:
    seconds: dict[str, float] = field(default_factory=dict)  # of CPU time, for each side
    answers: dict[str, list[str]] = field(default_factory=dict)  # of each side
    float_ids: list[list[int]] = field(default_factory=list)  # of the float model's answers
    on_answers: Quality | None = None
    quality: Quality | None = None
    full_context: Quality | None = None
    assistant: Quality | None = None
    layers: list[dict[str, int | float]] = field(default_factory=list)
    predictions: list[dict[str, Any]] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_bytes(TypeAdapter(EvaluationResult).dump_json(self))

    @classmethod
    def load(cls, folder: Path) -> "EvaluationResult":
        return TypeAdapter(cls).validate_json((folder / _FILE).read_bytes())


@dataclass(frozen=True, kw_only=True)
class _Side(Task[Result]):
    """What the tasks of the two sides share."""

    stage = "evaluate"
    packages = ("torch", "onnxruntime", "xgrammar")
    runs_windows = True
    code_within = (
        *QUANTIZING_CODE,
        *(
            "stages.quantize",
            "evaluate",
            "runtime",
            "lower",
            "data.prepared",
            "data.tiles",
            "text.grammar",
            "report.results",
        ),
    )

    files: ModelFiles
    spec: ModelSpec
    texts: Entry
    answer_tokens: int
    context: int
    adapter: int | None = None  # the switchable one that is applied
    device: str = "auto"
    spare_bytes: int = 0  # of `memory`, for the answers' KV caches and for keeping layers
    entry: Entry | None = None  # while it is being made

    def input_files(self) -> list[Path]:
        return self.files.weight_files

    def _text_key(self) -> object:
        texts = Texts.load(self.texts.path)
        scored = [texts.evaluation, texts.full_context, texts.assistant]
        grammar = texts.grammar and [texts.grammar.kind, texts.grammar.text]
        limits = [texts.stop_tokens, self.answer_tokens, self.context, grammar]
        asked = [[question.ids, limits] for question in texts.prompts]
        return [digest_of([scored, asked]), self.texts.checksums()[TOKENIZER_FILE]]

    def _float_model(self, meter: Meter) -> "FloatModel":
        from qexport.quantize.device import open_on_device
        from qexport.runtime.models import FloatModel

        return FloatModel(
            open_on_device(self.files, self.spec, self.device, meter.warn, self.adapter)
        )

    def _answers(
        self, model: "Streamed", side: str, meter: Meter, name: str = ""
    ) -> tuple[list[str], list[list[int]]]:
        """Answer the task, in texts and in ids. Those so far are kept under `name`, to resume."""
        from tokenizers import Tokenizer

        from qexport.evaluate.answers import answer_all
        from qexport.runtime.constraints import Constraints

        def progress(share: float) -> None:
            meter.send(Progress(f"{side} answers", share, 1))

        def keep(answers: list[list[int]]) -> None:
            with journal.writing() as folder:
                write_json(folder / _FILE, {"answers": answers})

        texts = Texts.load(self.texts.path)
        if not texts.prompts:
            return [], []
        assert self.entry
        journal = replace(self.entry, item=f"answers-{name[:32]}")
        finished = read_json_object(journal.path / _FILE)["answers"] if journal.is_whole() else []
        progress(0)
        asked = [question.ids for question in texts.prompts]
        limits = (self.answer_tokens, texts.stop_tokens, self.spare_bytes)
        tokenizer = Tokenizer.from_file(str(self.texts.path / TOKENIZER_FILE))
        constraint = None
        if texts.grammar:
            constraints = Constraints(tokenizer, self.spec.vocab_size, texts.stop_tokens)
            constraint = constraints.compile(texts.grammar)
        tiles = partial(read_tiles, self.texts.path)
        said = answer_all(
            model,
            asked,
            *limits,
            constraint,
            progress,
            tiles_of=tiles,
            finished=finished,
            on_batch=keep,
        )
        # The device stops where its context ends.
        said = [a[: self.context - len(q)] for q, a in zip(asked, said, strict=True)]
        decoded = tokenizer.decode_batch(said, False)
        return [text.removeprefix(" " * texts.adds_space) for text in decoded], said


@dataclass(frozen=True, kw_only=True)
class FloatTask(_Side[Entry]):
    def depends_on(self, digest: FileDigest) -> object:
        spec = self.spec.as_key()
        weights = [digest(file) for file in self.files.weight_files]
        return [weights, len(self.files.switchable), self.adapter, spec, self._text_key()]

    def items(self) -> dict[str, int]:
        return {}  # the layers are counted when the two sides are compared

    def make(self, entry: Entry, meter: Meter) -> None:
        Task.make(replace(self, entry=entry), entry, meter)

    def build(self, folder: Path, meter: Meter) -> None:
        from qexport.evaluate.divergence import run_float

        model, texts, started = (
            self._float_model(meter),
            Texts.load(self.texts.path),
            time.process_time(),
        )
        if texts.evaluation and _is_kept(self.spec, texts):
            step = meter.progress("float model", len(self.spec.layers))
            run_float(model, texts.windows_to_run, folder, step)
        seconds = {"float": time.process_time() - started}
        answers, ids = self._answers(model, "float", meter)
        EvaluationResult(seconds, {"float": answers}, ids).save(folder)

    def result(self, entry: Entry) -> Entry:
        return entry


@dataclass(frozen=True, kw_only=True)
class EvaluateTask(_Side[EvaluationResult]):
    """Scores the quantized model, which it may follow block by block as it is being made.

    So its key has only the model's name in the cache, and its entry is named after the content of
    the finished blocks.
    """

    model: Quantized
    float_side: Entry

    def depends_on(self, digest: FileDigest) -> object:
        return [self.model.outliers.group, self.float_side.group]

    def _scores(self, entry: Entry) -> Entry:
        return replace(entry, item=f"scores-{self.model.whole_digest[:32]}")

    def is_done(self, entry: Entry) -> bool:
        return all(block.exists() for block in self.model.blocks) and self._scores(entry).is_whole()

    def make(self, entry: Entry, meter: Meter) -> None:
        with meter.stage(self.stage):
            with entry.writing() as folder:
                replace(self, entry=entry).build(folder, meter)
            entry.move_to(self._scores(entry))
        self.count(meter, cached=False)

    def items(self) -> dict[str, int]:
        return {"evaluate": len(self.spec.layers)}

    def build(self, folder: Path, meter: Meter) -> None:
        from qexport.runtime.models import SimulatedModel

        original, texts = self._float_model(meter), Texts.load(self.texts.path)
        stored = self.model.open(self.adapter)
        found = EvaluationResult.load(self.float_side.path)
        quantized = SimulatedModel(stored, original.checkpoint)
        if texts.evaluation:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                self._score(found, original, quantized, texts, Path(scratch), meter)
        self.model.blocks[-1].wait()
        digest = self.model.whole_digest
        found.answers["quantized"] = self._answers(quantized, "quantized", meter, digest)[0]
        if texts.evaluation and texts.prompts:
            found.on_answers = self._score_answers((original, quantized), found, texts, folder)
        found.save(folder)

    def _score_answers(
        self,
        sides: tuple["FloatModel", "SimulatedModel"],
        found: EvaluationResult,
        texts: Texts,
        folder: Path,
    ) -> Quality:
        """Score evenly spaced prompts, with about as many tokens as the held-out text has."""
        from qexport.evaluate import scores

        asked = [question.ids for question in texts.prompts]
        share = sum(map(len, asked + found.float_ids)) / sum(map(len, texts.evaluation))
        step = min(math.ceil(share), max(len(asked) // _FEWEST_SCORED_ANSWERS, 1))
        if tiles := read_tiles(self.texts.path, asked[::step]):
            for side in sides:
                side.encode_images(tiles)
        rotation = self.model.rotation(sides[0].checkpoint)
        return scores.on_answers(sides, rotation, asked[::step], found.float_ids[::step], folder)

    def _score(
        self,
        found: EvaluationResult,
        original: "FloatModel",
        quantized: "SimulatedModel",
        texts: Texts,
        scratch: Path,
        meter: Meter,
    ) -> None:
        from tokenizers import Tokenizer

        from qexport.evaluate import divergence, scores

        windows, layers, float_side = (
            texts.windows_to_run,
            len(self.spec.layers),
            self.float_side.path,
        )
        if not _is_kept(self.spec, texts):
            float_side, started = scratch, time.process_time()
            divergence.run_float(original, windows, scratch, meter.progress("float model", layers))
            found.seconds["float"] += time.process_time() - started
        step = meter.progress("evaluate", layers + len(original.checkpoint.vocabulary_slices()))
        rotation, started = self.model.rotation(original.checkpoint), time.process_time()
        compared = divergence.compare(
            original, quantized, rotation, windows, float_side, scratch, step
        )
        found.seconds["float"] += compared.head_seconds / 2
        found.seconds["quantized"] = time.process_time() - started - compared.head_seconds / 2

        found.quality = scores.held_out(compared, texts)
        found.full_context = scores.full_context(compared, texts)
        found.assistant = scores.assistant(compared, texts)
        errors = enumerate(zip(compared.layer_errors, compared.running_errors, strict=True))
        found.layers = [{"layer": n, "error": a, "running_error": b} for n, (a, b) in errors]
        for layer, share in compared.other_experts.items():
            found.layers[layer]["other_experts"] = share
        tokenizer = Tokenizer.from_file(str(self.texts.path / TOKENIZER_FILE))
        for *ids, kl in scores.predictions(compared, texts):
            words = tokenizer.decode_batch([[token] for token in ids], skip_special_tokens=False)
            found.predictions.append(
                dict(zip(("token", "float", "quantized"), words, strict=True)) | {"kl": kl}
            )

    def result(self, entry: Entry) -> EvaluationResult:
        return EvaluationResult.load(self._scores(entry).path)


def _is_kept(spec: ModelSpec, texts: Texts) -> bool:
    return 4 * spec.hidden_size * sum(map(len, texts.windows_to_run)) <= _MOST_KEPT_BYTES


FloatOutputs = list[tuple[FloatTask, Entry]]  # of the base model, then each switchable adapter


def start_float(session: Session, plan: Plan, loaded: Loaded) -> Pending[FloatOutputs]:
    """Start the float model's side of the evaluation, if there is anything to evaluate on."""
    evaluation, (least, spare) = plan.config.evaluation, answering_memory(plan, session.options)
    spare = spare if evaluation.prompts else 0
    base = FloatTask(
        files=loaded.files,
        spec=plan.spec,
        texts=loaded.entry,
        answer_tokens=evaluation.answer_tokens,
        context=plan.config.target.longest_conversation,
        device=session.options.device,
        spare_bytes=spare,
        memory=least + spare,
    )
    tasks = [base, *(replace(base, adapter=number) for number in range(len(plan.switchable)))]
    has_text = loaded.texts.evaluation or loaded.texts.prompts
    started = Pending.gather([session.start(side) for side in tasks if has_text])
    return started.then(lambda entries: list(zip(tasks, entries, strict=False)))


def check_float_model(session: Session, errors: FloatCheck) -> None:
    """Stop the run if our float model does not compute what transformers does."""
    session.report.float_check = errors
    gates.check_float(errors)


def check_float_answers(session: Session, plan: Plan, loaded: Loaded, sides: FloatOutputs) -> None:
    """Stop the run if the float model's answers already show that the task's gates are useless."""
    if loaded.texts.prompts:
        answers = [EvaluationResult.load(entry.path).answers["float"] for _, entry in sides]
        task.check_float_answers(plan.config, loaded.texts, answers)


@dataclass(frozen=True)
class Evaluations:
    text: list[EvaluationResult]  # of the base model, then each switchable adapter
    pictures: Quality | None


def start_evaluation(
    session: Session, plan: Plan, loaded: Loaded, model: Quantized, sides: FloatOutputs
) -> Pending[Evaluations]:
    """Start the quantized model's side of the evaluation, for each float side."""
    has_pictures = sides and loaded.texts.pictures
    pictures = _start_pictures(session, plan, loaded, model) if has_pictures else Pending.of(None)
    tasks = [EvaluateTask(**vars(side), model=model, float_side=entry) for side, entry in sides]
    text = Pending.gather([session.start(each) for each in tasks])
    jobs = [*text.jobs, *pictures.jobs]
    return Pending(jobs, lambda: Evaluations(text.read(), pictures.read()))


def check_quality(session: Session, plan: Plan, loaded: Loaded, model: Quantized) -> None:
    """Stop the run, with advice, if the scores in the report fail a gate."""
    if session.report.scored_on and (failure := failed_gates(session, plan)):
        raise QualityError("\n".join([failure, *_advice(session, plan, loaded, model)]))


def report_scores(
    session: Session, plan: Plan, loaded: Loaded, model: Quantized, evaluations: Evaluations
) -> None:
    """Mark the answers, and put all scores in the report."""
    if not evaluations.text:
        return
    settings, report, texts = plan.config.evaluation, session.report, loaded.texts
    base, *adapted = evaluations.text

    def scores(found: EvaluationResult) -> Scores:
        both = found.answers["float"], found.answers["quantized"]
        answers = task.mark(texts, *both, settings.match)
        on_text = found.quality, found.full_context, found.assistant
        return Scores(*on_text, task.score(answers), answers, found.on_answers)

    vars(report).update(vars(scores(base)))
    report.pictures = evaluations.pictures
    report.adapters = dict(zip(plan.switchable, map(scores, adapted), strict=True))
    if base.quality:
        report.max_kl, report.layers = settings.max_kl, base.layers
        report.modules, report.predictions = model.rounding_errors(), base.predictions
        if shares := [row["other_experts"] for row in base.layers if "other_experts" in row]:
            report.other_experts = sum(shares) / len(shares)
        report.evaluation_seconds = base.seconds
        report.scored_on["evaluation"] = digest_of(texts.evaluation)[:16]
    report.scored_on["weights"] = digest_of([loaded.sources[part] for part in WEIGHT_SOURCES])[:16]
    if texts.pictures:
        report.scored_on["pictures"] = digest_of(texts.pictures)[:16]
    if task_pictures := compare.task_pictures_digest(report.answers):
        report.scored_on["task_pictures"] = task_pictures
    if texts.prompts:
        asked = [(answer["prompt"], answer["expected"]) for answer in report.answers]
        report.scored_on["prompts"] = compare.task_digest(asked, settings.match)
        report.max_lost, report.min_correct = settings.max_lost, settings.min_correct
        report.max_fall = compare.TASK_SHARE if settings.max_lost is None else None
        report.category_risk = _CATEGORY_RISK


def _start_pictures(
    session: Session, plan: Plan, loaded: Loaded, model: Quantized
) -> Pending[Quality]:
    least, spare = answering_memory(plan, session.options)
    return session.start(
        PicturesTask(
            model=model,
            texts=loaded.entry,
            prompts=loaded.texts.pictures,
            stop_tokens=loaded.texts.stop_tokens,
            device=session.options.device,
            spare_bytes=spare,
            memory=least + spare,
        )
    )


def _baseline(plan: Plan) -> Report | None:
    path = plan.config.evaluation.baseline
    return read_report(Path(path)) if path else None


def failed_gates(session: Session, plan: Plan) -> str | None:
    report, baseline = session.report, _baseline(plan)
    if baseline:
        for note in compare.caveats(baseline, report):
            session.warn(f"evaluation.baseline: {note}")
        compare.add_baseline_answers(baseline, report)
    return gates.quality_failure(report, baseline)


def _advice(session: Session, plan: Plan, loaded: Loaded, model: Quantized) -> list[str]:
    report = session.report
    if not gates.blames_quantization(report, _baseline(plan)):
        return ["Look at the checkpoint, its training and its prompts."]
    name = gates.failing_adapter(report)
    adapter = None if name is None else list(plan.switchable).index(name)
    tensors = rank_tensors(session, plan, loaded, model, adapter)
    report.tensors, report.kinds = tensors[:_REPORTED_TENSORS], by_kind(tensors)
    return [*advice_for(plan, model, tensors), "`qexport explain CONFIG [PROMPT]` shows more."]
