"""Resolving an entry of data.train_files or data.val_files to the files that hold its rows."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from verl_like.config.sections.data import DataConfig, is_reasoning_gym
from verl_like.data.files import is_data_file, read_records
from verl_like.data.generated import GENERATED
from verl_like.data.location import RowLocation
from verl_like.data.reasoning_gym.records import GeneratedRecords, generate_records
from verl_like.data.reasoning_gym.request import Use
from verl_like.data.sources.card import read_subsets
from verl_like.data.sources.layout import (
    UNNAMED,
    Layout,
    check_is_one_series,
    check_is_whole,
    find_layout,
    find_split_word,
)
from verl_like.data.sources.names import HUB_PREFIX, DatasetName, looks_like_hub_name, parse_hub_name, parse_local_name
from verl_like.data.sources.repositories import CARD_FILE, HubRepository, Repository, open_folder, open_hub_repository
from verl_like.errors import DataError, did_you_mean

logger = logging.getLogger(__name__)

_DEFAULT_SPLITS = {"train": ("train",), "validation": ("validation", "test")}


@dataclass(frozen=True)
class Source:
    """The rows of a file, a dataset's split or a generator. Each iteration reads them again, with their locations."""

    name: str  # As the user wrote it.
    files: tuple[str, ...]
    split: str | None = None  # Which the dataset says that the rows are.
    commit: str | None = None  # Of a dataset on the Hub.
    rows: range | None = None  # Of a slice.
    is_whole_folder: bool = False  # It has no splits, and its name asks for none.
    generated: GeneratedRecords | None = None  # In place of files.

    def __iter__(self) -> Iterator[tuple[RowLocation, dict[str, Any]]]:
        if self.generated:
            return iter(self.generated)
        records = (pair for file in self.files for pair in read_records(file))
        return records if self.rows is None else islice(records, self.rows.start, self.rows.stop)


def open_training_data(config: DataConfig) -> tuple[list[Source], list[Source]]:
    """Open data.train_files and data.val_files, and log which split and commit each dataset gives."""
    uses: list[tuple[str, Use]] = [(name, "train") for name in config.train_files]
    opened = open_sources([*uses, *((name, "validation") for name in config.val_files)], config)
    training, validation = opened[: len(uses)], opened[len(uses) :]
    for source in validation:
        if source.is_whole_folder and any(source.files == other.files for other in training):
            raise DataError(
                f"{source.name} has no splits, so data.val_files would be the training rows. Hold some out with "
                f"data.train_files=\"'{source.name}:train[:90%]'\" data.val_files=\"'{source.name}:train[90%:]'\"."
            )
    for key, sources in (("data.train_files", training), ("data.val_files", validation)):
        for source in sources:
            if source.split:
                commit = f", at commit {source.commit}" if source.commit else ""
                is_held_out = key == "data.train_files" and find_split_word(source.split) in ("validation", "test")
                level = logging.WARNING if is_held_out else logging.INFO
                logger.log(level, "%s reads the split %s of %s%s", key, source.split, source.name, commit)
    return training, validation


def open_sources(uses: Sequence[tuple[str, Use]], config: DataConfig) -> list[Source]:
    """Open each name for its use. reasoning-gym's tasks are generated together, once the files have been found."""
    tasks = [(name, use) for name, use in uses if is_reasoning_gym(name)]
    sources = {each: open_source(*each) for each in uses if each not in tasks}
    if tasks:
        for (name, use), records in zip(tasks, generate_records(tasks, config), strict=True):
            sources[name, use] = Source(name, files=(), generated=records)
    return [sources[each] for each in uses]


def open_source(name: str, use: Use) -> Source:
    """Find the files of a source, downloading those on the Hub. `use` chooses the split if the name does not."""
    if name in GENERATED or _is_file(name):
        return Source(name, (name,))
    parsed, repository, subset = _open_repository(name)
    layout = find_layout(repository, subset)
    if isinstance(repository, HubRepository) and UNNAMED in layout.splits and subset not in repository.files:
        layout = replace(layout, splits={layout.saved_from or "train": layout.splits[UNNAMED]})  # As the Hub shows it.
    split = _choose_split(name, parsed, layout, use)
    check_is_whole(name, split, layout.splits[split])
    check_is_one_series(name, layout, split)
    files = tuple(map(str, repository.fetch(layout.splits[split])))

    rows = None
    if parsed.start or parsed.stop:
        num_rows = sum(1 for _ in Source(name, files))
        if not (rows := parsed.select_rows(num_rows)):
            raise DataError(f"{name} selects none of the split's {num_rows} rows.")
    return Source(
        name,
        files,
        split=split or (layout.saved_from if use == "train" else None),
        commit=repository.commit if isinstance(repository, HubRepository) else None,
        rows=rows,
        is_whole_folder=split == UNNAMED and not parsed.split,
    )


def _open_repository(name: str) -> tuple[DatasetName, Repository, str | None]:
    """Open the repository that a name points into, and return it with the parsed name and the subset.

    Only a name that starts with `hf:` is looked for on the Hub.
    """
    if name.startswith(HUB_PREFIX):
        parsed = parse_hub_name(name)
        return parsed, open_hub_repository(parsed.place, parsed.revision), parsed.subset
    parsed = DatasetName(name) if os.path.isdir(os.path.expanduser(name)) else parse_local_name(name)
    path = Path(os.path.expanduser(parsed.place))
    try:
        if _is_file(parsed.place):
            return parsed, Repository(name, path.parent, [path.name]), path.name
        if path.name in read_subsets(path.parent / CARD_FILE):
            return parsed, open_folder(path.parent), path.name
        if parsed.place and path.is_dir():
            return parsed, open_folder(path), None
    except OSError as error:
        raise DataError(f"{name:.300} cannot be read: {error.strerror}.") from None
    remedy = "Check the path."
    if looks_like_hub_name(parsed.place) and not is_data_file(parsed.place):
        remedy = f"Check the path, or write {HUB_PREFIX}{name} for a dataset on the Hugging Face Hub."
    elif name.lower().startswith(("reasoning_gym", "reasoning-gym")):
        remedy = "Check the path, or write reasoning_gym:TASK for a task of reasoning-gym."
    raise DataError(f"{name} does not exist (looked for {path.absolute()}). {remedy}")


def _is_file(name: str) -> bool:
    path = os.path.expanduser(name)
    return os.path.exists(path) and not os.path.isdir(path)


def _choose_split(name: str, parsed: DatasetName, layout: Layout, use: Use) -> str:
    if UNNAMED in layout.splits:
        if parsed.split in (None, "train", layout.saved_from):  # `datasets` calls such rows train.
            return UNNAMED
        raise DataError(f"{parsed.place} has no splits. Leave out :{parsed.split}.")
    wanted = (parsed.split,) if parsed.split else _DEFAULT_SPLITS[use]
    if split := next(filter(None, map(layout.find_split, wanted)), None):
        return split
    problem = f"{name} has no split {' or '.join(wanted)}; it has {', '.join(layout.splits)}."
    if parsed.split:
        raise DataError(problem + did_you_mean(parsed.split, layout.splits))
    place = name.removesuffix(f"@{parsed.revision}")
    raise DataError(
        f"{problem} To use one all the same, name it: {place}:{next(iter(layout.splits))}{name[len(place) :]}"
    )
