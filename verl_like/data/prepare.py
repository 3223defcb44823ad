"""What the preparation scripts share: converting a dataset from the Hub or from disk, row by row, to Parquet."""

import argparse
import json
import logging
import pickle
import random
import tempfile
import uuid
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any

from verl_like.config.secrets import sanitize_text
from verl_like.data.files import read_records
from verl_like.data.formats.values import Record
from verl_like.data.location import RowLocation
from verl_like.data.parquet import read_mark, write_parquet
from verl_like.data.row_table import check_nesting
from verl_like.data.sources.preparation import open_splits
from verl_like.errors import DataError, UserError
from verl_like.output import atomic_write, check_replaceable, move_to_backup, staging_directory

Convert = Callable[[Record], Record | None]
"""Converts a source record to a row from `make_row`, or returns None to leave it out."""


def make_row(data_source: str, question: Any, answer: Any, ability: str = "math", /, **extra_info: Any) -> Record:
    """Build a row in verl's schema, with one user message and `answer` as the ground truth of a rule-based reward.

    The ground truth is text, so that the rows of any datasets fit one column. Tests of code become JSON.
    """
    if not isinstance(question, str) or not question.strip() or answer is None or not str(answer).strip():
        raise ValueError("the question or the answer is empty")
    ground_truth = json.dumps(answer) if ability == "code" and not isinstance(answer, str) else str(answer).strip()
    return {
        "data_source": data_source,
        "prompt": [{"role": "user", "content": question}],
        "ability": ability,
        "reward_model": {"style": "rule", "ground_truth": ground_truth},
        "extra_info": extra_info,
    }


def arguments(description: str | None, name: str, hub_name: str | None) -> argparse.ArgumentParser:
    """Build a preparation script's argument parser, with --source, --output and --held_out."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        *("--source", "--local_dataset_path"),
        default=hub_name,
        required=hub_name is None,
        help="a file, a directory with a file per split, or a dataset's name on the Hub (default: %(default)s)",
    )
    parser.add_argument(
        *("--output", "--local_save_dir", "--local_dir"),
        default=f"~/data/{name}",
        help="the directory for SPLIT.parquet (default: %(default)s)",
    )
    parser.add_argument("--held_out", type=int, default=0, metavar="N", help="move N random training rows to test")
    return parser


def run(
    parser: argparse.ArgumentParser, convert: Convert, splits: Mapping[str, str], subset: str | None = None
) -> None:
    """Convert the source that the command line names, and print what was written.

    `splits` maps the Hub's split names to ours.
    """
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    try:
        output = Path(options.output).expanduser()
        for path, count in prepare(options.source, output, convert, splits, subset, options.held_out).items():
            print(f"{path}: {count} rows")
    except (UserError, OSError) as error:
        parser.exit(2, f"Error: {sanitize_text(str(error))}\n")


def prepare(
    source: str, output: Path, convert: Convert, splits: Mapping[str, str], subset: str | None = None, held_out: int = 0
) -> dict[Path, int]:
    """Convert a source to one Parquet file per split in `output`, and return each file's number of rows.

    Nothing is written unless every row converts. Only the files of an earlier preparation are replaced.
    """
    found = open_splits(source, splits, subset, output)
    if held_out and "test" in found:
        raise DataError("The source has a test split of its own. Leave out --held_out.")
    written_splits = [*found, "test"] if held_out else list(found)
    paths = {split: output / f"{split}.parquet" for split in written_splits}
    sources = {file.resolve() for split in found.values() for file in split.files}
    if clash := next((path for path in paths.values() if path.resolve() in sources), None):
        raise DataError(f"Writing {clash} would replace the source. Choose another --output.")
    for path in paths.values():
        check_replaceable(path, partial(_may_be_prepared, split=path.stem), "--output")

    with ExitStack() as stack:
        existing_parent = next(path for path in (output, *output.absolute().parents) if path.is_dir())
        parts = {}
        for split, source_split in found.items():
            rows = (
                row for location, record in source_split.records if (row := _convert_record(convert, location, record))
            )
            parts[split] = _spool(rows, stack.enter_context(tempfile.TemporaryFile(dir=existing_parent)))
            if not parts[split].count:
                raise DataError(f"{source} has no rows for {split}.")
        if held_out:
            parts |= _hold_out(parts.get("train"), held_out)
        _write_splits(parts, paths, leftovers=_find_leftovers(output, paths.values(), sources))
    return {paths[split]: part.count for split, part in parts.items()}


@dataclass(frozen=True)
class _SpooledRows:
    """A selection of the converted rows that are pickled in a temporary file."""

    file: IO[bytes]
    num_stored: int
    count: int  # Of the rows that `keeps` selects.
    keeps: Callable[[int], bool] = lambda _: True  # By position in the file.

    def read_numbered(self, split: str) -> Iterator[Record]:
        """Read the selected rows, adding the split and each row's index to its `extra_info`."""
        self.file.seek(0)
        stored_rows = (pickle.load(self.file) for _ in range(self.num_stored))
        for index, row in enumerate(row for position, row in enumerate(stored_rows) if self.keeps(position)):
            yield row | {"extra_info": {**row["extra_info"], "split": split, "index": index}}


def _spool(rows: Iterable[Record], file: IO[bytes]) -> _SpooledRows:
    count = 0
    for row in rows:
        pickle.dump(row, file)
        count += 1
    return _SpooledRows(file, count, count)


def _hold_out(rows: _SpooledRows | None, count: int) -> dict[str, _SpooledRows]:
    """Split `count` random training rows off as the test split."""
    if not (rows and 0 < count < rows.count):
        total = rows.count if rows else 0
        raise DataError(f"--held_out is {count}, and must be above 0 and below the {total} training rows.")
    chosen = set(random.Random(0).sample(range(rows.count), count))
    return {
        "train": _SpooledRows(rows.file, rows.num_stored, rows.count - count, lambda position: position not in chosen),
        "test": _SpooledRows(rows.file, rows.num_stored, count, chosen.__contains__),
    }


def _write_splits(parts: dict[str, _SpooledRows], paths: dict[str, Path], leftovers: list[Path]) -> None:
    """Write every split to a scratch file, and move the files into place only once all are written."""
    mark = uuid.uuid4().hex  # Tells which files were prepared together.
    output = next(iter(paths.values())).parent
    with ExitStack() as stack:
        staged = {split: stack.enter_context(staging_directory(path)) / path.name for split, path in paths.items()}
        for split, part in parts.items():
            write_parquet(staged[split], partial(part.read_numbered, split), mark)
        # A file from the first release has no mark, like a user's own. It is replaced only by the same rows.
        replaced = {path for split, path in paths.items() if read_mark(path) or _have_same_rows(path, staged[split])}
        for path in paths.values():
            check_replaceable(path, replaced.__contains__, "--output")
        move_to_backup(leftovers, output)
        for split, path in paths.items():
            with atomic_write(path, replaced.__contains__, "--output") as destination:
                staged[split].rename(destination)


def _find_leftovers(output: Path, written: Iterable[Path], sources: Container[Path]) -> list[Path]:
    """Find the other splits of an earlier preparation that this one partly replaces.

    Their rows may now be in the new splits.
    """
    replaced = [path for path in written if path.exists()]
    marks = {read_mark(path) for path in replaced}
    others = [
        path for path in sorted(output.glob("*.parquet")) if path not in replaced and path.resolve() not in sources
    ]
    return [path for path in others if read_mark(path) in marks and _may_be_prepared(path, path.stem)]


def _may_be_prepared(path: Path, split: str) -> bool:
    """Tell whether a file looks like a preparation's output for this split."""
    with suppress(DataError, KeyError, TypeError):
        return next(read_records(str(path)))[1]["extra_info"]["split"] == split
    return bool(read_mark(path))


def _have_same_rows(old: Path, new: Path) -> bool:
    with suppress(DataError):
        pairs = zip_longest(*((record for _, record in read_records(str(path))) for path in (old, new)))
        return all(one == other for one, other in pairs)
    return False


def _convert_record(convert: Convert, location: RowLocation, record: Record) -> Record | None:
    try:
        if row := convert(record):
            check_nesting(row)
        return row
    except KeyError as error:
        raise DataError(f"{location}: there is no column {error}; there are {', '.join(record)}.") from None
    except (TypeError, ValueError) as error:
        raise DataError(f"{location}: {error}.") from None
