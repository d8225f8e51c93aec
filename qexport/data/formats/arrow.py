"""Read the rows of Parquet files, and of the Arrow files that `save_to_disk` writes."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import ipc, parquet

from qexport.data.formats import MAX_RECORD, RecordTooLarge, Rows

_BATCH_ROWS, _BATCH_BYTES = 64, 8 << 20


def parquet_rows(file: Path) -> Rows:
    with parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as source:
        yield from _rows(_parquet_batches(source))


def arrow_rows(file: Path) -> Rows:
    with pyarrow.memory_map(str(file)) as source:
        if source.read_at(6, 0) == b"ARROW1":
            reader = ipc.open_file(source)
            yield from _rows(map(reader.get_batch, range(reader.num_record_batches)))
        else:
            yield from _rows(ipc.open_stream(source))


def without_padding(row: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the nulls with which Arrow gives each struct in a column the others' fields."""

    def unpadded(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: unpadded(inner) for name, inner in value.items() if inner is not None}
        return [unpadded(inner) for inner in value] if isinstance(value, list) else value

    return {name: unpadded(value) for name, value in row.items()}


def _parquet_batches(source: Any) -> Iterator[Any]:
    done = 0
    for index in range(source.num_row_groups):
        group = source.metadata.row_group(index)
        # The footer's sizes spare us unpacking rows that are too large even on average.
        text_bytes = sum(
            group.column(at).total_uncompressed_size
            for at in range(group.num_columns)
            if source.schema.column(at).logical_type.type == "STRING"
        )
        if text_bytes > MAX_RECORD * group.num_rows > 0:
            last = f" to {done + group.num_rows} (one of them)" if group.num_rows > 1 else ""
            raise RecordTooLarge(f", row {done + 1}{last}")
        # A row that holds a photo has megabytes.
        rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        yield from source.iter_batches(min(max(rows, 1), _BATCH_ROWS), row_groups=[index])
        done += group.num_rows


def _rows(batches: Iterable[Any]) -> Rows:
    number = 0
    for batch in batches:
        # The limit is on text, so pictures and sound do not count towards it.
        counted = [at for at, field in enumerate(batch.schema) if "binary" not in str(field.type)]
        for at in range(batch.num_rows):
            row, number = batch.slice(at, 1), number + 1
            if row.select(counted).nbytes > MAX_RECORD:
                raise RecordTooLarge(f", row {number}")
            yield f", row {number}", without_padding(row.to_pylist(maps_as_pydicts="lossy")[0])
