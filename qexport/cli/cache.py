"""qexport cache"""

import time
from dataclasses import asdict
from pathlib import Path

from qexport.cache import upkeep
from qexport.cache.store import cache_root
from qexport.cli.output import print_json, print_line, print_table
from qexport.errors import InputError
from qexport.units import parse_duration, parse_size, size


def show(cache_dir: Path | None, as_json: bool) -> None:
    root = cache_root(cache_dir)
    groups = upkeep.list_groups(root)
    if as_json:
        print_json([asdict(group) for group in groups])
        return
    total = upkeep.total_bytes(root)
    rest = max(total - sum(group.bytes for group in groups), 0)
    print_line(
        f"{root}: {len(groups)} entries, {size(total)}, "
        f"of which {size(rest)} is logs, remembered digests and other bookkeeping"
    )
    rows = [
        [
            group.name,
            size(group.bytes),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(group.last_used)),
        ]
        for group in groups
    ]
    if rows:
        print_table([["Entry", "Size", "Last used"], *rows])


def prune(cache_dir: Path | None, max_size: str | None, older_than: str | None) -> None:
    if max_size is None and older_than is None:
        raise InputError("Say what to remove: --max-size 20GB, --older-than 30d, or both.")
    max_bytes = None if max_size is None else parse_size(max_size, "--max-size")
    max_age_s = None if older_than is None else parse_duration(older_than, "--older-than")
    root = cache_root(cache_dir)
    before = upkeep.total_bytes(root)
    removed = upkeep.prune(root, max_bytes, max_age_s)
    left = upkeep.total_bytes(root)
    print_line(
        f"Removed {len(removed)} entries, {size(max(before - left, 0))}. "
        f"The cache now takes {size(left)}."
    )
