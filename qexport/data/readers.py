"""Documents from files and Hub data sets, read lazily and always in the same order."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from qexport.config.schema import Data
from qexport.data.records import Document, is_known_field, to_document
from qexport.data.sources import data_files, is_hub_dataset
from qexport.errors import InputError
from qexport.files import open_text
from qexport.model.layout import refuse_lfs_pointer

Rows = Iterator[tuple[str, Any]]  # each with where it stands, for messages

_BARE_CHAT = re.compile(r'\[\s*\{\s*"(role|content)"')  # an array, but of one record's turns
_CHUNK = 1 << 16
_MAX_RECORD = 1 << 28  # characters


def read_documents(data: Data, key: str, max_chars: int) -> Iterator[Document]:
    """A plain text file is one document, of which at most `max_chars` are read."""
    if is_hub_dataset(data.data):
        yield from _documents(_hub_rows(data, key), data.column, key)
    for file in data_files(data.data, key):
        refuse_lfs_pointer(file)
        try:
            yield from _documents(_rows(file, data.column, max_chars), data.column, key)
        except UnicodeError:
            raise InputError(
                f"{key}: {file} is not UTF-8 or UTF-16 text. Save it as UTF-8."
            ) from None
        except (ValueError, csv.Error, RecursionError) as error:
            raise InputError(f"{key}: {file}: {error}. Correct the file.") from None


def _documents(rows: Rows, column: str | None, key: str) -> Iterator[Document]:
    for where, record in rows:
        try:
            document = to_document(record, column)
        except ValueError as error:
            raise InputError(f"{key}: {where}: {error}.") from None
        if document.strip() if isinstance(document, str) else document:
            yield document


def _rows(file: Path, column: str | None, max_chars: int) -> Rows:
    suffix = file.suffix.lower()
    if suffix == ".parquet":
        yield from _parquet_rows(file)
        return
    with open_text(file) as stream:
        if suffix in (".json", ".jsonl", ".ndjson"):
            rows = _json_rows(stream, column)
        elif suffix in (".csv", ".tsv"):
            rows = _csv_rows(stream, column)
        else:
            text = stream.read(max_chars)
            if "\0" in text:
                raise ValueError("it is binary, not text")
            rows = iter([("1", text.lstrip("\n").rstrip())])
        for line, record in rows:
            yield f"{file}:{line}", record


def _json_rows(stream: TextIO, column: str | None) -> Rows:
    """One value a line, or the items of one big array: both are values with separators between."""
    decoder, text, line, first = json.JSONDecoder(), "", 1, True
    in_array = False
    while True:
        rest = text.lstrip(" \t\n,]" if in_array else " \t\n,")
        line += text.count("\n", 0, len(text) - len(rest))
        text = rest
        if first and text:
            in_array, first = text[0] == "[" and not _BARE_CHAT.match(text), False
            text = text[in_array:]
            continue
        try:
            record, end = decoder.raw_decode(text)
        except json.JSONDecodeError as error:
            # A value that is only cut short fails on its last line; one that is wrong, before it.
            cut_short = "\n" not in text[error.pos :].rstrip() and len(text) < _MAX_RECORD
            if cut_short and (more := stream.read(max(_CHUNK, len(text)))):
                text += more
                continue
            if not text:
                return
            raise ValueError(f"line {line + error.lineno - 1} is not JSON ({error.msg})") from None
        for item in _unwrapped(record, column):
            yield str(line), item
        line += text.count("\n", 0, end)
        text = text[end:]


def _unwrapped(record: Any, column: str | None) -> list[Any]:
    """The rows of {"data": [...]}, or else the record itself."""
    if isinstance(record, dict) and not any(is_known_field(name, column) for name in record):
        lists = [value for value in record.values() if isinstance(value, list)]
        if len(lists) == 1 and all(isinstance(r, dict) and "role" not in r for r in lists[0]):
            return lists[0]
    return [record]


def _csv_rows(stream: TextIO, column: str | None) -> Rows:
    csv.field_size_limit(_MAX_RECORD)
    head = list(itertools.islice(stream, 20))
    skipped, delimiter = _find_header(head, column)
    lines = itertools.chain(head[skipped:], stream)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    names = next(reader, [])
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error("more cells than the header has; quote text that has a separator")
            if any(cell.strip() for cell in cells):
                padded = itertools.chain(cells, itertools.repeat(""))
                yield str(skipped + reader.line_num), dict(zip(names, padded, strict=False))
    except csv.Error as error:
        raise ValueError(f"line {skipped + reader.line_num}: {error}") from None


def _find_header(lines: list[str], column: str | None) -> tuple[int, str]:
    """The first line that names a usable column, and its separator; a title may stand above it."""
    for number, line in enumerate(lines):
        for delimiter in ",;\t|":
            names = next(csv.reader([line], delimiter=delimiter), [])
            if any(is_known_field(name, column) for name in names):
                return number, delimiter
    first = next((number for number, line in enumerate(lines) if line.strip()), 0)
    return first, max(",;\t|", key="".join(lines[first : first + 1]).count)


def _parquet_rows(file: Path) -> Rows:
    from pyarrow import parquet

    batches = parquet.ParquetFile(file).iter_batches(batch_size=64)
    for number, record in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield f"{file}, row {number}", record


def _hub_rows(data: Data, key: str) -> Rows:
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{key}: {data.data} is not a file or a folder here. If it is a data set on the Hub, "
            "run this in qexport's folder: pip install '.[datasets]'"
        ) from None
    try:
        rows = datasets.load_dataset(data.data, data.subset, split=data.split, streaming=True)
        for number, record in enumerate(rows, 1):
            yield f"{data.data}, row {number}", record
    except Exception as error:  # the library raises many unrelated kinds
        raise InputError(
            f"{key}: {data.data} is not a file or a folder here, and could not be read from the "
            f"Hub ({str(error).strip()[:300]}). Check the name, subset and split."
        ) from None
