"""Fetch and check an embedding model's files, and tokenize its queries and passages."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from qexport.cache.store import Entry
from qexport.checkpoint.encoder import encoder_tensors
from qexport.checkpoint.sentence_transformers import SentenceSettings, dense_files
from qexport.checkpoint.source import ModelFiles, fetch_weights, local_shards
from qexport.checkpoint.tensors import read_headers
from qexport.checkpoint.text_files import TextFiles
from qexport.config.schema import Config
from qexport.data.prepared import CALIBRATION_FILE
from qexport.data.retrieval import RetrievalTexts, read_retrieval_texts
from qexport.data.sources import data_files, hub_revision, is_hub_dataset
from qexport.data.speculation_prompts import BUILTIN_FILE
from qexport.errors import InputError
from qexport.execution.events import Meter, Progress
from qexport.execution.session import Session
from qexport.execution.task import FileDigest, Task
from qexport.files import read_json_object, write_json
from qexport.genie.config import TOKENIZER_FILE
from qexport.model.embedder import EmbedderSpec, EncoderSpec
from qexport.plan.checks import check_weights
from qexport.plan.embedder import EmbedderPlan
from qexport.plan.estimates import MIB
from qexport.stages.load import data_identity
from qexport.text.embedder import TextFormat, TextReader, text_reader
from qexport.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor

_FORMAT_FILE, _TEXTS_FILE = "format.json", "texts.json"


@dataclass(frozen=True)
class Prepared:
    """The texts of an embedding model, in the cache."""

    entry: Entry

    @cached_property
    def texts(self) -> RetrievalTexts:
        stored = (self.entry.path / _TEXTS_FILE).read_bytes()
        return TypeAdapter(RetrievalTexts).validate_json(stored)

    @property
    def reader(self) -> TextReader:
        text_format = TextFormat(**read_json_object(self.entry.path / _FORMAT_FILE))
        return TextReader((self.entry.path / TOKENIZER_FILE).read_text("utf-8"), text_format)


@dataclass(frozen=True)
class EmbedderFiles:
    body: ModelFiles
    dense: tuple[Path, ...]

    @property
    def weight_files(self) -> list[Path]:
        return [*self.body.weight_files, *self.dense]

    def read_dense(self) -> list[dict[str, "Tensor"]]:
        from qexport.checkpoint.reader import read_float

        headers = (read_headers([file]) for file in self.dense)
        return [{name: read_float(stored) for name, stored in each.items()} for each in headers]


@dataclass(frozen=True)
class LoadedEmbedder(Prepared):
    files: EmbedderFiles
    sources: dict[str, Any]  # the checksums of the user's files, for the manifest


@dataclass(frozen=True, kw_only=True)
class RetrievalTextsTask(Task[Prepared]):
    stage = "load"
    packages = ("transformers", "tokenizers")

    config: Config
    files: TextFiles
    spec: EmbedderSpec
    settings: SentenceSettings
    revisions: dict[str, str | None]  # of the Hub data sets

    @classmethod
    def of(cls, plan: EmbedderPlan) -> "RetrievalTextsTask":
        names = {data.data for data in plan.config.data_sources().values()}
        return cls(
            config=plan.config,
            files=TextFiles(plan.repository.folder),
            spec=plan.spec,
            settings=plan.settings,
            revisions={name: hub_revision(name) for name in names if is_hub_dataset(name)},
            memory=600 * MIB + 2000 * plan.spec.vocab_size,
        )

    def input_files(self) -> list[Path]:
        sources = self.config.data_sources().items()
        data = [file for key, data in sources for file in data_files(data.data, key, data.split)]
        return [*self.files.listing().values(), *data]

    def depends_on(self, digest: FileDigest) -> object:
        sources = self.config.data_sources().items()
        return [
            {name: digest(file) for name, file in self.files.listing().items()},
            {key: data_identity(key, data, self.revisions, digest) for key, data in sources},
            [digest(file) for file in (BUILTIN_FILE, *data_files("builtin", "evaluation.data"))],
            [self.spec.length, self.spec.vocab_size, self.config.evaluation.prompt_column],
            [self.settings.lowercases, self.settings.prefixes],
        ]

    def build(self, folder: Path, meter: Meter) -> None:
        settings, tokenizer = self.settings, Tokenizer(self.files, self.spec.vocab_size)
        reader = text_reader(tokenizer, settings.lowercases, self.spec.length, settings.prefixes)
        texts = read_retrieval_texts(self.config, reader)
        (folder / TOKENIZER_FILE).write_text(reader.tokenizer_json, encoding="utf-8")
        write_json(folder / _FORMAT_FILE, asdict(reader.format))
        write_json(folder / _TEXTS_FILE, asdict(texts))
        write_json(folder / CALIBRATION_FILE, [text.ids for text in texts.calibration])

    def result(self, entry: Entry) -> Prepared:
        return Prepared(entry)


def load(session: Session, plan: EmbedderPlan) -> LoadedEmbedder:
    repository, body = plan.repository, plan.spec.body
    with session.meter.stage("load"):
        pending = session.start(RetrievalTextsTask.of(plan))
        fetch_weights(repository, lambda *bytes: session.meter.send(Progress("download", *bytes)))
        shards, dense = local_shards(repository), dense_files(repository, plan.spec.pooling)
        files = EmbedderFiles(ModelFiles(repository.folder, shards, None), dense)
        session.watch.add(files.weight_files)
        if isinstance(body, EncoderSpec):
            encoder_tensors(body, shards)
        else:
            check_weights(repository, body)
        _check_dense(plan.spec, dense)
        named = {str(file.relative_to(repository.folder)): file for file in files.weight_files}
        weights = {name: session.cache.digests.of(file) for name, file in named.items()}
        prepared = pending.result()
    for warning in prepared.texts.warnings:
        session.warn(warning)
    tokens = prepared.entry.checksums()[CALIBRATION_FILE]
    return LoadedEmbedder(prepared.entry, files, {"weights": weights, "calibration_tokens": tokens})


def _check_dense(spec: EmbedderSpec, files: tuple[Path, ...]) -> None:
    for dense, file in zip(spec.pooling.dense, files, strict=True):
        expected: dict[str, tuple[int, ...]] = {"linear.weight": (dense.outputs, dense.inputs)}
        expected |= {"linear.bias": (dense.outputs,)} if dense.has_bias else {}
        if {name: tensor.shape for name, tensor in read_headers([file]).items()} != expected:
            raise InputError(
                f"{file} does not hold the layer that the config.json beside it describes. Save "
                "the model again with SentenceTransformer.save."
            )
