"""Score a quantized embedding model on retrieval, against transformers' own model."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from qexport.bundle.reports import read_report
from qexport.cache.digests import digest_of
from qexport.cache.store import Entry
from qexport.errors import QualityError
from qexport.evaluate import gates
from qexport.execution.events import Meter
from qexport.execution.session import Pending, Session
from qexport.execution.task import FileDigest, Result, Task
from qexport.files import read_json_object, write_json
from qexport.model.embedder import EmbedderSpec
from qexport.plan.embedder import EmbedderPlan
from qexport.report.results import Retrieval, TensorError
from qexport.stages.embedder.load import EmbedderFiles, LoadedEmbedder
from qexport.stages.embedder.quantize import QuantizedEmbedder

SAMPLE_TEXT = "The ferry to the island leaves at nine, and returns before dark."
_VECTORS_FILE, _FILE = "vectors.safetensors", "result.json"
_EXPLAINED_TEXTS = 32


@dataclass(frozen=True, kw_only=True)
class FloatVectorsTask(Task[Entry]):
    stage = "evaluate"
    packages = ("torch", "transformers")
    runs_windows = True

    spec: EmbedderSpec
    files: EmbedderFiles
    texts: list[list[int]]

    def input_files(self) -> list[Path]:
        return self.files.weight_files

    def depends_on(self, digest: FileDigest) -> object:
        return [list(map(digest, self.files.weight_files)), self.spec.as_key(), self.texts]

    def build(self, folder: Path, meter: Meter) -> None:
        from safetensors.torch import save_file

        from qexport.runtime.embedder import FloatEmbedder

        model = FloatEmbedder(self.spec, self.files.body.folder, self.files.read_dense())
        save_file({"vectors": model(self.texts)}, folder / _VECTORS_FILE)

    def result(self, entry: Entry) -> Entry:
        return entry


@dataclass(frozen=True, kw_only=True)
class _SimulatingTask(Task[Result]):
    stage = "evaluate"
    packages = ("torch",)
    runs_windows = True

    model: QuantizedEmbedder
    texts: list[list[int]]

    def depends_on(self, digest: FileDigest) -> object:
        return [self.model.digest, self.texts]


@dataclass(frozen=True)
class Simulated:
    scores: list[float]  # as `retrieval.score` gives them, or none without an evaluation
    vectors: list[list[float]]  # of the texts on which Genie and a device are tested


@dataclass(frozen=True, kw_only=True)
class RetrievalTask(_SimulatingTask[Simulated]):
    original: Entry | None
    queries: int
    samples: list[list[int]]

    def depends_on(self, digest: FileDigest) -> object:
        original = self.original and self.original.digest()
        return [super().depends_on(digest), original, self.queries, self.samples]

    def build(self, folder: Path, meter: Meter) -> None:
        from safetensors.torch import load_file

        from qexport.evaluate.retrieval import score
        from qexport.runtime.embedder import SimulatedEmbedder

        vectors = SimulatedEmbedder(self.model.spec, self.model.folders)(self.texts + self.samples)
        scored, samples = vectors.split([len(self.texts), len(self.samples)])
        scores: tuple[float, ...] = ()
        if self.original:
            original = load_file(self.original.path / _VECTORS_FILE)["vectors"]
            scores = score(original, scored, self.queries)
        write_json(folder / _FILE, {"scores": scores, "vectors": samples.tolist()})

    def result(self, entry: Entry) -> Simulated:
        return Simulated(**read_json_object(entry.path / _FILE))


@dataclass(frozen=True, kw_only=True)
class CosineErrorsTask(_SimulatingTask[list[TensorError]]):
    def input_files(self) -> list[Path]:
        return self.model.files.weight_files

    def build(self, folder: Path, meter: Meter) -> None:
        import torch

        from qexport.evaluate.retrieval import attribute

        with torch.no_grad():
            found = attribute(
                self.model.spec, self.model.folders, self.model.exact_linears, self.texts
            )
        (folder / _FILE).write_bytes(TypeAdapter(list[TensorError]).dump_json(found))

    def result(self, entry: Entry) -> list[TensorError]:
        return TypeAdapter(list[TensorError]).validate_json((entry.path / _FILE).read_bytes())


def _scored(loaded: LoadedEmbedder) -> list[list[int]]:
    return [text.ids for text in (*loaded.texts.queries, *loaded.texts.passages)]


def sample_texts(loaded: LoadedEmbedder) -> list[str]:
    """Give the acceptance test's text, and one that is too long and not all ASCII."""
    return [SAMPLE_TEXT, f"Größe, naïve, 日本語. {SAMPLE_TEXT} " * loaded.reader.format.length]


def start_float(
    session: Session, plan: EmbedderPlan, loaded: LoadedEmbedder
) -> Pending[Entry | None]:
    if not (texts := _scored(loaded)):
        return Pending.of(None)
    task = FloatVectorsTask(
        spec=plan.spec, files=loaded.files, texts=texts, memory=plan.float_memory
    )
    return session.start(task)


def start_scoring(
    session: Session,
    plan: EmbedderPlan,
    loaded: LoadedEmbedder,
    model: QuantizedEmbedder,
    original: Entry | None,
) -> Pending[Simulated]:
    reader = loaded.reader
    return session.start(
        RetrievalTask(
            model=model,
            texts=_scored(loaded),
            original=original,
            queries=len(loaded.texts.queries),
            samples=[reader.tokenize(text).ids for text in sample_texts(loaded)],
            memory=plan.encoder.quantize_memory,
        )
    )


def report_scores(
    session: Session, plan: EmbedderPlan, loaded: LoadedEmbedder, found: Simulated
) -> str | None:
    """Put the scores in the report, and say which gate failed, if any."""
    settings, texts, report = plan.config.evaluation, loaded.texts, session.report
    if found.scores:
        assert settings.min_cosine is not None and settings.min_top_ten is not None
        (worst, mean, kept), counts = found.scores, (len(texts.queries), len(texts.passages))
        limits = settings.min_cosine, settings.min_top_ten
        report.retrieval = Retrieval(worst, mean, kept, *counts, *limits)
        report.scored_on["retrieval"] = digest_of(_scored(loaded))
    baseline = read_report(Path(settings.baseline)) if settings.baseline else None
    return gates.quality_failure(report, baseline)


def check_quality(session: Session, failure: str | None) -> None:
    if failure:
        raise QualityError(
            f"{failure} `qexport explain` names the linears that cause it, and `qexport tune` "
            "finds a recipe that passes."
        )


def rank_by_cosine(
    session: Session, plan: EmbedderPlan, loaded: LoadedEmbedder, model: QuantizedEmbedder
) -> list[TensorError]:
    texts = _scored(loaded) or [text.ids for text in loaded.texts.calibration]
    chosen = texts[:: max(len(texts) // _EXPLAINED_TEXTS, 1)]
    return session.ensure(CosineErrorsTask(model=model, texts=chosen, memory=plan.float_memory))
