"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from qexport.errors import InputError
from qexport.files import read_json_object
from qexport.model.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    INDEX,
    SINGLE,
    adapter_weights,
    indexed_shards,
    refuse_rival_adapters,
    shard_names,
    where_to_look,
    why_no_weights,
)
from qexport.model.tensors import refuse_lfs_pointer
from qexport.model.text_files import TEXT_FILE_PATTERNS
from qexport.model.tiling import PROCESSOR_FILES

OnBytes = Callable[[float, float], None]  # downloaded so far, and in all


@dataclass(frozen=True)
class Repository:
    """A folder on disk. For a Hub id it is the snapshot of one commit, and may be incomplete."""

    folder: Path
    hub_id: str | None
    key: str  # in the YAML

    @property
    def commit(self) -> str | None:
        return self.folder.name if self.hub_id else None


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
        return [self.config, *self.shards, *adapters]


def adapter_files(folder: Path | None) -> list[Path]:
    return [folder / ADAPTER_CONFIG, adapter_weights(folder)] if folder else []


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
    with _hub(name, key) as hub:

        def cached(file: str) -> bool:
            return isinstance(hub.try_to_load_from_cache(name, file, revision=revision), str)

        # Without a copy on disk, a download would retry a dead network for half a minute.
        offline = not cached(first_file) and not _answers(hub, hub.hf_hub_url(name, first_file))

        def holds(file: str) -> bool:
            url = hub.hf_hub_url(name, file, revision=revision)
            return cached(file) or (not offline and _serves(hub, url))

        if wants_model and not any(map(cached, (SINGLE, INDEX))) and _is_adapter(holds):
            raise _adapter_as_model(key, name)
        file = hub.hf_hub_download(name, first_file, revision=revision, local_files_only=offline)
    return Repository(Path(file).parent, name, key)


def _is_adapter(holds: Callable[[str], bool]) -> bool:
    """Tell an adapter by its weights: trainers often save the base's config.json beside one."""
    return holds(ADAPTER_CONFIG) and not holds(SINGLE) and not holds(INDEX)


def _adapter_as_model(key: str, name: object) -> InputError:
    return InputError(
        f"{key}: {name} is a LoRA adapter. Put it in model.adapter, and its base in model.id."
    )


def _serves(hub: Any, url: str) -> bool:
    with contextlib.suppress(Exception):  # the download that follows names any failure
        return bool(hub.get_hf_file_metadata(url))
    return False


def _answers(hub: Any, url: str) -> bool:
    """Tell whether the Hub can be reached. A refusal is an answer too."""
    try:
        hub.get_hf_file_metadata(url)
    except Exception as error:  # the HTTP library differs between versions of huggingface_hub
        return getattr(error, "response", None) is not None
    return True


def read_config(repository: Repository) -> dict[str, Any]:
    refuse_lfs_pointer(repository.folder / CONFIG)
    return read_json_object(repository.folder / CONFIG)


def fetch_adapter(name: str) -> Path:
    """Fetch the adapter's folder with its weights, whose shapes decide the vocabulary's size."""
    adapter = locate(name, "model.adapter", first_file=ADAPTER_CONFIG)
    _download(adapter, [*ADAPTER_WEIGHTS, *TEXT_FILE_PATTERNS])
    _require(adapter, adapter_weights(adapter.folder).name)
    refuse_rival_adapters(adapter.folder)
    return adapter.folder


def fetch_text(repository: Repository) -> None:
    """Download the tokenizer, template and generation config, and no weights."""
    _download(repository, TEXT_FILE_PATTERNS)


def fetch_processor(repository: Repository) -> None:
    _download(repository, PROCESSOR_FILES)


def hub_listing(repository: Repository) -> list[PurePath]:
    """List a Hub model's files. Offline there are none, as nothing more will be downloaded."""
    assert repository.hub_id
    with _hub(repository.hub_id, repository.key) as hub, contextlib.suppress(Exception):
        return list(
            map(PurePath, hub.list_repo_files(repository.hub_id, revision=repository.commit))
        )
    return []


def fetch_weights(repository: Repository, on_bytes: OnBytes) -> None:
    _download(repository, [SINGLE, INDEX], on_bytes)
    folder = repository.folder
    if missing := [name for name in indexed_shards(folder) if not (folder / name).exists()]:
        _download(repository, missing, on_bytes)


def has_weights(repository: Repository) -> bool:
    return all((repository.folder / name).is_file() for name in shard_names(repository.folder))


def local_shards(repository: Repository) -> tuple[Path, ...]:
    return tuple(_require(repository, name) for name in shard_names(repository.folder))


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


def _download(
    repository: Repository, patterns: Sequence[str], on_bytes: OnBytes | None = None
) -> None:
    if repository.hub_id is None:
        return
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.update(file=io.StringIO(), disable=False)
            super().__init__(*args, **options)

        def display(self, *_: Any, **__: Any) -> None:
            if on_bytes and self.unit == "B" and self.total and self.n:
                on_bytes(self.n, self.total)

    # Offline, what is there may be all that is needed; `_require` says if it is not.
    with (
        _hub(repository.hub_id, repository.key) as hub,
        contextlib.suppress(hub.errors.LocalEntryNotFoundError),
    ):
        hub.snapshot_download(
            repository.hub_id,
            revision=repository.commit,
            allow_patterns=list(patterns),
            tqdm_class=Bar,
        )


@contextlib.contextmanager
def _hub(name: str, key: str) -> Iterator[Any]:
    """Yield huggingface_hub, and put its failures in plain words."""
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    login = "run `hf auth login` or set HF_TOKEN"
    missing = (
        f"is neither a folder nor a model that the Hub will serve. Check the spelling; if it is "
        f"private or gated, {login}"
    )
    unreachable = "is not on this machine, and the Hub cannot be reached. Connect once"
    if os.environ.get("HF_HUB_OFFLINE", "0") != "0":
        unreachable = "is not on this machine, and HF_HUB_OFFLINE is set. Unset it once"
    try:
        with disable_progress_bars():
            yield huggingface_hub
        return
    except InputError:
        raise
    except errors.GatedRepoError:
        fault = f"is gated. Accept its licence at https://huggingface.co/{name}, then {login}"
    except errors.RevisionNotFoundError:
        fault = "has no such revision. Set model.revision to a branch, tag or commit of it"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        fault = missing
    except errors.LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        fault = missing if status in (401, 403, 404) else f"{unreachable}, or give a folder"
    except errors.EntryNotFoundError:
        fault = f"{missing}; it must be a transformers model, with a config.json"
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        fault = f"could not be downloaded ({str(error).strip()[:200]}). Try again, or give a folder"
    raise InputError(f"{key}: {name} {fault}.")
