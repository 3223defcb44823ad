"""A worker's own log file, which holds what the worker prints and why it crashed."""

import faulthandler
import logging
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

logger = logging.getLogger(__name__)


class WorkerLog:
    """A copy of this process's stdout, stderr, logging and crash tracebacks in a file.

    It is never undone, so it suits only a process that is nothing but a worker.
    """

    def __init__(self, path: Path) -> None:
        self._file: TextIO | None = None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a", buffering=1, encoding="utf-8", errors="replace")
        except OSError as error:
            logger.warning("A worker has no log file: %s", error)
            return
        faulthandler.enable(self._file)
        sys.stdout, sys.stderr = _Tee(sys.stdout, self._file), _Tee(sys.stderr, self._file)
        for name in ("verl_like", "transformers", "torch"):  # Their handlers still hold the original streams.
            if logging.getLogger(name).hasHandlers():
                logging.getLogger(name).addHandler(logging.StreamHandler(self._file))
        self.write_line(f"Started as process {os.getpid()} on {socket.gethostname()}")

    def write_line(self, text: str) -> None:
        """Write a line with a timestamp to the file only."""
        if self._file:
            with suppress(OSError):
                print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=self._file)


class _Tee:
    """A text stream that also writes to a second one, whose errors it ignores."""

    def __init__(self, stream: TextIO, copy: TextIO) -> None:
        self._stream, self._copy = stream, copy

    def write(self, text: str) -> int:
        """Write to both streams."""
        with suppress(OSError):
            self._copy.write(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
