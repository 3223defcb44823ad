"""Finding the splits of a dataset that is to be prepared: in a file, in a directory, or on the Hub."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_like.data.files import read_records
from verl_like.data.location import RowLocation
from verl_like.data.parquet import read_mark
from verl_like.data.text_files import read_csv
from verl_like.errors import DataError
from verl_like.output import BACKUP_DIR_PATTERN

_CSV_SUFFIXES = (".csv", ".tsv")
_SUFFIXES = (".parquet", ".jsonl", ".json", *_CSV_SUFFIXES)


@dataclass(frozen=True)
class Split:
    """The records of one split, read lazily, and the local files that they come from."""

    records: Iterator[tuple[RowLocation, dict[str, Any]]]
    files: tuple[Path, ...] = ()


def open_splits(source: str, splits: Mapping[str, str], subset: str | None, output: Path) -> dict[str, Split]:
    """Open the splits of a source, keyed by our name for each. `splits` maps the Hub's names to ours."""
    path = Path(source).expanduser()
    our_names = list(splits.values())
    if path.is_file():
        split = next((name for name in our_names if _is_named_for(path, name)), our_names[0])
        return {split: _open_split([path])}
    if path.is_dir():
        files = _list_data_files(path / subset if subset and (path / subset).is_dir() else path, output)
        found = {}
        for split in our_names:
            aliases = [split, *(hub_name for hub_name, our_name in splits.items() if our_name == split)]
            found[split] = [file for file in files if any(_is_named_for(file, alias) for alias in aliases)]
        if not any(found.values()):
            raise DataError(f"{source} has no file named for {' or '.join(our_names)}. Give --source one file.")
        for split, paths in found.items():
            _check_one_format(split, paths)
        return {split: _open_split(paths) for split, paths in found.items() if paths}
    if path.suffix.lower() in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise DataError(f"{source} does not exist. Check the path.")
    return _download(source, splits, subset)


def _list_data_files(root: Path, output: Path) -> list[Path]:
    """List the data files under `root`, except those that are hidden or set aside.

    The output of an earlier preparation is left out too, unless there are no other files.
    """
    files = [
        file
        for file in sorted(root.rglob("*"))
        if file.suffix.lower() in _SUFFIXES and file.is_file()
        if not any(
            part.startswith((".", "__MACOSX")) or BACKUP_DIR_PATTERN.fullmatch(part)
            for part in file.relative_to(root).parts
        )
    ]
    return [file for file in files if not (file.parent.resolve() == output.resolve() and read_mark(file))] or files


def _check_one_format(split: str, files: list[Path]) -> None:
    """Refuse a split in two file formats. Those are more often two copies of the same rows than shards."""
    if len(formats := {file.suffix.lower(): file for file in files}) > 1:
        first, second = list(formats.values())[:2]
        raise DataError(
            f"{first} and {second} are two forms of the split {split}. Move one away, or give --source one."
        )


def _is_named_for(file: Path, split: str) -> bool:
    return split in re.split(r"[^a-z]+", file.stem.lower())


def _open_split(paths: list[Path]) -> Split:
    readers = (read_csv(path) if path.suffix.lower() in _CSV_SUFFIXES else read_records(str(path)) for path in paths)
    return Split((pair for reader in readers for pair in reader), tuple(paths))


def _download(name: str, splits: Mapping[str, str], subset: str | None) -> dict[str, Split]:
    try:
        import datasets

        dataset = datasets.load_dataset(name, subset)
    except ImportError:
        raise DataError(f"Downloading {name} needs the hub extra: pip install datasets. Or give a file.") from None
    except Exception as error:  # The Hub's client raises many types.
        raise DataError(f"{name} is not on disk, and cannot be downloaded from the Hub: {error}") from None

    def read_split(split: str) -> Iterator[tuple[RowLocation, dict[str, Any]]]:
        return ((RowLocation(f"{name} ({split})", row), record) for row, record in enumerate(dataset[split]))

    if not set(splits) & set(dataset):
        raise DataError(f"{name} has the splits {', '.join(dataset)}, but none of {', '.join(splits)}.")
    return {our_name: Split(read_split(hub_name)) for hub_name, our_name in splits.items() if hub_name in dataset}
