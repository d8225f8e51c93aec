"""Which files a `data:` key means."""

import uuid
from pathlib import Path

from qexport.config.load import DATA_SUFFIXES
from qexport.config.schema import BUILTIN
from qexport.errors import InputError

_CORPUS = Path(__file__).parent / "corpus"


def is_hub_dataset(data: str) -> bool:
    return data != BUILTIN and not Path(data).is_absolute() and not Path(data).exists()


def hub_revision(data: str) -> str:
    """A Hub data set's current commit. If that is unknown, a value that matches nothing cached."""
    from huggingface_hub import HfApi

    try:
        return str(HfApi().dataset_info(data, timeout=10).sha)
    except Exception:  # reading the data set will say what is wrong
        return uuid.uuid4().hex


def data_files(data: str, key: str) -> list[Path]:
    """In the order they are read. `key` is the YAML's, such as calibration.data."""
    if data == BUILTIN:
        return [_CORPUS / f"{key.partition('.')[0]}.jsonl"]
    if is_hub_dataset(data):
        return []
    path = Path(data)
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(
            f"{key}: {path} is not a file or a folder. A relative path starts at the config's "
            "folder, or at the working directory when it is given with --set."
        )
    files = sorted(
        file
        for file in path.rglob("*")
        if file.suffix.lower() in DATA_SUFFIXES
        and file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )
    if not files:
        raise InputError(f"{key}: {path} holds no data. Add files: {', '.join(DATA_SUFFIXES)}.")
    return files
