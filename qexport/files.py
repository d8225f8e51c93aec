"""Reads text files in any common encoding, and writes files atomically."""

import io
import json
import uuid
from pathlib import Path
from typing import Any, TextIO

from qexport.errors import InputError


def open_text(path: Path) -> TextIO:
    """Open UTF-8, UTF-16 or UTF-32 text, with or without a BOM, whatever its line ends."""
    return as_text(path.open("rb"))


def as_text(stream: io.BufferedReader) -> TextIO:
    return io.TextIOWrapper(stream, encoding=json.detect_encoding(stream.peek(4)))


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        with open_text(path) as stream:
            value = json.load(stream)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Restore the file.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore the file.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore the file.")
    return value


def write_text(path: Path, text: str) -> None:
    """Replace a file atomically."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")
