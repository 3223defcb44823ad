"""Child processes that run users' code, serve their parent's requests, and die with their parent."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from verl_like.rpc.multiplexer import RpcClient

_START_TIMEOUT_SECONDS = 600
# Runs a module of this package in an interpreter that does not have it. The package's directory cannot go on the path,
# since it may be the site-packages of the parent, with other versions of that interpreter's libraries.
_RUN_MODULE = """
import importlib.util, runpy, sys
if sys.version_info < (3, 11):
    sys.exit("It is Python " + sys.version.split()[0] + ", and 3.11 or newer is needed.")
package_file, module = sys.argv.pop(1), sys.argv.pop(1)
spec = importlib.util.spec_from_file_location("verl_like", package_file)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
runpy.run_module(module, run_name="__main__", alter_sys=True)
"""


class ChildLost(Exception):
    """The child process ended before it replied."""


class ChildFailed(Exception):
    """A request raised an error in the child process. The message has the cause."""


class ChildProcess:
    """The parent's handle on a process that runs `module`, which serves on the socket from `die_with_parent`.

    With `python`, it runs in that interpreter, which sees this package and none of the parent's other libraries.
    """

    def __init__(
        self, module: str, log: Path | None = None, *, python: str | None = None, pass_fds: Sequence[int] = ()
    ) -> None:
        variables = {"OMP_NUM_THREADS": "1", **os.environ}
        if python:
            command = [python, "-u", "-c", _RUN_MODULE, str(Path(__file__).parents[1] / "__init__.py"), module]
        else:
            # With -P the working directory does not come first, so each module is the one that the parent finds.
            command = [sys.executable, "-u", "-P", "-m", module]
            variables["PYTHONPATH"] = os.pathsep.join([*sys.path, os.curdir])
        parent_socket, child_socket = socket.socketpair()
        self._client = RpcClient(parent_socket, decode_error=_decode_error, build_lost_error=ChildLost)
        with child_socket, ExitStack() as stack:
            output = stack.enter_context(log.open("ab")) if log else None
            self._process = subprocess.Popen(
                [*command, str(child_socket.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[child_socket.fileno(), *pass_fds],
                env=variables,
                start_new_session=True,  # Ctrl-C is the controller's to handle.
            )

    @property
    def pid(self) -> int:
        """The child's process id."""
        return self._process.pid

    @property
    def is_running(self) -> bool:
        """Whether the child is connected: it has been started, and has neither died nor been stopped."""
        return self._client.is_open

    async def start(self, *arguments: Any, on_loss: Callable[[], object] = lambda: None) -> None:
        """Connect, and call the child's `load` method, which may import a great deal. `on_loss` runs if it dies."""
        await self._client.connect(on_loss)
        await asyncio.wait_for(self.call("load", *arguments), _START_TIMEOUT_SECONDS)

    def call(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        """Send a request at once, and return the future of its reply."""
        return self._client.call(method, *arguments)

    def stop(self) -> None:
        """Kill the child and whatever the user's code started there, and fail the pending requests."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._client.close()


def _decode_error(error: Exception | str) -> Exception:
    return error if isinstance(error, Exception) else ChildFailed(error)


def die_with_parent() -> socket.socket:
    """In the child: arrange to be killed when the parent dies, and return the child's end of their socket.

    The socket's closing is not enough, since user code that never returns would not see it.
    """
    call_on_parent_exit(int(sys.argv[2]), lambda: os.killpg(0, signal.SIGKILL))
    return socket.socket(fileno=int(sys.argv[1]))


def bypass_proxy_for_loopback() -> None:
    """In a child: keep its HTTP clients, and those of what it starts, from sending loopback requests to a proxy."""
    if (bypassed := os.environ.get("no_proxy") or os.environ.get("NO_PROXY")) != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, (bypassed, "127.0.0.1,localhost")))


def call_on_parent_exit(parent_pid: int, callback: Callable[[], object]) -> None:
    """In a child: run `callback` on a thread as soon as that process is no longer its parent."""

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        callback()

    threading.Thread(target=watch_parent, daemon=True).start()
