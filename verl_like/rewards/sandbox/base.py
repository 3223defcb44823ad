"""What every sandbox offers: it runs a Python program within limits, and tells its failures from the program's."""

import asyncio
import os
from abc import ABC, abstractmethod
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, Self
from weakref import WeakSet

LimitName = Literal["time", "memory", "files", "output"]


class SandboxError(Exception):
    """The sandbox itself failed, so nothing is known about the program. No local program can cause this."""


@dataclass(frozen=True)
class Limits:
    """What one run may use, over all its processes. SandboxFusion applies only the first three."""

    seconds: float = 10.0  # Locally, CPU time plus time spent asleep. On SandboxFusion, wall time.
    memory_mb: int | None = None  # None is 1024 locally, and the service's own default on SandboxFusion.
    output_bytes: int = 2**22  # Of stdout and stderr together.
    processes: int = 64  # Threads count too. Starting one more fails with EAGAIN.
    file_mb: int = 64


DEFAULT_LIMITS = Limits()


@dataclass(frozen=True)
class RunResult:
    """How a program ended. `exit_code` is minus the signal's number if one killed it, and None if `limit` did."""

    stdout: str
    stderr: str
    exit_code: int | None
    limit: LimitName | None = None

    @classmethod
    def from_output(cls, stdout: bytes, stderr: bytes, ending: int | LimitName, max_bytes: int) -> Self:
        """Build the result of a run that ended with an exit status or at a limit. Output past `max_bytes` is cut."""
        if len(stdout) + len(stderr) > max_bytes:
            stdout, stderr, ending = stdout[:max_bytes], stderr[: max(0, max_bytes - len(stdout))], "output"
        output = stdout.decode(errors="replace"), stderr.decode(errors="replace")
        return cls(*output, ending) if isinstance(ending, int) else cls(*output, None, ending)

    @property
    def succeeded(self) -> bool:
        """Whether the program exited with status 0, within its limits."""
        return self.exit_code == 0


class Sandbox(ABC):
    """Runs up to `max_concurrent` untrusted programs at once, for any thread or event loop. The others wait."""

    def __init__(self, max_concurrent: int) -> None:
        self.max_concurrent = max_concurrent
        self.reset_threads()
        _sandboxes.add(self)

    @abstractmethod
    def reset_threads(self) -> None:
        """Start with no thread and no run, without ending any that it had."""

    def run(self, code: str, stdin: str = "", limits: Limits = DEFAULT_LIMITS) -> RunResult:
        """Run Python source as `__main__`, and wait for its result. Raise SandboxError if the sandbox fails."""
        future = self._submit(code, stdin, limits)
        try:
            return future.result()
        finally:
            future.cancel()

    async def run_async(self, code: str, stdin: str = "", limits: Limits = DEFAULT_LIMITS) -> RunResult:
        """Do as `run` does, without blocking the event loop. Cancelling it ends the run."""
        return await asyncio.wrap_future(self._submit(code, stdin, limits))

    @abstractmethod
    def _submit(self, code: str, stdin: str, limits: Limits) -> Future[RunResult]:
        """Queue a run. The future can be cancelled until the run ends."""

    @abstractmethod
    def close(self) -> None:
        """Cancel the runs in progress, and free the threads and connections. A later run opens new ones."""


def _reset_after_fork() -> None:
    """A forked process, such as a worker of `multiprocessing`, would wait for threads that it does not have."""
    for sandbox in _sandboxes:
        sandbox.reset_threads()


_sandboxes = WeakSet[Sandbox]()
os.register_at_fork(after_in_child=_reset_after_fork)
