"""Opens the float, the simulated or the compiled form of an embedding model."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from qexport.bundle.contents import lay_out
from qexport.bundle.manifest import refusing_damage
from qexport.commands.embedder.ungated import ungated_embedder
from qexport.commands.model_source import ModelSource
from qexport.commands.runtimes import Form, prepare_torch
from qexport.execution.events import Meter
from qexport.execution.session import Options, Session
from qexport.execution.task import Job
from qexport.genie.config import TOKENIZER_FILE
from qexport.pipeline import session_for
from qexport.stages.embedder.package import embed_in_genie, runtime_files
from qexport.text.embedder import TextFormat, TextReader, Tokenized

Vectors = list[list[float]]


@dataclass(frozen=True)
class OpenEmbedder:
    reader: TextReader
    embed: Callable[[Sequence[Tokenized]], Vectors]


@dataclass(frozen=True, kw_only=True)
class _EmbedJob(Job[Vectors]):
    stage = "generate"
    native: bool = True

    folder: Path
    texts: list[str]

    def run(self, meter: Meter) -> Vectors:
        return embed_in_genie(self.folder, self.texts)


def _in_genie(session: Session, folder: Path, reader: TextReader) -> OpenEmbedder:
    def embed(texts: Sequence[Tokenized]) -> Vectors:
        job = _EmbedJob(folder=folder, texts=[text.text for text in texts])
        return session.executor.submit(job, session.log, lambda event: None).result()

    session.recorder.close()  # or it would sample the memory for as long as a server runs
    return OpenEmbedder(reader, embed)


@contextlib.contextmanager
def open_embedder(source: ModelSource, options: Options, form: Form) -> Iterator[OpenEmbedder]:
    prepare_torch()
    bundle, stored = source.bundle, (source.manifest or {}).get("embedder")
    if form == "compiled" and bundle and stored and not source.changed and source.runs_as_it_is():
        with refusing_damage(bundle):
            text_format = TextFormat(**{k: v for k, v in stored.items() if k != "vector_size"})
        reader = TextReader((bundle / TOKENIZER_FILE).read_text("utf-8"), text_format)
        with session_for(source.config, options) as session:
            yield _in_genie(session, bundle, reader)
    elif form == "compiled":
        chips = source.config.target.soc
        first = chips[0] if isinstance(chips, list) else chips
        with (
            ungated_embedder(source, options, "compile", soc=first, backend="local") as run,
            tempfile.TemporaryDirectory() as folder,
        ):
            (target,), ((binary,),) = run.pipeline.targets, run.compile().values()
            lay_out(runtime_files(run.plan, run.loaded, target, binary), Path(folder))
            yield _in_genie(run.session, Path(folder), run.loaded.reader)
    else:
        with ungated_embedder(source, options, "convert") as run:
            folders = run.quantize().folders if form == "simulated" else None
            run.session.recorder.close()
            from qexport.runtime.embedder import FloatEmbedder, SimulatedEmbedder

            spec, files = run.plan.spec, run.loaded.files
            model = (
                SimulatedEmbedder(spec, folders, keeps=True)
                if folders
                else FloatEmbedder(spec, files.body.folder, files.read_dense())
            )
            yield OpenEmbedder(
                run.loaded.reader, lambda texts: model([text.ids for text in texts]).tolist()
            )
