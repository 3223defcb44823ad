"""What the preparation scripts share: a dataset from the Hub or from disk, converted row by row to Parquet."""

import argparse
import csv
import io
import random
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from verl_like.data.files import Place, read_records, read_text
from verl_like.errors import DataError, UserError

Record = dict[str, Any]
Convert = Callable[[Record], Record | None]
"""From a source record to `make_row(...)`, or None to leave it out."""

_TABLES = (".csv", ".tsv")
_SUFFIXES = (".parquet", ".jsonl", ".json", *_TABLES)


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
    try:
        output = Path(options.output).expanduser()
        for path, count in prepare(options.source, output, convert, splits, subset, options.held_out).items():
            print(f"{path}: {count} rows")
    except (UserError, OSError) as error:
        parser.exit(2, f"Error: {error}\n")


def prepare(
    source: str, output: Path, convert: Convert, splits: Mapping[str, str], subset: str | None = None, held_out: int = 0
) -> dict[Path, int]:
    """Nothing is written unless every row converts."""
    tables = {}
    converted = {
        split: [row for place, record in records if (row := _convert(convert, place, record))]
        for split, records in _open(source, splits, subset).items()
    }
    for split, rows in (_hold_out(converted, held_out) if held_out else converted).items():
        if not rows:
            raise DataError(f"{source} has no rows for {split}.")
        for index, row in enumerate(rows):
            row["extra_info"] = {**row["extra_info"], "split": split, "index": index}
        tables[output / f"{split}.parquet"] = pyarrow.Table.from_pylist(rows)
    if any(
        Path(source).expanduser().resolve() in (path.resolve(), output.resolve()) and path.exists() for path in tables
    ):
        raise DataError(f"Writing to {output} would replace the source. Choose another --output.")
    output.mkdir(parents=True, exist_ok=True)
    for path, table in tables.items():
        pyarrow.parquet.write_table(table, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    return {path: len(table) for path, table in tables.items()}


def _hold_out(splits: dict[str, list[Record]], count: int) -> dict[str, list[Record]]:
    rows = splits.get("train", [])
    if "test" in splits:
        raise DataError("The source has a test split of its own. Leave out --held_out.")
    if not 0 < count < len(rows):
        raise DataError(f"--held_out is {count}, and must be above 0 and below the {len(rows)} training rows.")
    chosen = set(random.Random(0).sample(range(len(rows)), count))
    kept = [row for at, row in enumerate(rows) if at not in chosen]
    return splits | {"train": kept, "test": [rows[at] for at in sorted(chosen)]}


def _convert(convert: Convert, place: Place, record: Record) -> Record | None:
    try:
        return convert(record)
    except KeyError as error:
        raise DataError(f"{place}: there is no column {error}; there are {', '.join(record)}.") from None
    except (TypeError, ValueError) as error:
        raise DataError(f"{place}: {error}.") from None


def _open(source: str, splits: Mapping[str, str], subset: str | None) -> dict[str, Iterator[tuple[Place, Record]]]:
    path, ours = Path(source).expanduser(), list(splits.values())
    if path.is_file():
        return {next((split for split in ours if _is_of_split(path, split)), ours[0]): _read([path])}
    if path.is_dir():
        root = path / subset if subset and (path / subset).is_dir() else path
        files = sorted(file for file in root.rglob("*") if file.suffix.lower() in _SUFFIXES)
        names = {split: [split, *(theirs for theirs in splits if splits[theirs] == split)] for split in ours}
        found = {split: [file for file in files if any(_is_of_split(file, n) for n in names[split])] for split in ours}
        if not any(found.values()):
            raise DataError(f"{source} has no file named for {' or '.join(ours)}. Give --source one file.")
        return {split: _read(paths) for split, paths in found.items() if paths}
    if path.suffix.lower() in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise DataError(f"{source} does not exist. Check the path.")
    return _download(source, splits, subset)


def _is_of_split(file: Path, split: str) -> bool:
    return split in re.split(r"[^a-z]+", file.stem.lower())


def _download(name: str, splits: Mapping[str, str], subset: str | None) -> dict[str, Iterator[tuple[Place, Record]]]:
    try:
        import datasets

        dataset = datasets.load_dataset(name, subset)
    except ImportError:
        raise DataError(f"Downloading {name} needs the hub extra: pip install datasets. Or give a file.") from None
    except Exception as error:  # The Hub's client raises many types.
        raise DataError(f"{name} is not on disk, and cannot be downloaded from the Hub: {error}") from None

    def records(split: str) -> Iterator[tuple[Place, Record]]:
        return ((Place(f"{name} ({split})", row), record) for row, record in enumerate(dataset[split]))

    if not set(splits) & set(dataset):
        raise DataError(f"{name} has the splits {', '.join(dataset)}, but none of {', '.join(splits)}.")
    return {ours: records(theirs) for theirs, ours in splits.items() if theirs in dataset}


def _read(paths: list[Path]) -> Iterator[tuple[Place, Record]]:
    for path in paths:
        yield from _read_table(path) if path.suffix.lower() in _TABLES else read_records(str(path))


def _read_table(path: Path) -> Iterator[tuple[Place, Record]]:
    """Cells stay text, so that 007 and 1.50 are not rewritten."""
    text = read_text(path)
    declared = re.match(r"sep=(.)\n", text)  # Excel's way to name the separator
    header = text.lstrip().partition("\n")[0]
    reader = csv.reader(
        io.StringIO(text), delimiter=declared[1] if declared else max(",\t;|", key=header.count), strict=True
    )
    csv.field_size_limit(2**30)
    names: list[str] = []
    row = 0
    try:
        for cells in reader:
            place = Place(str(path), row, reader.line_num)
            if not any(cell.strip() for cell in cells) or (declared and reader.line_num == 1):
                continue
            if not names:
                names = [cell.strip() for cell in cells]
            elif any(cell.strip() for cell in cells[len(names) :]):
                raise DataError(f"{place}: more cells than the header's {len(names)}. Quote those with a separator.")
            elif [cell.strip() for cell in cells] != names:  # Joined files repeat their header.
                yield place, dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
                row += 1
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None
