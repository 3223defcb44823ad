"""Flushing files to disk, and checksumming them at a bounded read cost. Whoever wrote a file does both.

A digest is `[size, crc32]`. Digests are stored in checkpoints, so the way they are computed is part of the format.
"""

import os
import zlib
from collections.abc import Collection
from pathlib import Path

FileDigests = dict[Path, list[int]]
"""For each file: its size, its checksum, and the `max_bytes` with which that was computed."""

MAX_CHECKSUMMED_BYTES = 2**32  # For all the files of a role. The files of a larger one get equal shares of it.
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


def digest_files(files: Collection[Path], num_ranks: int = 1) -> FileDigests:
    """Digest files within one rank's part of the read budget, which `num_ranks` share."""
    max_bytes = MAX_CHECKSUMMED_BYTES // num_ranks
    if sum(file.stat().st_size for file in files) > max_bytes:
        max_bytes //= len(files)
    return {file: [*digest_file(file, max_bytes), max_bytes] for file in files}


def fsync(path: Path) -> None:
    """Flush a file's data, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
