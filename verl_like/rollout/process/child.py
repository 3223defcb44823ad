"""Starting an engine's main process, calling it, and saying why it ended."""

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
from verl_like.rollout.process import protocol
from verl_like.rpc.multiplexer import Client

_PACKAGE = Path(__file__).parents[2]
_HARMLESS = re.compile("WARNING|torchcodec")  # vLLM logs a traceback where it finds no decoder of video.
_ERROR = re.compile(r"\b\w+(?:Error|Exception): .*")
_LOG_TAIL = 2**16
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "SGLANG_BLOCK_NONZERO_RANK_CHILDREN": "0",
    # It would refuse devices whose free memory differs by a tenth, as it does beside uneven pipeline stages.
    "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
    "PYTHONUNBUFFERED": "1",
    # The job has already warned if its sequences pass the model's limit.
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
    "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
}


class Child:
    def __init__(self, name: str, python: str, environment: Mapping[str, str], scratch: Path, log: Path) -> None:
        self._name, self._log = name, log
        # Our package alone: the directory that holds it may hold the trainer's torch as well.
        (scratch / "path").mkdir()
        (scratch / "path" / _PACKAGE.name).symlink_to(_PACKAGE)
        inherited = os.environ.get("PYTHONPATH") if python == sys.executable else None
        variables = {**os.environ, **_ENVIRONMENT, **environment, "TMPDIR": str(scratch)}
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(scratch / "path"), inherited]))
        variables["PATH"] = os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)])
        ours, theirs = socket.socketpair()
        log.parent.mkdir(parents=True, exist_ok=True)
        with theirs, log.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                [python, "-P", "-m", f"{__package__}.server", str(theirs.fileno()), str(scratch)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=variables,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid
        self._client = Client(ours, self._failure, lambda: EngineLost(*self._ending))

    async def start(self, launch: protocol.Launch) -> None:
        await self._client.connect(self.close)
        await self.call("start", launch)
        self._log_start = self._log.stat().st_size  # The errors that it has logged so far were harmless.

    @property
    def is_running(self) -> bool:
        return self._client.is_open

    def call(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        return self._client.call(method, *arguments)

    def _failure(self, fault: Exception | str) -> Exception:
        return fault if isinstance(fault, Exception) else WorkerError(self._report("failed", fault), fault)

    @cached_property
    def _ending(self) -> tuple[str, str]:
        """The message and the cause of its end. Thousands of requests may be waiting for them."""
        status = self._process.returncode
        cause = "it or one of its processes was killed, or crashed" if status == -9 else f"status {status}"
        return self._report("has ended", cause), cause

    def _report(self, what: str, cause: str) -> str:
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - _LOG_TAIL))
            lines = log.read().decode(errors="replace").splitlines()
        # The first is the root: the engines then raise again in each process above it.
        suspects = (line for line in lines if "Error: " in line or "Exception: " in line)  # Faster than the pattern.
        first = next((hit[0] for line in suspects if not _HARMLESS.search(line) and (hit := _ERROR.search(line))), None)
        root = f" The first error in its log is {first[:600]}" if first and first not in cause else ""
        return f"The {self._name} engine {what}: {cause.rstrip('.')}.{root}\nIts log is {self._log}."

    def close(self) -> None:
        if self._process.returncode is None:
            protocol.end_processes(self.pid)
            self._process.communicate()
