"""Notices an input that changes during a run.

A key is made from a file's content, and the file is read again later. If it changed in between,
the result would be stored under the old content's key.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from qexport.cache.digests import identity, seconds_to_settle
from qexport.errors import InputError


@dataclass
class Watch:
    first_seen: dict[Path, str] = field(default_factory=dict)

    def add(self, files: Iterable[Path]) -> "Watch":
        """Call it before the files are read. Returns a watch over these alone."""
        added = {}
        for file in files:
            if file not in self.first_seen:
                time.sleep(seconds_to_settle(file))
                self.first_seen[file] = identity(file)
            added[file] = self.first_seen[file]
        return Watch(added)

    def check(self, present: Iterable[Path] = ()) -> None:
        """Stop if an input changed.

        `present` are the files as chosen now, so a new one counts too.
        """
        for file in (*self.first_seen, *present):
            if not file.is_file() or identity(file) != self.first_seen.get(file):
                raise changed(file)


def changed(what: object) -> InputError:
    return InputError(
        f"{what} changed during the run, so nothing made from it since was kept. "
        "Run the command again once it is no longer being written."
    )
