"""Reading the records of a data file. Its content tells its format, except that a CSV or TSV file is named so."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from verl_like.data.csv_files import read_csv
from verl_like.data.generated import GENERATED
from verl_like.data.location import RowLocation
from verl_like.data.text_files import read_json
from verl_like.data.typed_json import TYPED_SUFFIX, decode_record
from verl_like.errors import DataError

_CSV_SUFFIXES = (".csv", ".tsv")
_DATA_SUFFIXES = (".parquet", ".arrow", ".jsonl", ".ndjson", ".json", *_CSV_SUFFIXES)
_ARROW_MAGICS = (b"ARROW1", b"\xff\xff\xff\xff")
_LFS_POINTER = b"version https://git-lfs"


def is_data_file(name: str) -> bool:
    """Tell whether a name ends as those of the formats that can be read."""
    return _get_suffix(name) in _DATA_SUFFIXES


@lru_cache  # It is asked for each row.
def is_csv(name: str) -> bool:
    """Tell whether a name is that of a CSV or TSV file, whose every cell is text."""
    return _get_suffix(name) in _CSV_SUFFIXES


def _get_suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz").removesuffix(".zst")).suffix


def read_records(file: str) -> Iterator[tuple[RowLocation, dict[str, Any]]]:
    """Read the rows of a Parquet, Arrow, JSON, JSON Lines or CSV file as plain dicts, with their locations."""
    row = -1
    for row, (line, record) in enumerate(_read_values(file)):
        if not isinstance(record, dict):
            raise DataError(
                f"{RowLocation(file, row, line)}: a row must be an object with columns, not {record!r:.60}."
            )
        yield RowLocation(file, row, line), record
    if row < 0:
        raise DataError(f"{file} is empty: it has no rows.")


def _read_values(file: str) -> Iterator[tuple[int | None, Any]]:
    """Yield each row's line number, if the format has lines, and its value."""
    if file in GENERATED:
        yield from ((None, record) for record in GENERATED[file]())
        return
    import pyarrow  # Not at the top, where every reward process would pay for it.

    from verl_like.data.arrow import read_arrow
    from verl_like.data.parquet import read_parquet

    path = Path(file).expanduser()
    try:
        with path.open("rb") as stream:
            start = stream.read(len(_LFS_POINTER))
        if start == _LFS_POINTER:
            raise DataError(f"{file} is a Git LFS pointer, and not the data. Run git lfs pull in its repository.")
        if start.startswith(b"PAR1") or (start and path.suffix.lower() == ".parquet"):
            yield from ((None, record) for record in read_parquet(path))
        elif start.startswith(_ARROW_MAGICS):
            yield from ((None, record) for record in read_arrow(path))
        elif file.endswith(TYPED_SUFFIX):
            yield from ((line, decode_record(record)) for line, record in read_json(file))
        elif is_csv(file):
            yield from read_csv(file, is_tsv=_get_suffix(file) == ".tsv")
        else:
            yield from read_json(file)
    except FileNotFoundError:
        raise DataError(f"{file} does not exist (looked for {path.absolute()}). Check the path.") from None
    except IsADirectoryError:
        raise DataError(f"{file} is a directory. Name the files in it.") from None
    except (pyarrow.ArrowException, OSError, OverflowError, ValueError) as error:
        raise DataError(f"{file} cannot be read; it may be cut off or damaged. Write it again. ({error})") from None
