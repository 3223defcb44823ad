"""File checksums with a bounded read cost, to detect corrupt checkpoints and changed inputs.

A digest is `[size, crc32]`. Digests are stored in checkpoints, so the way they are computed is part of the format.
"""

import os
import zlib
from pathlib import Path

Manifest = dict[str, list[int]]
"""For each file's relative path: its size, its checksum, and the `max_bytes` with which that was computed."""

_MAX_MANIFEST_BYTES = 2**32  # For all files together. A larger checkpoint's files get equal shares of it.
_MAX_BYTES_PER_SHARD = 2**22
_MAX_BYTES_OF_SINGLE_FILE = 2**26
_BLOCK_BYTES = 2**20


def digest_file(file: Path, max_bytes: int) -> list[int]:
    """Return a file's size and CRC-32.

    A file larger than `max_bytes` is sampled in evenly spaced blocks, which include its first and its last.
    """
    size = file.stat().st_size
    num_blocks = -(-size // _BLOCK_BYTES)
    num_sampled = min(num_blocks, max(max_bytes // _BLOCK_BYTES, 2))
    checksum = 0
    with file.open("rb") as stream:
        for index in range(num_sampled):
            block = index * (num_blocks - 1) // max(num_sampled - 1, 1)
            stream.seek(block * _BLOCK_BYTES)
            checksum = zlib.crc32(stream.read(_BLOCK_BYTES), checksum)
    return [size, checksum]


def digest_contents(location: str, *patterns: str) -> list[list[int]] | str:
    """Identify an input by its content: the digest of a file, or those of a directory's files that match `patterns`.

    A location that is not on this disk, such as a model on the Hub, is identified by its name.
    """
    path = Path(location).expanduser()
    if path.is_dir():
        files = sorted(file for pattern in patterns for file in path.glob(pattern))
        return [digest_file(file, _MAX_BYTES_PER_SHARD) for file in files]
    if path.is_file():
        return [digest_file(path, _MAX_BYTES_OF_SINGLE_FILE)]
    return location


def build_manifest(directory: Path) -> Manifest:
    """Flush everything in a directory to disk, and then digest each of its files."""
    for path in (*directory.rglob("*"), directory):
        fsync(path)
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    max_bytes = _MAX_MANIFEST_BYTES
    if sum(file.stat().st_size for file in files) > _MAX_MANIFEST_BYTES:
        max_bytes //= len(files)
    return {file.relative_to(directory).as_posix(): [*digest_file(file, max_bytes), max_bytes] for file in files}


def find_corrupt_file(directory: Path, files: Manifest) -> str | None:
    """Describe the first file that does not match its entry in `files`, or return None if all do."""
    for name, (*expected, max_bytes) in files.items():
        try:
            if digest_file(directory / name, max_bytes) != expected:
                return f"{name} has changed"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
    return None


def fsync(path: Path) -> None:
    """Flush a file's data, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
