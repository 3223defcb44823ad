"""Writing a run's small files safely: a ledger of those that it wrote, and a queue that retries failed writes."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from verl_like.output import append_line, atomic_write, describe_disk_error
from verl_like.training.digests import digest_file
from verl_like.training.file_workers import THIS_PROCESS, FileWorkers

logger = logging.getLogger(__name__)

LEDGER_FILE = ".written.jsonl"
_MAX_DIGEST_BYTES = 2**26
_MAX_QUEUED_BYTES = 2**30

_LedgerEntry = tuple[str, int, int]  # A file's path, size and checksum.


class FileLedger:
    """The digests of the files that the run wrote, which tell them from files that a user has edited or replaced.

    The run overwrites its own files, and backs up any other. `get_root` returns the run directory's path.
    """

    def __init__(self, get_root: Callable[[], Path]) -> None:
        self._get_root = get_root
        self._entries: set[_LedgerEntry] = set()
        with suppress(OSError):
            for line in (get_root() / LEDGER_FILE).read_bytes().splitlines():
                with suppress(ValueError, TypeError):
                    self._entries.add(tuple(json.loads(line)))

    def is_unmodified(self, path: Path, workers: FileWorkers = THIS_PROCESS) -> bool:
        """Whether `path` is a file that is as the run wrote it, or a directory of only such files."""
        return all(entry in self._entries for entry in self._build_entries(path, path, workers))

    def list_directories(self) -> list[str]:
        """The names of the run directory's subdirectories in which the run has written a file."""
        paths = (Path(path) for path, _, _ in self._entries)
        return sorted({path.parts[0] for path in paths if len(path.parts) > 1 and not path.is_absolute()})

    def record(self, staged: Path, destination: Path, workers: FileWorkers = THIS_PROCESS) -> None:
        """Record a file or directory that is about to be renamed from `staged` to `destination`."""
        for entry in self._build_entries(staged, destination, workers):
            if entry not in self._entries:
                append_line(self._get_root() / LEDGER_FILE, entry)
                self._entries.add(entry)

    def write(self, path: Path, content: bytes) -> None:
        """Write a file atomically, and record it. What it replaces is backed up unless the run wrote that."""
        with atomic_write(path, self.is_unmodified) as staged:
            staged.write_bytes(content)
            self.record(staged, path)

    def _build_entries(self, source: Path, destination: Path, workers: FileWorkers) -> list[_LedgerEntry]:
        """Digest the files at `source`, under the names that they have at `destination`."""
        root = self._get_root()
        files = list(filter(Path.is_file, (source, *source.rglob("*"))))
        digests = workers.map(partial(digest_file, max_bytes=_MAX_DIGEST_BYTES), files)
        entries = []
        for file, (size, checksum) in zip(files, digests, strict=True):
            path = destination.absolute() / file.relative_to(source)
            if path.is_relative_to(root):
                path = path.relative_to(root)
            entries.append((str(path), size, checksum))
        return entries


@dataclass
class _QueuedWrite:
    path: Path
    write: Callable[[], None]
    num_bytes: int


class WriteQueue:
    """Holds each write that fails in memory, and retries it with each later one, so that a full disk ends no run."""

    def __init__(self) -> None:
        self._writes: list[_QueuedWrite] = []
        self._failing_directories: set[Path] = set()

    def submit(self, path: Path, write: Callable[[], None], num_bytes: int = 0) -> None:
        """Call `write` now or, if it fails, later. Past a limit on memory, the oldest with `num_bytes` are dropped."""
        self._writes.append(_QueuedWrite(path, write, num_bytes))
        self.flush()
        while sum(queued.num_bytes for queued in self._writes) > _MAX_QUEUED_BYTES:
            dropped = next(queued for queued in self._writes if queued.num_bytes)
            self._writes.remove(dropped)
            logger.warning("%s is given up: over %d GiB wait for the disk.", dropped.path, _MAX_QUEUED_BYTES >> 30)

    def flush(self) -> None:
        """Try the queued writes in order. After a failure, the later ones in that directory wait too."""
        failing: set[Path] = set()
        remaining = []
        for queued in self._writes:
            directory = queued.path.parent
            if directory in failing:  # Appended lines must stay in order.
                remaining.append(queued)
                continue
            try:
                queued.write()
            except OSError as error:
                failing.add(directory)
                remaining.append(queued)
                if directory not in self._failing_directories:
                    reason = describe_disk_error(queued.path, error)
                    logger.warning("%s cannot be written: %s. It is kept until there is room.", queued.path, reason)
        for directory in self._failing_directories - failing:
            logger.info("All that waited for %s is now written.", directory)
        self._writes, self._failing_directories = remaining, failing

    def close(self) -> None:
        """Try the queued writes a last time, and warn of those that still fail."""
        self.flush()
        if paths := list(dict.fromkeys(str(queued.path) for queued in self._writes)):
            logger.warning("The run ends with %d file(s) not written in full, such as %s.", len(paths), paths[0])
