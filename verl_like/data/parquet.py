"""Reading and writing Parquet in bounded memory."""

import json
import pickle
import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from verl_like.data.arrow import CHUNK_BYTES, RowConverter, measure_type_depth
from verl_like.data.formats.values import Record
from verl_like.data.text_files import MAX_RECORD_CHARACTERS
from verl_like.errors import DataError

_MAX_READ_ROWS, _MAX_READ_BYTES = 512, 2**27  # Of one Arrow batch.
_MAX_VALUES_PER_ROW = 2**23
_TYPICAL_COMPRESSION_RATIO = 8
_MAX_WRITTEN_DEPTH = 30  # Readers stop at a schema of 100 levels, and a list takes two.
_METADATA_KEY = "verl_like"


def read_parquet(path: Path) -> Iterator[Record]:
    """Read a file's rows. A small file can expand a great deal, so its metadata decides how many are read at once."""
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
        converter = RowConverter(path, file.schema_arrow)
        for index in range(file.num_row_groups):
            batch_size = _choose_batch_size(path, file.metadata.row_group(index))
            for batch in file.iter_batches(batch_size, [index], use_threads=False):
                yield from converter.convert(batch, may_repeat_large_values=batch_size < _MAX_READ_ROWS)


def _choose_batch_size(path: Path, group: Any) -> int:
    """Choose how many rows of a row group to read at once, from an upper bound on a row's bytes.

    In the worst case a row repeats the longest entry of a column's dictionary for each of its values.
    """
    rows = max(group.num_rows, 1)
    max_row_bytes = 1.0
    for column in map(group.column, range(group.num_columns)):
        values = column.num_values / rows  # In an average row.
        size = column.total_uncompressed_size
        if values > _MAX_VALUES_PER_ROW or size / rows > MAX_RECORD_CHARACTERS:
            raise DataError(
                f"{path}: in the column {column.path_in_schema}, a row has more than {_MAX_VALUES_PER_ROW:,} values or "
                f"{MAX_RECORD_CHARACTERS >> 20} MiB. Cut or drop it."
            )
        max_row_bytes += size / rows + 8 * values
        if column.has_dictionary_page and "BYTE_ARRAY" in column.physical_type:
            stored = column.data_page_offset - column.dictionary_page_offset
            is_mostly_dictionary = 2 * stored > column.total_compressed_size
            max_row_bytes += (
                size * min(values, 16) if is_mostly_dictionary else min(size, _TYPICAL_COMPRESSION_RATIO * stored)
            )
    return min(max(int(_MAX_READ_BYTES / max_row_bytes), 1), _MAX_READ_ROWS)


def write_parquet(
    path: Path, rows: Callable[[], Iterable[Record]], mark: str | None = None, json_columns: Container[str] = ()
) -> None:
    """Write rows to a Parquet file. `rows` is called twice: to infer the columns' types, and to write.

    A column that Parquet cannot hold, such as one of mixed types or of empty objects, is written as JSON text, as are
    `json_columns`. `mark` goes into the file's metadata with a checksum of the rows, for `read_mark`.
    """
    types: dict[str, Any] = {}  # None stands for JSON text.
    for chunk in _split_into_chunks(rows()):
        for name in dict.fromkeys(name for row in chunk for name in row):
            if (known := types.get(name, pyarrow.null())) is not None:
                types[name] = _widen_type(known, [row.get(name) for row in chunk])
    types = {
        name: arrow_type if arrow_type is not None and name not in json_columns and _is_writable(arrow_type) else None
        for name, arrow_type in types.items()
    }
    schema = pyarrow.schema(
        [(name, pyarrow.string() if arrow_type is None else arrow_type) for name, arrow_type in types.items()]
    )
    with path.open("wb") as stream, pyarrow.parquet.ParquetWriter(stream, schema) as writer:
        count = 0
        for chunk in _split_into_chunks(rows()):
            columns = {name: [row.get(name) for row in chunk] for name in types}
            texts = {
                name: list(map(_to_json, columns[name])) for name, arrow_type in types.items() if arrow_type is None
            }
            try:
                writer.write_table(pyarrow.table(columns | texts, schema))
            except pyarrow.ArrowInvalid as error:
                raise DataError(f"A column's values fit no one type of Parquet's: {error}.") from None
            count += len(chunk)
        if mark:
            stream.flush()
            size = stream.tell()
            entry = json.dumps([mark, count, size, _compute_checksum(path, size)])
            writer.add_key_value_metadata({_METADATA_KEY: entry})


def read_mark(path: Path) -> str | None:
    """Return the mark that `write_parquet` gave a file, or None if it has none or its rows have changed since."""
    with suppress(OSError, pyarrow.ArrowException, KeyError, TypeError, ValueError):
        metadata = pyarrow.parquet.read_metadata(path)
        mark, count, size, checksum = json.loads(metadata.metadata[_METADATA_KEY.encode()])
        return mark if (count, checksum) == (metadata.num_rows, _compute_checksum(path, size)) else None
    return None


def _to_json(value: Any) -> str | None:
    return None if value is None else json.dumps(value, default=str)


def _widen_type(known: Any, values: list[Any]) -> Any:
    """Return an Arrow type that holds both the type `known` and the values, or None if there is no such type."""
    try:
        schemas = [pyarrow.schema([("column", arrow_type)]) for arrow_type in (known, pyarrow.array(values).type)]
        return pyarrow.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pyarrow.ArrowException, OverflowError, UnicodeError, RecursionError):
        return None


def _is_writable(arrow_type: Any) -> bool:
    with suppress(pyarrow.ArrowException):
        pyarrow.parquet.write_table(
            pyarrow.schema([("column", arrow_type)]).empty_table(), pyarrow.BufferOutputStream()
        )
        return measure_type_depth(arrow_type) <= _MAX_WRITTEN_DEPTH
    return False


def _split_into_chunks(rows: Iterable[Record]) -> Iterator[list[Record]]:
    chunk, size = list[Record](), 0
    for row in rows:
        chunk.append(row)
        with suppress(RecursionError):
            size += len(pickle.dumps(row))
        if size >= CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _compute_checksum(path: Path, size: int) -> int:
    """Compute the CRC-32 of a file's first `size` bytes."""
    checksum = 0
    with path.open("rb") as stream:
        while block := stream.read(min(2**20, size - stream.tell())):
            checksum = zlib.crc32(block, checksum)
    return checksum
