"""Hashes of files, remembered by size, inode and change times so that a rerun reads nothing.

A digest is SHA-256, which a manifest lists and users can check with their own tools. A checksum is
BLAKE3, for the cache's own files: as safe from collisions, and several times as fast.
"""

import contextlib
import hashlib
import json
import re
import time
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

from qexport.files import write_text

_SECOND = 10**9


def digest_of(value: object) -> str:
    """Hash anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def hash_file(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def checksum_file(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, blake3).hexdigest()  # type: ignore[type-var]


def identity(file: Path) -> str:
    """Return a value that changes whenever the file may have, since a ctime cannot be set back."""
    stat = file.stat()
    return digest_of([stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, file.name])


def seconds_to_settle(file: Path) -> float:
    """Return how long to wait before the file's timestamps can be trusted.

    A second write within one tick of the file system's clock would not change them.
    """
    changed = file.stat().st_ctime_ns
    tick = _SECOND // 50 if changed % _SECOND else 2 * _SECOND
    return min(max(changed + tick - time.time_ns(), 0), tick) / _SECOND


@dataclass(frozen=True)
class Digests:
    folder: Path

    def record(self, file: Path) -> Path:
        """Tell where the file's hash is remembered, for as long as the file stays as it is."""
        return self.folder / identity(file)

    def _hash(self, file: Path) -> str:
        return hash_file(file)

    def remembered(self, file: Path) -> str | None:
        try:
            digest = self.record(file).read_text(errors="replace")
        except OSError:
            return None
        return digest if re.fullmatch("[0-9a-f]{64}", digest) else None

    def of(self, file: Path, *, stored: bool = False) -> str:
        """Hash a file.

        A `stored` one is a finished entry's: nothing writes to it, so it need not settle.
        """
        if digest := self.remembered(file):
            return digest
        before, settled = identity(file), stored or not seconds_to_settle(file)
        digest = self._hash(file)
        if settled and identity(file) == before:
            self.remember(file, digest)
        return digest

    def remember(self, file: Path, digest: str) -> None:
        with contextlib.suppress(OSError):  # forgetting costs only time
            self.folder.mkdir(parents=True, exist_ok=True)
            write_text(self.record(file), digest)


class Checksums(Digests):
    def record(self, file: Path) -> Path:
        return super().record(file).with_suffix(".blake3")

    def _hash(self, file: Path) -> str:
        return checksum_file(file)
