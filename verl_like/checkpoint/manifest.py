"""Checksums that tell a file from a damaged or different one, at a bounded cost."""

import os
import zlib
from pathlib import Path

# All files together are read up to this. Past it, each is read at evenly spaced places, and its size is compared.
_BYTES_READ = 2**32
_BLOCK = 2**20


def digest(file: Path, allowance: int) -> list[int]:
    size, checksum = file.stat().st_size, 0
    blocks = -(-size // _BLOCK)
    read = min(blocks, max(allowance // _BLOCK, 2))
    with file.open("rb") as stream:
        for number in range(read):
            stream.seek(number * (blocks - 1) // max(read - 1, 1) * _BLOCK)
            checksum = zlib.crc32(stream.read(_BLOCK), checksum)
    return [size, checksum]


def contents(place: str, *patterns: str) -> list[list[int]] | str:
    """The digests of a file, or of those in a directory that match. What is not on this disk is known by its name."""
    path = Path(place).expanduser()
    if path.is_dir():
        return [digest(file, 2**22) for file in sorted(each for pattern in patterns for each in path.glob(pattern))]
    return [digest(path, 2**26)] if path.is_file() else place


def manifest(directory: Path) -> dict[str, list[int]]:
    """Of every file in it, once each is on the disk."""
    for path in (*directory.rglob("*"), directory):
        sync(path)
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    share = _shares([file.stat().st_size for file in files])
    return {file.relative_to(directory).as_posix(): [*digest(file, share), share] for file in files}


def damaged_file(directory: Path, files: dict[str, list[int]]) -> str | None:
    for name, (*expected, allowance) in files.items():
        try:
            if digest(directory / name, allowance) != expected:
                return f"{name} has changed"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
    return None


def _shares(sizes: list[int]) -> int:
    return _BYTES_READ if sum(sizes) <= _BYTES_READ else _BYTES_READ // len(sizes)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
