"""What the preparation scripts share: a dataset from the Hub or from disk, converted row by row to Parquet."""

import argparse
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

from verl_like.config.secrets import safe_text
from verl_like.data.files import read_records
from verl_like.data.parquet import mark_of, write_parquet
from verl_like.data.place import Place
from verl_like.data.sources import open_splits
from verl_like.data.table import check_nesting
from verl_like.errors import DataError, UserError
from verl_like.output import check_free, scratch_beside, set_aside, writing

Record = dict[str, Any]
Convert = Callable[[Record], Record | None]
"""From a source record to `make_row(...)`, or None to leave it out."""


def make_row(data_source: str, question: Any, answer: Any, ability: str = "math", /, **extra_info: Any) -> Record:
    if not isinstance(question, str) or not question.strip() or answer is None or not str(answer).strip():
        raise ValueError("the question or the answer is empty")
    return {
        "data_source": data_source,
        "prompt": [{"role": "user", "content": question}],
        "ability": ability,
        "reward_model": {"style": "rule", "ground_truth": str(answer).strip()},
        "extra_info": extra_info,
    }


def arguments(description: str | None, name: str, hub_name: str | None) -> argparse.ArgumentParser:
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
    """Convert the source that the command line names. `splits` maps the Hub's split names to ours."""
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    try:
        output = Path(options.output).expanduser()
        for path, count in prepare(options.source, output, convert, splits, subset, options.held_out).items():
            print(f"{path}: {count} rows")
    except (UserError, OSError) as error:
        parser.exit(2, f"Error: {safe_text(str(error))}\n")


def prepare(
    source: str, output: Path, convert: Convert, splits: Mapping[str, str], subset: str | None = None, held_out: int = 0
) -> dict[Path, int]:
    """Nothing is written unless every row converts. Only an earlier preparation's files are replaced."""
    found = open_splits(source, splits, subset, output)
    if held_out and "test" in found:
        raise DataError("The source has a test split of its own. Leave out --held_out.")
    paths = {split: output / f"{split}.parquet" for split in (*found, *(["test"] if held_out else ()))}
    sources = {file.resolve() for split in found.values() for file in split.files}
    if clash := next((path for path in paths.values() if path.resolve() in sources), None):
        raise DataError(f"Writing {clash} would replace the source. Choose another --output.")
    for path in paths.values():
        check_free(path, partial(_may_be_prepared, split=path.stem), "--output")

    with ExitStack() as stack:
        nearest = next(path for path in (output, *output.absolute().parents) if path.is_dir())
        parts = {}
        for split, each in found.items():
            rows = (row for place, record in each.records if (row := _convert(convert, place, record)))
            parts[split] = _spooled(rows, stack.enter_context(tempfile.TemporaryFile(dir=nearest)))
            if not parts[split].count:
                raise DataError(f"{source} has no rows for {split}.")
        parts |= _hold_out(parts.get("train"), held_out) if held_out else {}
        _write(parts, paths, leftovers=_leftovers(output, paths.values(), sources))
    return {paths[split]: part.count for split, part in parts.items()}


@dataclass(frozen=True)
class _Rows:
    """Converted rows that wait on the disk."""

    file: IO[bytes]
    stored: int
    count: int
    keeps: Callable[[int], bool] = lambda _: True

    def numbered(self, split: str) -> Iterator[Record]:
        self.file.seek(0)
        every = (pickle.load(self.file) for _ in range(self.stored))
        for index, row in enumerate(row for at, row in enumerate(every) if self.keeps(at)):
            yield row | {"extra_info": {**row["extra_info"], "split": split, "index": index}}


def _spooled(rows: Iterable[Record], file: IO[bytes]) -> _Rows:
    count = 0
    for row in rows:
        pickle.dump(row, file)
        count += 1
    return _Rows(file, count, count)


def _hold_out(rows: _Rows | None, count: int) -> dict[str, _Rows]:
    if not (rows and 0 < count < rows.count):
        total = rows.count if rows else 0
        raise DataError(f"--held_out is {count}, and must be above 0 and below the {total} training rows.")
    chosen = set(random.Random(0).sample(range(rows.count), count))
    return {
        "train": _Rows(rows.file, rows.stored, rows.count - count, lambda at: at not in chosen),
        "test": _Rows(rows.file, rows.stored, count, chosen.__contains__),
    }


def _write(parts: dict[str, _Rows], paths: dict[str, Path], leftovers: list[Path]) -> None:
    """No file takes its place until all are written."""
    mark, output = uuid.uuid4().hex, next(iter(paths.values())).parent
    with ExitStack() as stack:
        new = {split: stack.enter_context(scratch_beside(path)) / path.name for split, path in paths.items()}
        for split, part in parts.items():
            write_parquet(new[split], partial(part.numbered, split), mark)
        # One from the first release has no mark, so it may as well be the user's own.
        replaced = {path for split, path in paths.items() if mark_of(path) or _same_rows(path, new[split])}
        for path in paths.values():
            check_free(path, replaced.__contains__, "--output")
        set_aside(leftovers, output)
        for split, path in paths.items():
            with writing(path, replaced.__contains__, "--output") as place:
                new[split].rename(place)


def _leftovers(output: Path, written: Iterable[Path], sources: Container[Path]) -> list[Path]:
    """The other splits of a preparation that this one replaces a part of. Their rows may now be in ours."""
    replaced = [path for path in written if path.exists()]
    marks = {mark_of(path) for path in replaced}
    others = [
        path for path in sorted(output.glob("*.parquet")) if path not in replaced and path.resolve() not in sources
    ]
    return [path for path in others if mark_of(path) in marks and _may_be_prepared(path, path.stem)]


def _may_be_prepared(path: Path, split: str) -> bool:
    with suppress(DataError, KeyError, TypeError):
        return next(read_records(str(path)))[1]["extra_info"]["split"] == split
    return bool(mark_of(path))


def _same_rows(old: Path, new: Path) -> bool:
    with suppress(DataError):
        pairs = zip_longest(*((record for _, record in read_records(str(path))) for path in (old, new)))
        return all(one == other for one, other in pairs)
    return False


def _convert(convert: Convert, place: Place, record: Record) -> Record | None:
    try:
        if row := convert(record):
            check_nesting(row)
        return row
    except KeyError as error:
        raise DataError(f"{place}: there is no column {error}; there are {', '.join(record)}.") from None
    except (TypeError, ValueError) as error:
        raise DataError(f"{place}: {error}.") from None
