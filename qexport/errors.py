"""Failures that a person can act on. Each carries the exit code of the command."""

import errno
from typing import Any


class QexportError(Exception):
    """A failure whose message names the cause and the fix."""

    exit_code = 1
    report: Any = None  # from `qexport.run`: the Report of the run that failed


class InputError(QexportError):
    """The config, the model, the data or the host cannot work."""

    exit_code = 2


class QualityError(QexportError):
    """The quality gate or the verification on the emulator failed."""

    exit_code = 3


class CompilerError(QexportError):
    """Qualcomm's compiler, its runtime or AI Hub failed."""

    exit_code = 4


def is_disk_full(error: Exception) -> bool:
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return getattr(error, "errno", None) in codes or "No space left" in str(error)


def explain(error: Exception) -> QexportError:
    """Convert any exception into an error with a message for the user."""
    if isinstance(error, QexportError):
        return error
    file = getattr(error, "filename", None)
    if is_disk_full(error):
        return InputError(
            f"The disk is full{f' (writing {file})' if file else ''}. Free some space, for "
            "instance with `qexport cache prune --max-size 5GB`, or choose another --cache-dir. "
            "The next run resumes from what is finished."
        )
    if isinstance(error, OSError) and file:
        return InputError(f"Cannot use {file}: {error.strerror}. Fix that, or use another path.")
    if isinstance(error, FloatingPointError):
        return InputError(f"The float model overflows: {error}. Check the checkpoint.")
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return InputError("Out of memory. Set --max-memory to what is really free.")
    if type(error).__name__ == "OutOfMemoryError":
        return InputError("One layer does not fit the GPU's memory. Use --device cpu.")
    return QexportError(f"Unexpected {type(error).__name__}: {error}")
