"""`fit`'s `data` and `val_data`: the names of files, or rows in memory that are written to the run directory."""

import hashlib
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc

from verl_like.config.sections.data import REASONING_GYM_PREFIX, DataConfig, is_supervised
from verl_like.data.files import is_data_file
from verl_like.data.generated import GENERATED
from verl_like.data.location import RowLocation
from verl_like.data.sources.names import HUB_PREFIX, parse_local_name
from verl_like.data.typed_json import write_records
from verl_like.errors import DataError
from verl_like.output import staging_directory

_ROWS_PER_ARROW_BATCH = 256
_MAX_STREAMED_ROWS = 100_000  # An iterable with no length may never end.


@dataclass(frozen=True)
class DataArgument:
    """One of `fit`'s two arguments for data."""

    name: str
    key: str
    splits: tuple[str, ...]  # Those of a DatasetDict that it takes, in order of preference.

    def list_sources(self, value: Any) -> list[str] | None:
        """Return the files, folders or Hub datasets that the value names, or None if it holds the rows itself."""
        if isinstance(value, str | os.PathLike):
            return [os.fspath(value)]
        is_texts = isinstance(value, list | tuple) and all(isinstance(each, str | os.PathLike) for each in value)
        if is_texts and value and (any(map(_is_surely_source, value)) or all(map(_may_be_source, value))):
            return list(map(os.fspath, value))
        return None

    def save(self, value: Any, directory: Path, config: DataConfig) -> Path:
        """Write the rows to a file in `directory`. Its name has their digest, so it never replaces other rows."""
        value = self._select_split(value)
        with staging_directory(directory / self.splits[0]) as staging:
            if tables := _as_arrow_tables(value):
                staged = _write_arrow(staging / "rows.arrow", tables)
            else:
                staged = write_records(staging / "rows", self._locate_records(value, config))
            with staged.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:12]
            return staged.replace(directory / f"{self.splits[0]}_{digest}{''.join(staged.suffixes)}")

    def _select_split(self, value: Any) -> Any:
        if not (
            _is_instance(value, "datasets", "DatasetDict") or _is_instance(value, "datasets", "IterableDatasetDict")
        ):
            return value
        for split in self.splits:
            if split in value:
                return value[split]
        raise DataError(
            f"{self.name} has no split {' or '.join(self.splits)}; it has {', '.join(map(str, value)) or 'none'}. "
            f'Pass one of them, as in {self.name}["{next(iter(value), "train")}"].'
        )

    def _locate_records(self, value: Any, config: DataConfig) -> Iterator[tuple[RowLocation, Mapping[str, Any]]]:
        index = -1
        for index, row in enumerate(self._iterate_rows(value)):
            if index == _MAX_STREAMED_ROWS and not isinstance(value, Sized):
                raise DataError(
                    f"{self.name} has no length, and goes on after {index:,} rows. Every row is read before training. "
                    f"Pass a part, as in {self.name}.take(10_000), or a list, or the dataset's hf:OWNER/NAME."
                )
            location = RowLocation(self.name, index)
            yield location, _as_record(row, location, config)
        if index < 0:
            raise DataError(f"{self.name} is empty: it has no rows.")

    def _iterate_rows(self, value: Any) -> Iterable[Any]:
        if _is_instance(value, "pandas", "DataFrame"):
            return self._iterate_data_frame(value)
        if isinstance(value, Mapping):
            return self._iterate_columns(value)
        if isinstance(value, bytes | set | frozenset) or not (
            isinstance(value, Iterable) or hasattr(value, "__getitem__")
        ):
            raise DataError(
                f"{self.name} must be a path, a list of dicts, a DataFrame or a datasets.Dataset, not "
                f"{type(value).__name__}."
            )
        if isinstance(value, Sized) and not isinstance(value, Iterable):  # A torch Dataset need not raise IndexError.
            return (value[index] for index in range(len(value)))  # type: ignore[index]
        return value

    def _iterate_data_frame(self, frame: Any) -> Iterator[dict[Any, Any]]:
        if named_levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
            frame = frame.reset_index(named_levels)
        if not frame.columns.is_unique:
            raise DataError(f"{self.name} has the column {frame.columns[frame.columns.duplicated()][0]} twice.")
        holds_floats = [dtype.kind == "f" for dtype in frame.dtypes]  # In any other column, NaN marks a missing value.
        for row in frame.itertuples(index=False, name=None):
            yield {
                column: None if isinstance(value, float) and math.isnan(value) and not is_float else value
                for column, value, is_float in zip(frame.columns, row, holds_floats, strict=True)
            }

    def _iterate_columns(self, columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        are_lists = all(isinstance(each, Sized) and not isinstance(each, str | Mapping) for each in columns.values())
        if not are_lists or len(set(map(len, columns.values()))) > 1 or self.splits[0] in columns:
            raise DataError(
                f"{self.name} is a dict, so it must hold a list for each column, all of one length. Or pass a list "
                "with a dict for each row."
            )
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


TRAINING_DATA = DataArgument("data", "data.train_files", ("train",))
VALIDATION_DATA = DataArgument("val_data", "data.val_files", ("validation", "test"))


def _is_surely_source(entry: str | os.PathLike[str]) -> bool:
    """Tell a list of sources from a list of prompts, by one entry that no prompt would be."""
    if not isinstance(entry, str) or entry in GENERATED:
        return True
    has_prefix = entry.startswith((HUB_PREFIX, REASONING_GYM_PREFIX)) and len(entry.split()) == 1
    return has_prefix or (is_data_file(entry) and os.path.isfile(os.path.expanduser(entry)))


def _may_be_source(entry: str) -> bool:
    """Whether a text exists as a path, or is one word that is spelled as a data file or as a whole path."""
    place = parse_local_name(entry).place
    is_spelled_as_path = len(entry.split()) == 1 and (is_data_file(place) or place.startswith(("/", "~/", "./", "../")))
    return is_spelled_as_path or os.path.exists(os.path.expanduser(place))


def _as_record(row: Any, location: RowLocation, config: DataConfig) -> Mapping[str, Any]:
    """Return a row as a dict. Bare text or messages are a prompt, or in supervised training the whole example."""
    if isinstance(row, str):
        return {"text" if is_supervised(config) else config.prompt_key: row}
    if isinstance(row, list) and all(isinstance(message, Mapping) for message in row):
        return {config.messages_key if is_supervised(config) else config.prompt_key: row}
    if not isinstance(row, Mapping):
        raise DataError(f'{location}: a row must be a dict of columns, such as {{"prompt": ...}}, not {row!r:.60}.')
    for column in row:
        if not isinstance(column, str):
            raise DataError(f"{location}: a column's name must be text, not {column!r:.60}. Name the columns.")
    return row


def _as_arrow_tables(value: Any) -> Iterable[Any] | None:
    """Return the rows as Arrow tables, if that is how they are held. Images then keep their encoding."""
    if isinstance(value, pyarrow.Table) and len(value):
        return [value]
    # A transform exists only in Python, and changes the rows as they are read.
    if _is_instance(value, "datasets", "Dataset") and value.format["type"] != "custom" and len(value):
        return value.with_format("arrow").iter(_ROWS_PER_ARROW_BATCH)
    return None


def _write_arrow(path: Path, tables: Iterable[Any]) -> Path:
    first = next(remaining := iter(tables))
    with pyarrow.ipc.new_stream(str(path), first.schema) as writer:
        writer.write_table(first)
        for table in remaining:
            writer.write_table(table)
    return path


def _is_instance(value: Any, module: str, class_name: str) -> bool:
    """`isinstance`, without importing a library that the caller has not."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))
