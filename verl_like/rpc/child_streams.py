"""A child process's standard streams, which need no room on a disk: a full one must not stop training."""

import asyncio
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from verl_like.rpc.memfd import HAS_MEMFD, create_memfd

_READ_BYTES = 2**20  # No pipe holds more by default.


@contextmanager
def open_input(content: bytes) -> Iterator[IO[bytes]]:
    """Yield a file with no name from which a child reads `content`. It is in memory if the system has memfds."""
    with open(create_memfd("input"), "w+b") if HAS_MEMFD else tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        yield file


class StderrRelay:
    """A pipe that copies a child's standard error to this process's, and keeps its last `max_bytes`.

    Start the child inside the `with` block, which gives the end to write to. The copying goes on until all writers have
    ended, so a process that the child leaves behind neither delays the caller nor gets a SIGPIPE.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._tail = max_bytes, b""
        self._loop = asyncio.get_running_loop()
        read_fd, self._write_fd = os.pipe()
        os.set_blocking(read_fd, False)
        self._pipe = open(read_fd, "rb", buffering=0)  # noqa: SIM115
        self._loop.add_reader(self._pipe, self._copy)

    def __enter__(self) -> int:
        return self._write_fd

    def __exit__(self, *exc_info: object) -> None:
        os.close(self._write_fd)

    def read_tail(self) -> bytes:
        """Return the last bytes that have been written so far."""
        if not self._pipe.closed:
            self._copy()
        return self._tail

    def _copy(self) -> None:
        chunk = self._pipe.read(_READ_BYTES)  # None if the pipe is empty for now.
        if chunk:
            self._tail = (self._tail + chunk)[-self._max_bytes :]
            with suppress(OSError):
                sys.stderr.buffer.write(chunk)
                sys.stderr.buffer.flush()
        elif chunk is not None:
            self._loop.remove_reader(self._pipe)
            self._pipe.close()
