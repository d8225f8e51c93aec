"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import glob
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import Any

from qexport.checkpoint import hub
from qexport.checkpoint.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    INDEX,
    SINGLE,
    adapter_weights,
    indexed_shards,
    local_side_files,
    refuse_rival_adapters,
    shard_names,
    side_files,
    surroundings,
    where_to_look,
    why_no_weights,
)
from qexport.checkpoint.names import renamed
from qexport.checkpoint.quantized.settings import SETTINGS_FILE, declared_settings
from qexport.checkpoint.side_files import completing_files
from qexport.checkpoint.tensors import StoredTensor, read_headers, refuse_lfs_pointer
from qexport.checkpoint.text_files import SUPERSEDED_BY, TEXT_FILE_PATTERNS
from qexport.errors import InputError
from qexport.files import read_json_object
from qexport.model.spec import ModelSpec
from qexport.model.tiling import PROCESSOR_FILES, saved_processor


@dataclass(frozen=True)
class Repository:
    """A folder on disk. For a Hub id it is the snapshot of one commit, and may be incomplete."""

    folder: Path
    hub_id: str | None
    key: str  # in the YAML
    hub_files: tuple[PurePath, ...] = ()  # all that the commit has, downloaded or not

    @property
    def commit(self) -> str | None:
        return self.folder.name if self.hub_id else None

    def listing(self) -> list[PurePath]:
        return list(self.hub_files) if self.hub_id else surroundings(self.folder)


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    shards: tuple[Path, ...]
    adapter: Path | None
    switchable: tuple[Path, ...] = ()  # the adapters that stay apart

    @property
    def config(self) -> Path:
        return self.folder / CONFIG

    @property
    def weight_files(self) -> list[Path]:
        adapters = [
            file for folder in (self.adapter, *self.switchable) for file in adapter_files(folder)
        ]
        settings = filter(Path.is_file, [self.folder / SETTINGS_FILE])
        return [self.config, *settings, *self.shards, *adapters]


def adapter_files(folder: Path | None) -> list[Path]:
    if not folder:
        return []
    return [folder / ADAPTER_CONFIG, adapter_weights(folder), *local_side_files(folder)]


def locate(name: str, key: str, revision: str = "main", first_file: str = CONFIG) -> Repository:
    """Find a model's folder or repository, fetching nothing but `first_file`."""
    folder = Path(name)
    if folder.is_file() and folder.name in (first_file, ADAPTER_CONFIG, *ADAPTER_WEIGHTS):
        folder = folder.parent
    wants_model = first_file == CONFIG
    if wants_model and _is_adapter(lambda file: (folder / file).is_file()):
        raise _adapter_as_model(key, folder)
    if (folder / first_file).is_file():
        return Repository(folder.absolute(), None, key)
    if folder.is_absolute():
        if folder.is_dir():
            raise InputError(f"{key}: {folder} has no {first_file}. {where_to_look(folder)}")
        raise InputError(
            f"{key}: {folder} is not a folder. Give what save_pretrained wrote, or a Hub id."
        )
    # An adapter that is given as the model may have no config.json, and is found by its own.
    snapshot = hub.fetch_first(name, key, revision, [*dict.fromkeys((first_file, ADAPTER_CONFIG))])
    files = hub.list_files(name, key, snapshot, first_file)
    if wants_model and _is_adapter(lambda file: PurePath(file) in files):
        raise _adapter_as_model(key, name)
    return Repository(snapshot, name, key, files)


def _is_adapter(holds: Callable[[str], bool]) -> bool:
    """Tell an adapter by its weights: trainers often save the base's config.json beside one."""
    return holds(ADAPTER_CONFIG) and not holds(SINGLE) and not holds(INDEX)


def _adapter_as_model(key: str, name: object) -> InputError:
    return InputError(
        f"{key}: {name} is a LoRA adapter. Put it in model.adapter, and its base in model.id."
    )


def read_config(repository: Repository) -> dict[str, Any]:
    refuse_lfs_pointer(repository.folder / CONFIG)
    return read_json_object(repository.folder / CONFIG)


def fetch_adapter(name: str) -> Path:
    """Fetch the adapter's folder with its weights, whose shapes decide the vocabulary's size."""
    adapter = locate(name, "model.adapter", first_file=ADAPTER_CONFIG)
    beside = [glob.escape(file.name) for file in side_files(adapter.hub_files)]
    download(adapter, [*ADAPTER_WEIGHTS, *beside, *TEXT_FILE_PATTERNS, *PROCESSOR_FILES])
    _require(adapter, adapter_weights(adapter.folder).name)
    refuse_rival_adapters(adapter.folder)
    return adapter.folder


def fetch_text(repository: Repository) -> None:
    """Download the tokenizer, template and generation config, and no weights."""
    download(repository, TEXT_FILE_PATTERNS)


def fetch_processor(repository: Repository, adapter: Path | None) -> Path:
    """Fetch the image processor's settings, and return their folder.

    A LoRA was trained with the processor saved beside it, which therefore overrides the base's.
    """
    if adapter and saved_processor(adapter):
        return adapter
    download(repository, PROCESSOR_FILES)
    return repository.folder


def stored_headers(repository: Repository) -> dict[str, StoredTensor]:
    """Read the names, types and shapes of a model's tensors, to tell if it is quantized or pruned.

    Of a Hub model that is not downloaded only the headers are fetched. A damaged checkpoint gives
    none: `check_checkpoint` names its fault.
    """
    if has_weights(repository):
        with contextlib.suppress(InputError):
            return renamed(read_headers(local_shards(repository)))
    elif repository.hub_id and {PurePath(SINGLE), PurePath(INDEX)} & {*repository.hub_files}:
        # Few float models are pruned, so one can be planned without the Hub.
        is_needed = declared_settings(read_config(repository))
        with contextlib.suppress(*() if is_needed else (InputError,)):
            return renamed(hub.fetch_headers(repository.hub_id, repository.key, repository.folder))
    return {}


def fetch_weights(repository: Repository, on_bytes: hub.OnBytes) -> None:
    download(repository, [SINGLE, INDEX, SETTINGS_FILE], on_bytes)
    download(repository, indexed_shards(repository.folder), on_bytes)


def has_weights(repository: Repository) -> bool:
    return all((repository.folder / name).is_file() for name in shard_names(repository.folder))


def local_shards(repository: Repository) -> tuple[Path, ...]:
    return tuple(_require(repository, name) for name in shard_names(repository.folder))


def model_shards(repository: Repository, spec: ModelSpec) -> tuple[Path, ...]:
    """List the model's shards, and the files beside them that hold what they lack."""
    shards = local_shards(repository)
    return *shards, *completing_files(shards, spec)


def _require(repository: Repository, name: str) -> Path:
    if (repository.folder / name).is_file():
        return repository.folder / name
    fix = "Connect to the network once to download it" if repository.hub_id else "Copy it there"
    advice = why_no_weights(repository.folder) or (
        f"{fix}. Pickled weights (.bin, .pth) are never read: save those again with "
        "save_pretrained, which writes safetensors."
    )
    raise InputError(
        f"{repository.key}: {repository.hub_id or repository.folder} has no {name} on this "
        f"machine. {advice}"
    )


def download(
    repository: Repository, patterns: Sequence[str], on_bytes: hub.OnBytes | None = None
) -> None:
    """Download the repository's files that match, and raise if any of them does not arrive."""
    folder = repository.folder

    def missing() -> list[str]:
        names = map(str, repository.hub_files)
        wanted = (name for name in names if any(fnmatchcase(name, each) for each in patterns))
        return [
            name
            for name in wanted
            if not any((folder / file).is_file() for file in (name, SUPERSEDED_BY.get(name, name)))
        ]

    if not (repository.hub_id and missing()):
        return
    cause = hub.download(repository.hub_id, repository.key, folder.name, missing(), on_bytes)
    if failed := missing():
        raise InputError(
            f"{repository.key}: {repository.hub_id} has {', '.join(failed)}, which could not be "
            f"downloaded ({cause}). Try again when the Hub can be reached, or give a folder."
        )
