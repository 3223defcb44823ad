"""Atomic writes that never destroy a user's files. Every command and script writes its output through this module.

A file or directory appears whole or not at all. An existing one is replaced only if the writer recognizes it as its
own earlier output. Anything else is either refused, or moved to a backup directory `previous_N/` beside it.
"""

import fcntl
import json
import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO

from verl_like.errors import UserError

logger = logging.getLogger(__name__)

ReplacePolicy = Callable[[Path], bool]
"""A test of whether an existing path was written by the same kind of command, and so may be replaced."""

BACKUP_DIR_PATTERN = re.compile(r"previous_\d+")
_STAGING_SUFFIX = ".verl-like.partial"
_MAX_LINE_BYTES = 2**24
_MAX_NAMES_LOGGED = 4


def never_replace(_: Path) -> bool:
    """The policy for an output whose earlier version must be kept."""
    return False


def always_replace(_: Path) -> bool:
    """The policy for a path that the writer owns, such as a name in a run directory, claimed when the run began."""
    return True


def replace_if_starts_with(prefix: str) -> ReplacePolicy:
    """Build the policy that replaces only a file whose content starts with `prefix`."""
    expected = prefix.encode()

    def starts_with_prefix(path: Path) -> bool:
        with suppress(OSError), path.open("rb") as file:
            return file.read(len(expected)) == expected
        return False

    return starts_with_prefix


def _is_replaceable(path: Path, can_replace: ReplacePolicy) -> bool:
    """Whether writing at `path` loses nothing: it is absent, empty, or the writer's own."""
    if not path.exists():
        return not path.is_symlink()
    is_empty = not any(path.iterdir()) if path.is_dir() else path.is_file() and path.stat().st_size == 0
    return is_empty or can_replace(path)


def check_replaceable(path: Path, can_replace: ReplacePolicy, key: str) -> None:
    """Raise a UserError if writing at `path` would destroy something. `key` is the option that names the output."""
    if not _is_replaceable(path, can_replace):
        origin = "" if can_replace is never_replace else ", and is not as this command wrote it"
        raise UserError(f"{path} exists already{origin}. Give another {key}, or move it away.")


@contextmanager
def atomic_write(path: Path, can_replace: ReplacePolicy, key: str | None = None) -> Iterator[Path]:
    """Yield a temporary path at which to create a file or directory, and rename it to `path` when the block ends.

    If `path` holds something that may not be replaced, that is an error when the option `key` named the path.
    Without a `key`, it is moved to a backup directory.
    """
    if key:
        check_replaceable(path, can_replace, key)
    with staging_directory(path) as staging:
        new = staging / "new"
        yield new
        if key:
            check_replaceable(path, can_replace, key)
        elif not _is_replaceable(path, can_replace):
            move_to_backup([path], path.parent)
        if new.is_dir() and (path.is_symlink() or path.exists()):  # A rename can only replace a file by a file.
            path.rename(staging / "old")
        new.replace(path)


def write_text(path: Path, text: str, can_replace: ReplacePolicy, key: str | None = None) -> None:
    """Write a UTF-8 text file by `atomic_write`."""
    with atomic_write(path, can_replace, key) as new:
        new.write_text(text, "utf-8")


def write_generated(path: Path, text: str) -> None:
    """Write a file that a script generates identically each time. A different file of that name is backed up."""
    write_text(path, text, lambda old: old.is_file() and old.read_bytes() == text.encode())


@contextmanager
def staging_directory(path: Path) -> Iterator[Path]:
    """Yield a locked temporary directory beside `path`, and so on the same file system, and remove it afterwards.

    Those that killed writers left for the same path are removed first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    clean_stale_staging(path)
    staging = path.parent / f"{_staging_prefix(path)}{secrets.token_hex(4)}{_STAGING_SUFFIX}"
    staging.mkdir()
    try:
        with (staging / "locking").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (staging / "locking").rename(staging / "lock")  # Other writers see the lock file only once it is held.
            yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def clean_stale_staging(path: Path) -> None:
    """Remove the staging directories that killed writers left for `path`.

    If a writer died between moving the old directory away and renaming the new one, its write is completed first.
    """
    for name in os.listdir(path.parent):
        if not (name.endswith(_STAGING_SUFFIX) and name.startswith(_staging_prefix(path))):
            continue
        staging = path.parent / name
        with suppress(OSError), (staging / "lock").open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Raises while the writer is alive.
            if (staging / "old").exists() and (staging / "new").exists() and not os.path.lexists(path):
                (staging / "new").rename(path)
            shutil.rmtree(staging)


def _staging_prefix(path: Path) -> str:
    return f".{path.name[:100]}."


def move_to_backup(paths: Iterable[Path], directory: Path, copies: Iterable[Path] = ()) -> None:
    """Move those of `paths` that exist into a new `previous_N/` in `directory`, which must contain them.

    If anything is moved, the files in `copies` are copied there too.
    """
    existing = [path for path in paths if os.path.lexists(path)]
    if not existing:
        return
    candidates = (directory / f"previous_{number}" for number in count(1))
    backup = next(path for path in candidates if not os.path.lexists(path))
    backup.mkdir()
    for path in filter(Path.is_file, copies):
        shutil.copyfile(path, backup / path.relative_to(directory))
    for path in existing:
        target = backup / path.relative_to(directory)
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():  # A relative link would point elsewhere after a move.
            target.symlink_to(path.resolve())
            path.unlink()
        else:
            path.rename(target)
    names = ", ".join(path.name for path in existing[:_MAX_NAMES_LOGGED])
    if len(existing) > _MAX_NAMES_LOGGED:
        names += f" and {len(existing) - _MAX_NAMES_LOGGED} more"
    logger.warning("Moved to %s, so as not to be overwritten: %s", backup, names)


def remove_matching(directory: Path, pattern: str) -> None:
    """Remove the entries of a directory whose names match a regex, and then the directory, if that left it empty."""
    with suppress(OSError):
        for path in directory.iterdir():
            if not re.fullmatch(pattern, path.name):
                continue
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()
        directory.rmdir()


def append_line(path: Path, value: object) -> None:
    """Append a value to a JSON Lines file, whole or not at all. A last line that a crash cut off is dropped first."""
    with path.open("a+b", buffering=0) as file:
        end, separator = _find_append_offset(file)
        remaining = separator + json.dumps(value).encode() + b"\n"
        try:
            file.truncate(end)
            while remaining:
                remaining = remaining[file.write(remaining) :]
        except OSError:
            file.truncate(end)
            raise


def _find_append_offset(file: IO[bytes]) -> tuple[int, bytes]:
    """Return the offset at which the file's complete lines end, and the newline to write there if one is missing."""
    size = file.seek(0, os.SEEK_END)
    if not size or os.pread(file.fileno(), 1, size - 1) == b"\n":
        return size, b""
    last_line = os.pread(file.fileno(), _MAX_LINE_BYTES, max(size - _MAX_LINE_BYTES, 0)).rpartition(b"\n")[2]
    try:
        json.loads(last_line)
    except ValueError:
        if last_line.startswith(b"{"):
            return size - len(last_line), b""
    return size, b"\n"


def describe_disk_error(path: Path, error: Exception) -> str:
    """Describe why a write at `path` failed, with the mount point of its disk and the free space there."""
    nearest = next(each for each in (path.absolute(), *path.absolute().parents) if os.path.exists(each)).resolve()
    mount = next(each for each in (nearest, *nearest.parents) if os.path.ismount(each))
    cause = getattr(error, "strerror", None) or error
    return f"{cause} (the disk at {mount} has {shutil.disk_usage(nearest).free / 2**20:,.0f} MiB free)"


def lock_directory(directory: Path) -> IO[str] | None:
    """Lock a directory. Return an open file that holds the lock until it is closed, or None if the lock is taken."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = (directory / ".lock").open("a")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


def is_locked(directory: Path) -> bool:
    """Test whether anyone holds the lock of `lock_directory`."""
    try:
        with (directory / ".lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
