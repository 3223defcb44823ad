"""Starts an engine's main process, sends it requests, and explains from its log why it failed."""

import asyncio
import os
import re
import socket
import subprocess
import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from verl_like.errors import EngineLost, WorkerError
from verl_like.rollout.process.protocol import LaunchConfig, kill_process_group
from verl_like.rpc.multiplexer import RpcClient

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_HARMLESS_LINE = re.compile("WARNING|torchcodec")  # vLLM logs a traceback when it finds no video decoder.
_ERROR_MESSAGE = re.compile(r"\b\w+(?:Error|Exception): .*")
_LOG_TAIL_BYTES = 2**16


class EngineProcessHandle:
    """A worker's handle on the process that runs `server.py`, and on the process group that it leads."""

    def __init__(self, name: str, python: str, environment: Mapping[str, str], scratch: Path, log: Path) -> None:
        self._name = name
        self._log = log
        variables = _build_environment(python, environment, scratch)
        parent_socket, child_socket = socket.socketpair()
        log.parent.mkdir(parents=True, exist_ok=True)
        with child_socket, log.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                [python, "-P", "-m", f"{__package__}.server", str(child_socket.fileno()), str(scratch)],
                stdin=subprocess.PIPE,  # The server exits when this pipe closes.
                stdout=output,
                stderr=output,
                env=variables,
                pass_fds=[child_socket.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid
        self._client = RpcClient(
            parent_socket, decode_error=self._decode_error, build_lost_error=lambda: EngineLost(*self._exit_report)
        )

    async def start(self, launch: LaunchConfig) -> None:
        """Connect to the process, and wait until it has built the engine."""
        await self._client.connect(on_loss=self.close)
        await self.call("start", launch)
        self._log_start = self._log.stat().st_size  # The errors that it has logged so far were harmless.

    @property
    def is_running(self) -> bool:
        """Whether the process is still connected."""
        return self._client.is_open

    def call(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        """Send a request at once, and return the future of its reply."""
        return self._client.call(method, *arguments)

    def _decode_error(self, error: Exception | str) -> Exception:
        return error if isinstance(error, Exception) else WorkerError(self._format_failure("failed", error), error)

    @cached_property
    def _exit_report(self) -> tuple[str, str]:
        """The message and the cause of the process's exit. Cached, since thousands of requests may each need them."""
        status = self._process.returncode
        cause = "it or one of its processes was killed, or crashed" if status == -9 else f"status {status}"
        return self._format_failure("has ended", cause), cause

    def _format_failure(self, event: str, cause: str) -> str:
        message = f"The {self._name} engine {event}: {cause.rstrip('.')}."
        first_error = self._find_first_logged_error()
        if first_error and first_error not in cause:
            message += f" The first error in its log is {first_error[:600]}"
        return f"{message}\nIts log is {self._log}."

    def _find_first_logged_error(self) -> str | None:
        """The first error is the root cause: the engines raise it again in each process above."""
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - _LOG_TAIL_BYTES))
            lines = log.read().decode(errors="replace").splitlines()
        for line in lines:
            may_match = "Error: " in line or "Exception: " in line  # Much faster than the pattern.
            if may_match and not _HARMLESS_LINE.search(line) and (match := _ERROR_MESSAGE.search(line)):
                return match[0]
        return None

    def close(self) -> None:
        """Kill the process, and all those that it started."""
        if self._process.returncode is None:
            kill_process_group(self.pid)
            self._process.communicate()


def _build_environment(python: str, overrides: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """The environment of the engine's process, in which verl_like can be imported."""
    # Only a link to this package goes on the path: the directory that holds it may also hold the trainer's torch.
    import_directory = scratch / "path"
    import_directory.mkdir()
    (import_directory / _PACKAGE_DIRECTORY.name).symlink_to(_PACKAGE_DIRECTORY)
    python_path = [str(import_directory)]
    if python == sys.executable and os.environ.get("PYTHONPATH"):
        python_path.append(os.environ["PYTHONPATH"])
    return {
        **os.environ,
        "PYTHONUNBUFFERED": "1",
        **overrides,
        "TMPDIR": str(scratch),
        "PYTHONPATH": os.pathsep.join(python_path),
        "PATH": os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)]),
    }
