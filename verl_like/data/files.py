"""Reading the records of a data file. The format is detected from the file's content, not its name."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from verl_like.data.generated import GENERATED
from verl_like.data.location import RowLocation
from verl_like.data.text_files import read_json
from verl_like.errors import DataError


def read_records(file: str) -> Iterator[tuple[RowLocation, dict[str, Any]]]:
    """Read the rows of a Parquet, JSON or JSON Lines file as dicts of plain Python values, with their locations."""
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

    from verl_like.data.parquet import read_parquet

    path = Path(file).expanduser()
    try:
        with path.open("rb") as stream:
            magic = stream.read(4)
        if magic == b"PAR1" or (magic and path.suffix.lower() == ".parquet"):
            yield from ((None, record) for record in read_parquet(path))
        else:
            yield from read_json(file)
    except FileNotFoundError:
        raise DataError(f"{file} does not exist (looked for {path.absolute()}). Check the path.") from None
    except IsADirectoryError:
        raise DataError(f"{file} is a directory. Name the files in it.") from None
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{file} cannot be read; it may be cut off or damaged. Write it again. ({error})") from None
