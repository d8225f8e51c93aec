"""Gather an embedding model's bundle, try it in Genie on request, and publish it."""

import contextlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from qexport.bundle.contents import CachedFile, Content, identities, lay_out
from qexport.bundle.manifest import README_FILE
from qexport.bundle.platforms import PLATFORMS
from qexport.bundle.readme import render_template
from qexport.cache.store import Entry
from qexport.evaluate import gates
from qexport.execution.events import Meter
from qexport.execution.session import Session
from qexport.execution.task import FileDigest, Task
from qexport.files import read_json_object, write_json
from qexport.genie.config import BACKEND_CONFIG, GENIE_CONFIG, TOKENIZER_FILE, backend_config
from qexport.genie.embedding import Embedder, embedding_config
from qexport.plan.embedder import EmbedderPlan
from qexport.plan.planner import ChipPlan
from qexport.stages.compile import Compiled
from qexport.stages.embedder.evaluate import SAMPLE_TEXT, Simulated, sample_texts
from qexport.stages.embedder.load import LoadedEmbedder
from qexport.stages.embedder.quantize import QuantizedEmbedder
from qexport.stages.publish import Contents, base_manifest, chip_report, publish_all
from qexport.stages.targets import Targets

_FILE = "vectors.json"
ByChip = Mapping[str, Sequence[Compiled]]


def runtime_files(
    plan: EmbedderPlan, loaded: LoadedEmbedder, target: ChipPlan, binary: Compiled
) -> dict[str, Content]:
    soc, entry, text_format = target.soc, loaded.entry, loaded.reader.format
    configs = {
        GENIE_CONFIG: embedding_config(plan.spec, text_format, binary.name, soc.platform),
        BACKEND_CONFIG: backend_config(soc.soc_model, soc.htp_arch, weight_sharing=False),
    }
    return {
        binary.name: CachedFile(binary.file, binary.checksum),
        TOKENIZER_FILE: CachedFile(entry.path / TOKENIZER_FILE, entry.checksums()[TOKENIZER_FILE]),
        **{name: json.dumps(config, indent=2).encode() for name, config in configs.items()},
        **{f"{kind}_prefix.txt": text.encode() for kind, text in text_format.prefixes.items()},
    }


def embed_in_genie(bundle: Path, texts: Sequence[str]) -> list[list[float]]:
    """Call this in a child process only."""
    from qexport.qnn.emulator import on_one_core

    with contextlib.chdir(bundle):
        embedder = Embedder(read_json_object(Path(GENIE_CONFIG)))
    with on_one_core():
        return [embedder.embed(text) for text in texts]


@dataclass(frozen=True, kw_only=True)
class GenieVectorsTask(Task[list[list[float]]]):
    stage = "verify"
    packages = ("onnxruntime-qnn",)
    native: bool = True

    files: Mapping[str, Content]
    texts: list[str]

    def depends_on(self, digest: FileDigest) -> object:
        return [identities(self.files), self.texts]

    def build(self, folder: Path, meter: Meter) -> None:
        with tempfile.TemporaryDirectory() as bundle:
            lay_out(self.files, Path(bundle))
            write_json(folder / _FILE, embed_in_genie(Path(bundle), self.texts))

    def result(self, entry: Entry) -> list[list[float]]:
        return list(json.loads((entry.path / _FILE).read_text()))


def run_in_genie(
    session: Session,
    plan: EmbedderPlan,
    loaded: LoadedEmbedder,
    targets: Targets,
    compiled: ByChip,
    simulated: Simulated,
) -> None:
    """Check each chip's bundle, if the config asks for it. One that fails leaves `targets`."""
    for target in targets if plan.config.target.verify_in_genie else ():
        with targets.guard(target):
            files = runtime_files(plan, loaded, target, compiled[target.soc.id][0])
            texts = [loaded.reader.tokenize(text).text for text in sample_texts(loaded)]
            task = GenieVectorsTask(files=files, texts=texts, memory=plan.encoder.compile_memory)
            check = gates.judge_vectors(target.soc.id, session.ensure(task), simulated.vectors)
            session.report.in_genie.append(check)
            gates.check_genie(check)


def package_all(
    session: Session,
    plan: EmbedderPlan,
    loaded: LoadedEmbedder,
    model: QuantizedEmbedder,
    targets: Targets,
    compiled: ByChip,
    simulated: Simulated,
) -> None:
    def contents(target: ChipPlan) -> Contents:
        bundle, binaries = targets.bundle(target), compiled[target.soc.id]
        manifest = base_manifest(session, plan, target, binaries, bundle) | {
            "model_type": plan.spec.body.model_type,
            "context_lengths": [plan.spec.length],
            "embedder": asdict(loaded.reader.format) | {"vector_size": plan.spec.vector_size},
            "sources": loaded.sources,
            "quantized_checksum": model.checksum,
        }
        render = partial(render_template, "embedder.md.jinja", manifest)
        texts = {
            README_FILE: render(chip_report(session.report, bundle), sample=SAMPLE_TEXT),
            "sample_text.txt": SAMPLE_TEXT,
            "sample_vector.json": json.dumps([round(x, 6) for x in simulated.vectors[0]]),
        }
        files = runtime_files(plan, loaded, target, binaries[0])
        files |= PLATFORMS[target.soc.platform].wrapper_files(embeds=True)
        files |= {name: text.encode() for name, text in texts.items()}
        return Contents(files, manifest, {"weights": plan.encoder.weight_bytes})

    publish_all(session, plan, targets, contents)
