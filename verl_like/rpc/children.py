"""Processes that run users' code, and end with their parent."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from verl_like.rpc.multiplexer import Client

_START_SECONDS = 600


class ChildLost(Exception):
    """The process ended before it replied."""


class ChildFailed(Exception):
    """A request raised. The message has the cause."""


class Child:
    """Runs a module, which serves on the socket that `die_with_parent` gives it."""

    def __init__(self, module: str, log: Path | None = None) -> None:
        ours, theirs = socket.socketpair()
        self._client = Client(
            ours, lambda fault: fault if isinstance(fault, Exception) else ChildFailed(fault), ChildLost
        )
        self.call = self._client.call
        with theirs, ExitStack() as stack:
            output = stack.enter_context(log.open("ab")) if log else None
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", module, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env={"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is the controller's to handle.
            )

    @property
    def is_running(self) -> bool:
        return self._client.is_open

    async def start(self, *arguments: Any, on_loss: Callable[[], object] = lambda: None) -> None:
        """Call its method `load`, which may import a great deal."""
        await self._client.connect(on_loss)
        await asyncio.wait_for(self.call("load", *arguments), _START_SECONDS)

    def stop(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # With whatever the user's code started.
            self._process.wait()
        self._client.close()


def die_with_parent() -> socket.socket:
    """In the child: returns its end of the socket. Code that never returns would not see that close."""
    end_with(int(sys.argv[2]), lambda: os.killpg(0, signal.SIGKILL))
    return socket.socket(fileno=int(sys.argv[1]))


def end_with(parent: int, end: Callable[[], object]) -> None:
    """In a child: call `end` once that process is no longer its parent."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        end()

    threading.Thread(target=watch, daemon=True).start()
