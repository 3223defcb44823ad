"""The subsets that a dataset's card declares, under `configs` in the header of its README.md."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from verl_like.errors import DataError

_HEADER = re.compile(r"\s*---\s*?\n(.*?)\n---", re.DOTALL)
_LAYOUT_KEYS = {"config_name", "data_dir", "data_files", "default", "description", "version"}


@dataclass(frozen=True)
class Subset:
    """One configuration of a dataset."""

    name: str
    is_default: bool
    folder: str  # Which the patterns are relative to.
    patterns: dict[str, list[str]]  # By split. With none, the files' names tell their splits.
    has_reader_options: bool  # Such as a CSV's column names, which only `datasets` applies.

    def match(self, files: list[str]) -> dict[str, list[str]]:
        """Select the files of each split, in the order of its patterns."""
        return {
            split: [file for pattern in patterns for file in files if _matches(file, self.folder, pattern)]
            for split, patterns in self.patterns.items()
        }


def read_subsets(card: Path) -> dict[str, Subset]:
    """Read a card's subsets by name. There are none if the file is missing, or declares none."""
    header = _HEADER.match(card.read_text("utf-8-sig", errors="replace")) if card.is_file() else None
    if not header or "configs" not in header[1]:
        return {}
    try:
        metadata = yaml.safe_load(header[1])
        configs = metadata.get("configs") if isinstance(metadata, dict) else None
        # Old cards list only the names.
        subsets = [_parse_subset(config) for config in configs or () if not isinstance(config, str)]
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise DataError(f"{card}: its header's configs cannot be read ({cause:.200}). Name the data's files.") from None
    return {subset.name: subset for subset in subsets}


def _parse_subset(config: dict[str, Any]) -> Subset:
    name = str(config.get("config_name", "default"))
    patterns: dict[str, list[str]] = {}
    for entry in _as_list(config.get("data_files") or []):
        split, paths = ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        patterns.setdefault(str(split), []).extend(map(str, _as_list(paths)))
    return Subset(
        name=name,
        is_default=bool(config.get("default")) or name == "default",
        folder=str(config.get("data_dir") or ""),
        patterns=patterns,
        has_reader_options=not config.keys() <= _LAYOUT_KEYS,
    )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _matches(file: str, folder: str, pattern: str) -> bool:
    """Match a glob in which only `**` crosses folders."""
    pattern = PurePosixPath(folder, pattern).as_posix()
    if "**" in pattern:
        return fnmatchcase(file, pattern) or fnmatchcase(file, pattern.replace("**/", ""))
    return file.count("/") == pattern.count("/") and fnmatchcase(file, pattern)
