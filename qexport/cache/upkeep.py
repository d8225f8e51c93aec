"""Listing and pruning the cache, safely beside running exports."""

import contextlib
import shutil
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from qexport.cache.store import lock


@dataclass(frozen=True)
class Group:
    name: str
    bytes: int
    last_used: float


def list_groups(root: Path) -> list[Group]:
    """The least recently used first."""
    groups = []
    for folder in (root / "entries").glob("*"):
        total = 0
        with contextlib.suppress(FileNotFoundError):  # pruned while we look
            for file in folder.rglob("*"):
                with contextlib.suppress(FileNotFoundError):
                    total += file.stat().st_size if file.is_file() else 0
            groups.append(Group(folder.name, total, folder.stat().st_mtime))
    return sorted(groups, key=lambda group: group.last_used)


def prune(root: Path, max_bytes: int | None, max_age_s: float | None) -> list[Group]:
    """Remove what is too old, then the least recently used until the rest fits. Returns them."""
    groups, removed = list_groups(root), []
    total = sum(group.bytes for group in groups)
    oldest = time.time() - max_age_s if max_age_s is not None else 0
    for group in groups:
        unwanted = group.last_used < oldest or (max_bytes is not None and total > max_bytes)
        if unwanted and _retire(root, group.name):
            total -= group.bytes
            removed.append(group)
    for folder in (root / "trash").glob("*"):
        shutil.rmtree(folder, ignore_errors=True)
    for file in [*(root / "logs").glob("*"), *(root / "digests").glob("*")]:
        with contextlib.suppress(OSError):
            if file.stat().st_mtime < min(oldest, time.time() - 86_400):
                file.unlink()
    return removed


def _retire(root: Path, group: str) -> bool:
    """Move a group out of sight unless a live process uses it. No lease begins meanwhile."""
    with lock(root, "prune"):
        held = list((root / "locks").glob(f"{group}.*"))
        try:
            for file in held:
                with lock(root, file.name).acquire(timeout=0):
                    pass
            (root / "trash").mkdir(exist_ok=True)
            (root / "entries" / group).rename(root / "trash" / uuid.uuid4().hex)
        except (Timeout, FileNotFoundError):
            return False
        for file in held:
            file.unlink(missing_ok=True)
    return True
