"""The one way in which commands and scripts write their output.

A file or directory appears whole or not at all. What is there already is replaced only if the writer knows it for its
own; anything else is refused, or moved to `previous_N/` beside it.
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

IsOurs = Callable[[Path], bool]
"""Whether what is at a path was written by the same kind of command, and so may be replaced."""

ASIDE = re.compile(r"previous_\d+")
_SCRATCH = ".verl-like.partial"
_LONGEST_LINE = 2**24


def never(_: Path) -> bool:
    return False


def always(_: Path) -> bool:
    """For a name in a run directory, which the run made its own when it began."""
    return True


def begins_with(start: str) -> IsOurs:
    def is_ours(path: Path) -> bool:
        with suppress(OSError), path.open("rb") as file:
            return file.read(len(start.encode())) == start.encode()
        return False

    return is_ours


def is_free(path: Path, is_ours: IsOurs) -> bool:
    """Whether writing there loses nothing. Nor does replacing an empty file or directory."""
    if not path.exists():
        return not path.is_symlink()
    return (not any(path.iterdir()) if path.is_dir() else path.is_file() and not path.stat().st_size) or is_ours(path)


def check_free(path: Path, is_ours: IsOurs, key: str) -> None:
    """`key` is the option that names the output."""
    if not is_free(path, is_ours):
        origin = "" if is_ours is never else ", and is not as this command wrote it"
        raise UserError(f"{path} exists already{origin}. Give another {key}, or move it away.")


@contextmanager
def writing(path: Path, is_ours: IsOurs, key: str | None = None) -> Iterator[Path]:
    """Gives a path at which to make a file or directory, which then takes the place of `path`.

    What is there and is not ours is refused if a `key` names it, and else set aside.
    """
    if key:
        check_free(path, is_ours, key)
    with scratch_beside(path) as scratch:
        yield (new := scratch / "new")
        if key:
            check_free(path, is_ours, key)
        elif not is_free(path, is_ours):
            set_aside([path], path.parent)
        if new.is_dir() and (path.is_symlink() or path.exists()):  # A rename replaces only a file by a file.
            path.rename(scratch / "old")
        new.replace(path)


def write_text(path: Path, text: str, is_ours: IsOurs, key: str | None = None) -> None:
    with writing(path, is_ours, key) as new:
        new.write_text(text, "utf-8")


def write_generated(path: Path, text: str) -> None:
    """For a script that makes the same file each time. Another that has its name is set aside."""
    write_text(path, text, lambda old: old.is_file() and old.read_bytes() == text.encode())


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A directory on the same disk, which is then removed. So are any that a killed writer left for this path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_up(path)
    (scratch := path.parent / f"{_stem(path)}{secrets.token_hex(4)}{_SCRATCH}").mkdir()
    try:
        with (scratch / "locking").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (scratch / "locking").rename(scratch / "lock")  # Only now can another writer try it.
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def clear_up(path: Path) -> None:
    """Remove what a killed writer left for this path. One that had moved a directory out of the way is finished."""
    for name in os.listdir(path.parent):
        if name.endswith(_SCRATCH) and name.startswith(_stem(path)):
            with suppress(OSError), ((scratch := path.parent / name) / "lock").open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if (scratch / "old").exists() and (scratch / "new").exists() and not os.path.lexists(path):
                    (scratch / "new").rename(path)
                shutil.rmtree(scratch)


def _stem(path: Path) -> str:
    return f".{path.name[:100]}."


def set_aside(paths: Iterable[Path], directory: Path, copies: Iterable[Path] = ()) -> None:
    """Move those that exist to a new `previous_N/` in the directory that holds them, with copies of some others."""
    if not (moved := [path for path in paths if os.path.lexists(path)]):
        return
    aside = next(path for number in count(1) if not os.path.lexists(path := directory / f"previous_{number}"))
    aside.mkdir()
    for path in filter(Path.is_file, copies):
        shutil.copyfile(path, aside / path.relative_to(directory))
    for path in moved:
        (target := aside / path.relative_to(directory)).parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():  # A relative one would point elsewhere.
            target.symlink_to(path.resolve())
            path.unlink()
        else:
            path.rename(target)
    names = ", ".join(path.name for path in moved[:4]) + (f" and {len(moved) - 4} more" if moved[4:] else "")
    logger.warning("Moved to %s, so as not to be overwritten: %s", aside, names)


def remove_matching(directory: Path, pattern: str) -> None:
    """Remove the entries of a working directory that have our kind of name, and then it, if nothing else is in it."""
    with suppress(OSError):
        for path in directory.iterdir():
            if re.fullmatch(pattern, path.name):
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
        directory.rmdir()


def append_line(path: Path, value: object) -> None:
    """Add a line to a JSON Lines file, whole or not at all. A last line that a crash tore is dropped first."""
    with path.open("a+b", buffering=0) as file:
        end, separator = _end_of_whole_lines(file)
        rest = separator + json.dumps(value).encode() + b"\n"
        try:
            file.truncate(end)
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.truncate(end)
            raise


def _end_of_whole_lines(file: IO[bytes]) -> tuple[int, bytes]:
    """And the line end that is missing there, if one is."""
    size = file.seek(0, os.SEEK_END)
    if not size or os.pread(file.fileno(), 1, size - 1) == b"\n":
        return size, b""
    tail = os.pread(file.fileno(), _LONGEST_LINE, max(size - _LONGEST_LINE, 0)).rpartition(b"\n")[2]
    try:
        json.loads(tail)
    except ValueError:
        if tail.startswith(b"{"):
            return size - len(tail), b""
    return size, b"\n"


def disk_fault(path: Path, error: Exception) -> str:
    """Why a write failed, and on which disk."""
    nearest = next(each for each in (path.absolute(), *path.absolute().parents) if os.path.exists(each)).resolve()
    mount = next(each for each in (nearest, *nearest.parents) if os.path.ismount(each))
    cause = getattr(error, "strerror", None) or error
    return f"{cause} (the disk at {mount} has {shutil.disk_usage(nearest).free / 2**20:,.0f} MiB free)"


def lock_directory(directory: Path) -> IO[str] | None:
    """An open file that holds the directory until it is closed, or None if another has it."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = (directory / ".lock").open("a")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


def is_locked(directory: Path) -> bool:
    try:
        with (directory / ".lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
