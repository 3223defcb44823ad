"""Reading and writing Parquet in bounded memory."""

import json
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from verl_like.data.table import MOST_NESTING
from verl_like.data.text_files import MOST_RECORD_CHARACTERS
from verl_like.errors import DataError

Record = dict[str, Any]

_MOST_ROWS_READ, _BYTES_READ, _BYTES_WRITTEN = 512, 2**27, 2**23  # At once.
_MOST_VALUES = 2**23  # In a row.
_USUAL_COMPRESSION = 8
_DEEPEST_WRITTEN = 30  # Readers stop at a schema of 100 levels, and a list takes two.
_MARK = "verl_like"


def read_parquet(path: Path) -> Iterator[Record]:
    """A small file can hold a great deal, so its metadata says how many rows to read at once."""
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
        for column in file.schema_arrow:
            if _depth(column.type) > MOST_NESTING:
                raise DataError(
                    f"{path}: its column {column.name} is nested more than {MOST_NESTING} deep. Flatten it."
                )
        maps = "lossy" if "map<" in str(file.schema_arrow.types) else None  # Asking for that is far slower.
        for number in range(file.num_row_groups):
            rows = _rows_at_once(path, file.metadata.row_group(number))
            for chunk in file.iter_batches(rows, [number], use_threads=False):
                step = max(len(chunk) * _BYTES_WRITTEN // max(chunk.nbytes, 1), 1)
                step = 1 if rows < _MOST_ROWS_READ and _has_dictionaries(chunk.schema) else step
                for start in range(0, len(chunk), step):
                    yield from chunk.slice(start, step).to_pylist(maps_as_pydicts=maps)


def _has_dictionaries(schema: Any) -> bool:
    """Their size says nothing of that of their rows."""
    return "dictionary<" in str(schema.types)


def _rows_at_once(path: Path, group: Any) -> int:
    """By a bound on a row's bytes: it may repeat the longest entry of each dictionary for each of its values."""
    rows, bound = max(group.num_rows, 1), 1.0
    for column in map(group.column, range(group.num_columns)):
        values, size = column.num_values / rows, column.total_uncompressed_size
        if values > _MOST_VALUES or size / rows > MOST_RECORD_CHARACTERS:
            raise DataError(
                f"{path}: in the column {column.path_in_schema}, a row has more than {_MOST_VALUES:,} values or "
                f"{MOST_RECORD_CHARACTERS >> 20} MiB. Cut or drop it."
            )
        bound += size / rows + 8 * values
        if column.has_dictionary_page and "BYTE_ARRAY" in column.physical_type:
            stored = column.data_page_offset - column.dictionary_page_offset
            is_mostly_dictionary = 2 * stored > column.total_compressed_size
            bound += size * min(values, 16) if is_mostly_dictionary else min(size, _USUAL_COMPRESSION * stored)
    return min(max(int(_BYTES_READ / bound), 1), _MOST_ROWS_READ)


def _depth(kind: Any) -> int:
    level, depth = [kind], 0
    while level := [each.field(number).type for each in level for number in range(each.num_fields)]:
        depth += 1
    return depth


def write_parquet(path: Path, rows: Callable[[], Iterable[Record]], mark: str | None = None) -> None:
    """It goes over the rows twice: for the columns' types, and to write them. `mark_of` gives `mark` back.

    A column that Parquet cannot hold, as one of mixed types or of empty objects, is written as JSON text.
    """
    types: dict[str, Any] = {}  # None stands for JSON text.
    for chunk in _chunks(rows()):
        for name in dict.fromkeys(name for row in chunk for name in row):
            if (known := types.get(name, pyarrow.null())) is not None:
                types[name] = _widened(known, [row.get(name) for row in chunk])
    types = {name: kind if kind is not None and _is_writable(kind) else None for name, kind in types.items()}
    schema = pyarrow.schema([(name, pyarrow.string() if kind is None else kind) for name, kind in types.items()])
    with path.open("wb") as stream, pyarrow.parquet.ParquetWriter(stream, schema) as writer:
        count = 0
        for chunk in _chunks(rows()):
            columns = {name: [row.get(name) for row in chunk] for name in types}
            texts = {name: list(map(as_json, columns[name])) for name, kind in types.items() if kind is None}
            try:
                writer.write_table(pyarrow.table(columns | texts, schema))
            except pyarrow.ArrowInvalid as error:
                raise DataError(f"A column's values fit no one type of Parquet's: {error}.") from None
            count += len(chunk)
        if mark:
            stream.flush()
            writer.add_key_value_metadata(
                {_MARK: json.dumps([mark, count, stream.tell(), _checksum(path, stream.tell())])}
            )


def mark_of(path: Path) -> str | None:
    """What it was written with, if its rows have not changed since."""
    with suppress(OSError, pyarrow.ArrowException, KeyError, TypeError, ValueError):
        metadata = pyarrow.parquet.read_metadata(path)
        mark, count, size, checksum = json.loads(metadata.metadata[_MARK.encode()])
        return mark if (count, checksum) == (metadata.num_rows, _checksum(path, size)) else None
    return None


def as_json(value: Any) -> str | None:
    return None if value is None else json.dumps(value, default=str)


def _widened(known: Any, values: list[Any]) -> Any:
    try:
        schemas = [pyarrow.schema([("column", kind)]) for kind in (known, pyarrow.array(values).type)]
        return pyarrow.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pyarrow.ArrowException, OverflowError, UnicodeError, RecursionError):
        return None


def _is_writable(kind: Any) -> bool:
    with suppress(pyarrow.ArrowException):
        pyarrow.parquet.write_table(pyarrow.schema([("column", kind)]).empty_table(), pyarrow.BufferOutputStream())
        return _depth(kind) <= _DEEPEST_WRITTEN
    return False


def _chunks(rows: Iterable[Record]) -> Iterator[list[Record]]:
    chunk, size = list[Record](), 0
    for row in rows:
        chunk.append(row)
        with suppress(RecursionError):
            size += len(pickle.dumps(row))
        if size >= _BYTES_WRITTEN:
            yield chunk
            chunk, size = [], 0
    yield from [chunk] if chunk else ()


def _checksum(path: Path, size: int) -> int:
    checksum = 0
    with path.open("rb") as stream:
        while piece := stream.read(min(2**20, size - stream.tell())):
            checksum = zlib.crc32(piece, checksum)
    return checksum
