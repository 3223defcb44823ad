"""Which files a run wrote, and those of its steps that wait for room on the disk."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from verl_like.checkpoint.manifest import digest
from verl_like.output import append_line, atomic_write, describe_disk_error

logger = logging.getLogger(__name__)

LEDGER = ".written.jsonl"
_BYTES_COMPARED, _MOST_BYTES_HELD = 2**26, 2**30


class Ledger:
    """The digests of the files that the run wrote and a user may edit or replace. `root` gives the run's directory."""

    def __init__(self, root: Callable[[], Path]) -> None:
        self._root = root
        self._entries: set[tuple[str, int, int]] = set()
        with suppress(OSError):
            for line in (root() / LEDGER).read_bytes().splitlines():
                with suppress(ValueError, TypeError):
                    self._entries.add(tuple(json.loads(line)))

    def is_ours(self, path: Path) -> bool:
        """A file that is as the run wrote it, or a directory of such files."""
        return all(entry in self._entries for entry in self._entries_of(path, path))

    def record(self, new: Path, path: Path) -> None:
        """`new` is about to become `path`."""
        for entry in self._entries_of(new, path):
            if entry not in self._entries:
                append_line(self._root() / LEDGER, entry)
                self._entries.add(entry)

    def write(self, path: Path, content: bytes) -> None:
        with atomic_write(path, self.is_ours) as new:
            new.write_bytes(content)
            self.record(new, path)

    def _entries_of(self, source: Path, path: Path) -> list[tuple[str, int, int]]:
        root, entries = self._root(), []
        for file in filter(Path.is_file, (source, *source.rglob("*"))):
            place = path.absolute() / file.relative_to(source)
            size, checksum = digest(file, _BYTES_COMPARED)
            entries.append((str(place.relative_to(root) if place.is_relative_to(root) else place), size, checksum))
        return entries


@dataclass
class _Write:
    path: Path
    run: Callable[[], None]
    size: int


class Backlog:
    """A write that fails is held in memory, and tried again with each later one. So a full disk ends no run."""

    def __init__(self) -> None:
        self._writes: list[_Write] = []
        self._failing: set[Path] = set()  # Directories.

    def add(self, path: Path, write: Callable[[], None], size: int = 0) -> None:
        self._writes.append(_Write(path, write, size))
        self.flush()
        while sum(each.size for each in self._writes) > _MOST_BYTES_HELD:
            self._writes.remove(dropped := next(each for each in self._writes if each.size))
            logger.warning("%s is given up: over %d GiB wait for the disk.", dropped.path, _MOST_BYTES_HELD >> 30)

    def flush(self) -> None:
        failing, left = set[Path](), []
        for each in self._writes:
            try:
                if each.path.parent not in failing:  # Lines stay in order.
                    each.run()
                    continue
            except OSError as error:
                failing.add(each.path.parent)
                if each.path.parent not in self._failing:
                    fault = describe_disk_error(each.path, error)
                    logger.warning("%s cannot be written: %s. It is kept until there is room.", each.path, fault)
            left.append(each)
        for directory in self._failing - failing:
            logger.info("All that waited for %s is now written.", directory)
        self._writes, self._failing = left, failing

    def close(self) -> None:
        self.flush()
        if paths := list(dict.fromkeys(str(each.path) for each in self._writes)):
            logger.warning("The run ends with %d file(s) not written in full, such as %s.", len(paths), paths[0])
