"""The files of a bundle, before they are written."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class CachedFile:
    file: Path
    checksum: str  # as its cache entry lists it


Content = CachedFile | bytes


def lay_out(files: Mapping[str, Content], folder: Path) -> None:
    """Make a folder in which Genie can run these files, without copying the large ones."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
        else:
            (folder / name).symlink_to(content.file)


def identities(files: Mapping[str, Content]) -> dict[str, str]:
    """Identify each file by its contents, for a task's key."""
    return {name: f.hex() if isinstance(f, bytes) else f.checksum for name, f in files.items()}
