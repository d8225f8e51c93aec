"""Cache keys: for each stage, exactly what its result depends on.

A key holds content and never a path. It holds the checksums of the entries that it is made from,
not their keys, so an entry that is rebuilt with other bits can never be mixed with stale ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from qexport import __version__
from qexport.cache.digests import digest_of, identity
from qexport.cache.store import Entry
from qexport.cache.versions import CACHE_FORMAT, package_version, qairt_version
from qexport.config.schema import Config, Data
from qexport.data.prepared import CALIBRATION_FILE
from qexport.data.sources import (
    data_files,
    file_format,
    hub_revision,
    is_compressed,
    is_hub_dataset,
)
from qexport.genie.interface import Split, Variant
from qexport.model.source import ModelFiles
from qexport.model.text_files import TextFiles
from qexport.qnn.socs import Soc

FileDigest = Callable[[Path], str | None]

# More data than this is known by its files' identity, since only its start is ever read. That can
# cost a second tokenizing, but not a calibration, whose key has the tokens themselves.
_HASHED_DATA_BYTES = 64 << 20


def _key(kind: str, *parts: object, packages: Sequence[str] = ()) -> str:
    versions = [CACHE_FORMAT, __version__, *map(package_version, packages)]
    return f"{kind}-{digest_of([versions, parts])[:32]}"


def _chip(soc: Soc) -> object:
    return [soc.soc_model, soc.htp_arch, soc.vtcm_mb, qairt_version()]


def probe(soc: Soc) -> str:
    return _key("probe", _chip(soc), packages=["onnxruntime", "onnxruntime-qnn"])


def load(config: Config, files: TextFiles, vocab_size: int, digest: FileDigest) -> str:
    def data(section: Data, key: str) -> object:
        found = data_files(section.data, key, section.split)
        small = sum(file.stat().st_size for file in found) <= _HASHED_DATA_BYTES
        content = [
            (file_format(f), is_compressed(f), digest(f) if small else identity(f)) for f in found
        ]
        remote = is_hub_dataset(section.data) and [section.data, hub_revision(section.data)]
        return [content, remote, section.model_dump(exclude={"data", "max_kl", "prompts"})]

    evaluation = config.evaluation
    return _key(
        "load",
        {name: digest(file) for name, file in files.listing().items()},
        vocab_size,
        data(config.calibration, "calibration.data"),
        evaluation.tokens
        and [data(evaluation, "evaluation.data"), config.target.context_lengths[-1]],
        evaluation.prompts and data(Data(data=evaluation.prompts), "evaluation.prompts"),
        packages=["transformers", "tokenizers"],
    )


def quantize(config: Config, files: ModelFiles, data: Entry, digest: FileDigest) -> str:
    return _key(
        "quantize",
        [digest(file) for file in files.weight_files],
        data.checksums()[CALIBRATION_FILE],
        config.quantizer.model_dump(exclude={"preset"}),
        packages=["torch", "torchao"],
    )


def model(blocks: Sequence[Entry]) -> str:
    """The quantized model's content. The group stands for the float weights it was made from."""
    return digest_of([blocks[0].group, *(block.digest() for block in blocks)])


def evaluate(config: Config, model: str, data: Entry) -> str:
    return _key("evaluate", model, data.digest(), config.evaluation.answer_tokens)


def reference(model: str, ids: Sequence[int]) -> str:
    return _key("reference", model, ids)


def lower(model: str, split: Split, variants: Sequence[Variant]) -> str:
    return _key("lower", model, asdict(split), [asdict(v) for v in variants], packages=["onnx"])


def binary(config: Config, lowered: str, soc: Soc, variants: Sequence[Variant]) -> str:
    compiler = _chip(soc) if config.target.backend == "local" else ["aihub", soc.aihub_device]
    graphs = [asdict(variant) for variant in variants]
    return _key("compile", lowered, graphs, compiler, packages=["onnxruntime", "onnxruntime-qnn"])


def verify(binary: str, reference: str) -> str:
    return _key("verify", binary, reference)
