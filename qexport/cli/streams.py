"""Keeps a command working when its standard streams are closed or nobody reads them."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

from qexport.errors import InputError
from qexport.files import as_text


class _Output(io.FileIO):
    """Discards output when the pipe closes, so that `qexport run | head` still finishes."""

    has_reader = True

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EBADF):
                raise
            self.has_reader = False
            return len(data)


def stdout_has_reader() -> bool:
    """Tell whether all that was printed so far could be read."""
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    return not isinstance(raw, _Output) or raw.has_reader


def guard_streams() -> None:
    """Call it before anything prints or opens a file."""
    for descriptor in (0, 1, 2):
        try:
            os.fstat(descriptor)
        except OSError:
            # This takes the lowest free descriptor, which a cache file would otherwise get.
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    sys.stdout, sys.stderr = _guarded(1, sys.stdout), _guarded(2, sys.stderr)


def _guarded(descriptor: int, original: TextIO | None) -> TextIO:
    return io.TextIOWrapper(
        io.BufferedWriter(_Output(descriptor, "w", closefd=False)),
        encoding=original.encoding if original else "utf-8",
        errors="backslashreplace",
        line_buffering=True,
    )


def piped_lines() -> Iterator[str]:
    try:
        yield from as_text(cast(io.BufferedReader, sys.stdin.buffer)) if sys.stdin else ()
    except UnicodeError:
        raise InputError("Standard input is not UTF-8 text. Convert it to UTF-8.") from None
