"""Finding all the splits of a dataset that a script is to prepare."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from verl_like.data.files import is_data_file
from verl_like.data.location import RowLocation
from verl_like.data.parquet import read_mark
from verl_like.data.sources.card import read_subsets
from verl_like.data.sources.layout import UNNAMED, check_is_whole, find_layout, find_split_word
from verl_like.data.sources.names import HUB_PREFIX, DatasetName, looks_like_hub_name, parse_hub_name
from verl_like.data.sources.repositories import CARD_FILE, Repository, open_folder
from verl_like.data.sources.source import Source
from verl_like.errors import DataError


@dataclass(frozen=True)
class Split:
    """The records of one split, read lazily, and the local files that they come from."""

    records: Iterable[tuple[RowLocation, dict[str, Any]]]
    files: tuple[Path, ...] = ()


def open_splits(source: str, splits: Mapping[str, str], subset: str | None, output: Path) -> dict[str, Split]:
    """Open the splits of a source, keyed by our name for each. `splits` maps the Hub's names to ours."""
    path = Path(source).expanduser()
    our_names = list(splits.values())
    if path.is_file():
        split = find_split_word(path.name)
        return {split if split in our_names else our_names[0]: _open_files([path])}
    if path.is_dir():
        return _open_folder(_leave_out_prepared(open_folder(path), output), splits, subset)
    if source.startswith(HUB_PREFIX) or (looks_like_hub_name(source) and not is_data_file(source)):
        return _download(parse_hub_name(HUB_PREFIX + source.removeprefix(HUB_PREFIX)), splits, subset)
    raise DataError(f"{source} does not exist. Check the path.")


def _open_folder(folder: Repository, splits: Mapping[str, str], subset: str | None) -> dict[str, Split]:
    if subset and not (folder.root / subset).is_dir() and subset not in read_subsets(folder.root / CARD_FILE):
        subset = None  # The folder is the subset.
    layout = find_layout(folder, subset)
    found = {
        our_name: layout.splits[split]
        for hub_name, our_name in splits.items()
        if (split := layout.find_split(our_name) or layout.find_split(hub_name))
    }
    if UNNAMED in layout.splits and not layout.series:  # One saved Dataset, which is like one file.
        found = {splits.get(layout.saved_from or "") or next(iter(splits.values())): layout.splits[UNNAMED]}
    if not found:
        raise DataError(f"{folder.name} has no file named for {' or '.join(splits.values())}. Give --source one file.")
    for split, files in found.items():
        check_is_whole(folder.name, split, files)
    return {split: _open_files(folder.fetch(files)) for split, files in found.items()}


def _leave_out_prepared(folder: Repository, output: Path) -> Repository:
    """Leave out the output of an earlier preparation, unless the folder holds no other data."""

    def is_prepared(file: Path) -> bool:
        return file.parent.resolve() == output.resolve() and bool(read_mark(file))

    others = [file for file in folder.files if not is_prepared(folder.root / file)]
    return replace(folder, files=others) if any(map(is_data_file, others)) else folder


def _open_files(paths: list[Path]) -> Split:
    return Split(Source(str(paths[0]), tuple(map(str, paths))), tuple(paths))


def _download(name: DatasetName, splits: Mapping[str, str], subset: str | None) -> dict[str, Split]:
    """Load a dataset with `datasets`, so that a script's `convert` gets decoded features, such as PIL images."""
    if name.split:
        raise DataError(f"A script prepares every split. Leave :{name.split} out of --source.")
    options = {"revision": name.revision} if name.revision else {}
    try:
        import datasets

        dataset = datasets.load_dataset(name.place, name.subset or subset, **options)
    except ImportError:
        raise DataError(f"Preparing {name.place} needs the hub extra: pip install datasets. Or give a file.") from None
    except Exception as error:  # The Hub's client raises many types.
        raise DataError(f"{name.place} is not on disk, and cannot be downloaded from the Hub: {error}") from None

    def read_split(split: str) -> Iterator[tuple[RowLocation, dict[str, Any]]]:
        return ((RowLocation(f"{name.place} ({split})", row), record) for row, record in enumerate(dataset[split]))

    if not set(splits) & set(dataset):
        raise DataError(f"{name.place} has the splits {', '.join(dataset)}, but none of {', '.join(splits)}.")
    return {our_name: Split(read_split(hub_name)) for hub_name, our_name in splits.items() if hub_name in dataset}
