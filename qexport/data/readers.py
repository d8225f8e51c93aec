"""Read documents from files and Hub data sets, lazily and always in the same order."""

import functools
import io
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from qexport.checkpoint.tensors import refuse_lfs_pointer
from qexport.config.loader import RECORD_SUFFIXES
from qexport.config.schema import BUILTIN, Data
from qexport.data.formats import MAX_RECORD, RecordTooLarge, Rows, refuse_binary
from qexport.data.formats.csv import csv_rows
from qexport.data.formats.json import json_rows
from qexport.data.picture_fields import Folders, take_pictures
from qexport.data.pictures import QUESTIONS, with_pictures
from qexport.data.records import Document, Fields, strings, to_document
from qexport.data.sources import (
    answers_file,
    file_format,
    is_compressed,
    is_hub_dataset,
    record_files,
)
from qexport.data.written_calls import with_glaive_turns
from qexport.errors import InputError
from qexport.files import as_text, open_text
from qexport.text.chat import Chat
from qexport.text.pictures import Embedded, Source
from qexport.text.quoting import shortened


def read_documents(
    data: Data, key: str, max_chars: int, fields: Fields | None = None
) -> Iterator[Document]:
    """Yield a file's documents.

    A plain text file is one document, of which at most `max_chars` are read.
    """
    fields = fields or Fields()
    for where, record, folders in data_records(data, key, max_chars):
        place = f"{key}: {where}"
        record, pictures = split_record(record, folders, place, fields)
        document = read_record(record, data.column, place, fields)
        if pictures:
            yield join_pictures(document or QUESTIONS[0], pictures, place, record)
        elif document:
            yield document


def folders_of(file: Path, data: str, images: str) -> Folders:
    """Say where the paths in a file's records start. `data` and `images` are the config's."""
    tops = (Path(name) for name in (data, images) if name != BUILTIN)
    return Folders((file.parent, *filter(Path.is_dir, tops)))


def split_record(
    record: Any, folders: Folders | None, where: str, fields: Fields, answers: Collection[str] = ()
) -> tuple[Any, list[Source]]:
    """Take out a record's pictures, if the model takes any. See `take_pictures`."""
    record = with_glaive_turns(record)
    if not fields.takes_pictures:
        return record, []
    try:
        rest, pictures = take_pictures(record, folders, answers)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    if pictures and isinstance(record, Mapping):
        fields.used |= set(map(str, record.keys() - rest.keys()))
    folder = fields.picture_folder
    return rest, [
        Embedded.save(picture, folder) if folder and isinstance(picture, bytes) else picture
        for picture in pictures
    ]


def join_pictures(document: Document, pictures: list[Source], where: str, record: Any) -> Chat:
    chat = Chat.asking(document) if isinstance(document, str) else document
    try:
        return with_pictures(chat, pictures, strings(record))
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def read_record(
    record: Any,
    column: str | None,
    where: str,
    fields: Fields,
    unread: dict[str, Any] | None = None,
) -> Document | None:
    """Give the record's document, or None if it is empty."""
    try:
        document = to_document(record, column, fields, unread)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: {error}.") from None
    return None if isinstance(document, str) and not document.strip() else document


def file_records(file: Path, column: str | None, key: str) -> Rows:
    """Yield the records of a structured file, each with its file and place."""
    rows = _stored_records(file, column, key)
    if answers := answers_file(file):
        return _with_answers(rows, _stored_records(answers, "ground_truth", key))
    if file_format(file) == ".tsv":
        return _with_shared_images(rows, lambda: _stored_records(file, column, key))
    return rows


def _with_answers(rows: Rows, answers: Rows) -> Rows:
    """Add to each record the fields of the answer that has its id."""
    by_id = {str(row["id"]): row for _, row in answers if isinstance(row, Mapping) and "id" in row}
    for where, record in rows:
        if isinstance(record, Mapping):
            record = {**by_id.get(str(record.get("id")), {}), **record}
        yield where, record


def _with_shared_images(rows: Rows, read_again: Callable[[], Rows]) -> Rows:
    """Fill in each `image` that is another row's `index`, which is how VLMEvalKit saves space."""

    def cell(record: Any, name: str) -> str:
        return str(record.get(name, "")) if isinstance(record, Mapping) else ""

    def is_reference(record: Any) -> bool:
        return bool(cell(record, "index") and re.fullmatch(r"[\w-]{1,64}", cell(record, "image")))

    @functools.cache
    def images() -> dict[str, str]:
        wanted = {row["image"] for _, row in read_again() if is_reference(row)}
        return {row["index"]: row["image"] for _, row in read_again() if row["index"] in wanted}

    for where, record in rows:
        if is_reference(record):
            record["image"] = images().get(record["image"], record["image"])
        yield where, record


def _stored_records(file: Path, column: str | None, key: str) -> Rows:
    suffix = file_format(file)
    with reading(file, key):
        if suffix in (".parquet", ".arrow"):
            from qexport.data.formats.arrow import arrow_rows, parquet_rows  # slow to import

            rows = parquet_rows(file) if suffix == ".parquet" else arrow_rows(file)
            yield from ((f"{file}{place}", record) for place, record in rows)
            return
        with open_data(file) as stream:
            is_table = suffix in (".csv", ".tsv")
            rows = (
                csv_rows(stream, column, suffix == ".tsv")
                if is_table
                else json_rows(stream, column)
            )
            yield from ((f"{file}{place}", record) for place, record in rows)


def open_data(file: Path) -> TextIO:
    """Open a text file, which may be compressed."""
    if not is_compressed(file):
        return open_text(file)
    import pyarrow

    codec = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}[file.suffix.lower()]
    return as_text(io.BufferedReader(pyarrow.input_stream(str(file), compression=codec)))


@contextmanager
def reading(file: Path, key: str) -> Iterator[None]:
    """Report whatever is wrong with a file as an InputError that names it."""
    refuse_lfs_pointer(file)
    try:
        yield
    except RecordTooLarge as error:
        raise InputError(f"{key}: {file}{error}") from None
    except UnicodeError as error:
        raise InputError(
            f"{key}: {file} is not UTF-8 or UTF-16 text ({error}). Save it as UTF-8."
        ) from None
    except (ValueError, OSError, RecursionError, NotImplementedError) as error:
        reason = shortened(error, 300).rstrip(".")
        raise InputError(f"{key}: {file}: {reason}. Correct the file.") from None


def data_records(data: Data, key: str, max_chars: int) -> Iterator[tuple[str, Any, Folders | None]]:
    if is_hub_dataset(data.data):
        yield from ((*row, None) for row in _hub_records(data, key))
    for file in record_files(data.data, key, data.split):
        if file_format(file) in RECORD_SUFFIXES:
            folders = folders_of(file, data.data, getattr(data, "images", BUILTIN))
            yield from ((*row, folders) for row in file_records(file, data.column, key))
            continue
        with reading(file, key), open_data(file) as stream:
            refuse_binary(text := stream.read(max_chars))
        yield str(file), text.lstrip("\n").rstrip(), None


def _hub_records(data: Data, key: str) -> Rows:
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{key}: {data.data} is not a file or a folder here. If it is a data set on the Hub, "
            "run this in qexport's folder: pip install '.[datasets]'"
        ) from None
    from qexport.data.formats.arrow import without_padding

    try:
        rows = datasets.load_dataset(data.data, data.subset, split=data.split, streaming=True)
        # Decoding images or sound needs other libraries. A picture's bytes are enough.
        for number, record in enumerate(rows.decode(False) if rows.features else rows, 1):
            if sum(map(len, strings(record))) > MAX_RECORD:
                raise RecordTooLarge(f", row {number}")
            yield f"{data.data}, row {number}", without_padding(record)
    except RecordTooLarge as error:
        raise InputError(f"{key}: {data.data}{error}") from None
    except Exception as error:  # the library raises many unrelated kinds
        raise InputError(
            f"{key}: {data.data} is not a file or a folder here, and could not be read from the "
            f"Hub ({shortened(str(error).strip(), 300)}). Check the name, subset and split."
        ) from None
