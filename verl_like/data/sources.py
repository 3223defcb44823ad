"""Finding the splits of a dataset that is to be prepared: in a file, in a directory, or on the Hub."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_like.data.files import read_records
from verl_like.data.parquet import mark_of
from verl_like.data.place import Place
from verl_like.data.text_files import read_table
from verl_like.errors import DataError
from verl_like.output import ASIDE

_TABLES = (".csv", ".tsv")
_SUFFIXES = (".parquet", ".jsonl", ".json", *_TABLES)


@dataclass(frozen=True)
class Split:
    records: Iterator[tuple[Place, dict[str, Any]]]
    files: tuple[Path, ...] = ()


def open_splits(source: str, splits: Mapping[str, str], subset: str | None, output: Path) -> dict[str, Split]:
    """By our name for each. `splits` maps the Hub's names to ours."""
    path, ours = Path(source).expanduser(), list(splits.values())
    if path.is_file():
        return {next((split for split in ours if _is_of_split(path, split)), ours[0]): _split([path])}
    if path.is_dir():
        files = _files_in(path / subset if subset and (path / subset).is_dir() else path, output)
        names = {split: [split, *(theirs for theirs in splits if splits[theirs] == split)] for split in ours}
        found = {split: [file for file in files if any(_is_of_split(file, n) for n in names[split])] for split in ours}
        if not any(found.values()):
            raise DataError(f"{source} has no file named for {' or '.join(ours)}. Give --source one file.")
        for split, paths in found.items():
            _check_one_form(split, paths)
        return {split: _split(paths) for split, paths in found.items() if paths}
    if path.suffix.lower() in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise DataError(f"{source} does not exist. Check the path.")
    return _download(source, splits, subset)


def _files_in(root: Path, output: Path) -> list[Path]:
    """But for those that are hidden or set aside, and for an earlier output, if it lies among other files."""
    files = [
        file
        for file in sorted(root.rglob("*"))
        if file.suffix.lower() in _SUFFIXES and file.is_file()
        if not any(part.startswith((".", "__MACOSX")) or ASIDE.fullmatch(part) for part in file.relative_to(root).parts)
    ]
    return [file for file in files if not (file.parent.resolve() == output.resolve() and mark_of(file))] or files


def _check_one_form(split: str, files: list[Path]) -> None:
    """Shards have one format. Two formats hold the same rows, more often than not."""
    if len(forms := {file.suffix.lower(): file for file in files}) > 1:
        first, second = list(forms.values())[:2]
        raise DataError(
            f"{first} and {second} are two forms of the split {split}. Move one away, or give --source one."
        )


def _is_of_split(file: Path, split: str) -> bool:
    return split in re.split(r"[^a-z]+", file.stem.lower())


def _split(paths: list[Path]) -> Split:
    readers = (read_table(path) if path.suffix.lower() in _TABLES else read_records(str(path)) for path in paths)
    return Split((pair for reader in readers for pair in reader), tuple(paths))


def _download(name: str, splits: Mapping[str, str], subset: str | None) -> dict[str, Split]:
    try:
        import datasets

        dataset = datasets.load_dataset(name, subset)
    except ImportError:
        raise DataError(f"Downloading {name} needs the hub extra: pip install datasets. Or give a file.") from None
    except Exception as error:  # The Hub's client raises many types.
        raise DataError(f"{name} is not on disk, and cannot be downloaded from the Hub: {error}") from None

    def records(split: str) -> Iterator[tuple[Place, dict[str, Any]]]:
        return ((Place(f"{name} ({split})", row), record) for row, record in enumerate(dataset[split]))

    if not set(splits) & set(dataset):
        raise DataError(f"{name} has the splits {', '.join(dataset)}, but none of {', '.join(splits)}.")
    return {ours: Split(records(theirs)) for theirs, ours in splits.items() if theirs in dataset}
