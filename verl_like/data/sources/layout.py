"""Which files hold each split of a dataset: by what `save_to_disk` wrote, by its card, or by their names."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from verl_like.data.files import is_data_file
from verl_like.data.sources.card import Subset, read_subsets
from verl_like.data.sources.repositories import CARD_FILE, Repository
from verl_like.errors import DataError, did_you_mean

UNNAMED = ""
"""The split of a dataset that has no splits."""

# The words by which the Hub knows a split.
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SHARD = re.compile(r"(?P<stem>.+)-(?P<index>\d{5})-of-(?P<count>\d{5})")
_SHARD_NUMBERS = re.compile(r"-[0-9a-f]{16}|\d+")
_SAVED_DATASET, _SAVED_SPLITS = "state.json", "dataset_dict.json"
_NOT_DATA = re.compile(r"(state|config|dataset_dict|dataset_infos?)\.json|cache-.*\.arrow")
_MEDIA_INDEXES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


@dataclass(frozen=True)
class Layout:
    """The files of a dataset's splits. They are relative to its repository, or absolute."""

    splits: dict[str, list[str]]
    # For files that only their names put in one split: the series of shards that each belongs to.
    series: dict[str, str] = field(default_factory=dict)
    saved_from: str | None = None  # The split that a lone saved Dataset was loaded from.

    def find_split(self, name: str) -> str | None:
        """Find a split by its name, or else by another word for it."""
        words = next((words for words in SPLIT_WORDS.values() if name in words), ())
        return next((split for split in (name, *words) if split in self.splits), None)


def find_layout(repository: Repository, subset: str | None) -> Layout:
    """Find the splits of a repository, or of its `subset`, which is a configuration, a folder or a file."""
    if subset in repository.files:
        return Layout({UNNAMED: [subset]})
    if layout := _read_saved(repository, PurePosixPath(subset or "")):
        return layout
    subsets = read_subsets(repository.root / CARD_FILE)
    declared = subsets.get(subset) if subset else _choose_default(repository, subsets)
    folder = PurePosixPath(declared.folder if declared else subset or "")
    files = [file for file in repository.files if PurePosixPath(file).is_relative_to(folder)]
    if subset and not declared and not files:
        known = list(subsets or dict.fromkeys(file.partition("/")[0] for file in repository.files if "/" in file))
        raise DataError(
            f"{repository.name} has no subset {subset}; it has {_join(known) or 'none'}.{did_you_mean(subset, known)}"
        )
    if declared and declared.patterns:
        layout = Layout(declared.match(repository.files))
    else:
        layout = _split_by_names([file for file in files if _holds_rows(file)], folder)

    chosen = [file for files_of_split in layout.splits.values() for file in files_of_split]
    is_plain = all(is_data_file(file) and PurePosixPath(file).name not in _MEDIA_INDEXES for file in chosen)
    if not is_plain or (declared and declared.has_reader_options):
        return _build_with_datasets(repository, declared, folder)
    if not layout.splits:
        raise DataError(f"{repository.name} holds no Parquet, Arrow, JSON, JSON Lines or CSV file.")
    return layout


def check_is_whole(name: str, split: str, files: list[str]) -> None:
    """Refuse a split that lacks a shard, or is there in two file formats."""
    if not files:
        raise DataError(f"{name} lacks the files of its split {split}. Download them.")
    if len(formats := {PurePosixPath(file).suffix.lower(): file for file in files}) > 1:
        first, second = list(formats.values())[:2]
        raise DataError(f"{name}: {first} and {second} are two forms of the split {split or 'train'}. Name one.")
    shards = defaultdict[tuple[str, int], set[str]](set)
    for match in filter(None, map(_SHARD.match, files)):
        shards[match["stem"], int(match["count"])].add(match["index"])
    for (stem, count), indices in shards.items():
        if len(indices) < count:
            raise DataError(f"{name} has {len(indices)} of the {count} shards of {stem}. Download the rest.")


def check_is_one_series(name: str, layout: Layout, split: str) -> None:
    """Refuse files that share a split's name but are not shards of it, such as those of two subsets."""
    if len(series := {layout.series.get(file): file for file in layout.splits[split]}) > 1:
        raise DataError(
            f"{name} holds several datasets: {_join(list(series.values()))}. Name the folder or the file of one, or "
            "list those that you want."
        )


def _choose_default(repository: Repository, subsets: dict[str, Subset]) -> Subset | None:
    if len(subsets) <= 1:
        return next(iter(subsets.values()), None)
    if default := next((subset for subset in subsets.values() if subset.is_default), None):
        return default
    raise DataError(
        f"{repository.name} has the subsets {_join(list(subsets))}. Name one, as in "
        f"{repository.name}/{next(iter(subsets))}."
    )


def _read_saved(repository: Repository, folder: PurePosixPath) -> Layout | None:
    """Read the layout of what `Dataset.save_to_disk` or `DatasetDict.save_to_disk` wrote, if the folder is that."""

    def read_state(directory: PurePosixPath) -> tuple[list[str], str | None]:
        [path] = repository.fetch([str(directory / _SAVED_DATASET)])
        state = json.loads(path.read_bytes())
        return [str(directory / entry["filename"]) for entry in state["_data_files"]], state.get("_split")

    try:
        if str(folder / _SAVED_SPLITS) in repository.files:
            [path] = repository.fetch([str(folder / _SAVED_SPLITS)])
            return Layout({split: read_state(folder / split)[0] for split in json.loads(path.read_bytes())["splits"]})
        if {str(folder / _SAVED_DATASET), str(folder / "dataset_info.json")} <= set(repository.files):
            files, split = read_state(folder)
            return Layout({UNNAMED: files}, saved_from=split)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"{repository.name} is not as save_to_disk wrote it ({error}). Save it again.") from None
    return None


def _holds_rows(file: str) -> bool:
    return is_data_file(file) and not _NOT_DATA.fullmatch(PurePosixPath(file).name)


def _split_by_names(files: list[str], folder: PurePosixPath) -> Layout:
    """Group files by the split in their paths. Where any names a split, those that name none are left out."""
    splits, series = defaultdict[str, list[str]](list), {}
    for file in files:
        split, series[file] = _read_path(PurePosixPath(file).relative_to(folder))
        splits[split].append(file)
    return Layout({split: files for split, files in splits.items() if split != UNNAMED} or dict(splits), series)


def _read_path(path: PurePosixPath) -> tuple[str, str]:
    """Return the split that a path names, and what the file has in common with the other shards of that split."""
    shard = _SHARD.match(path.name)
    if shard and path.parent.name == "data" and shard["stem"] != "data":  # As push_to_hub names a file.
        return shard["stem"], str(path.parent)
    if split := find_split_word(path.name):
        return split, str(path.with_name(_SHARD_NUMBERS.sub("", path.name)))
    for parent in path.parents:
        if split := find_split_word(parent.name):
            return split, str(parent)
    return UNNAMED, str(path.parent)


def find_split_word(name: str) -> str | None:
    """Find the split that a file's or a folder's name speaks of. The last word counts, as in eval_set_train."""
    words = reversed(re.split(r"[^a-z]+", name.lower()))
    return next((split for word in words for split, known in SPLIT_WORDS.items() if word in known), None)


def _build_with_datasets(repository: Repository, subset: Subset | None, folder: PurePosixPath) -> Layout:
    """Have `datasets` convert what only it can read, such as a folder of images with an index, to Arrow files."""
    try:
        import datasets
    except ImportError:
        raise DataError(f"{repository.name} can be read only with the hub extra: pip install datasets.") from None
    repository.fetch(repository.files)
    place = repository.root if subset else repository.root / folder
    try:
        built = datasets.load_dataset(str(place.absolute()), subset.name if subset else None)
    except Exception as error:  # Each of its readers has errors of its own.
        raise DataError(f"{repository.name} cannot be read by datasets: {error.__cause__ or error}") from None
    return Layout({str(split): [file["filename"] for file in rows.cache_files] for split, rows in built.items()})


def _join(names: list[str], limit: int = 12) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
