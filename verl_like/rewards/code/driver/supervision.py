"""What both drivers do: shield themselves from the answer, start it, time it, and report to the scorer."""

from __future__ import annotations

import _signal
import ctypes
import os
import sys
import time

from verl_like.rewards.code.driver.wire import loads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# A report is made of lines. The first is STARTED, and then each test has its outcome, a space and a payload.
STARTED, FINISHED, FAILED, TIMED_OUT = "started", "finished", "failed", "timed_out"
UNLOADABLE = "unloadable"  # In place of an outcome: no test can run with this answer.

_PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 4, 38
_CAPABILITY_VERSION = 0x20080522
_TICK_SECONDS = 0.05
_MAX_DESCRIPTOR = 1024


class Supervisor:
    """The driver's process. Once this exists, no other process can read its memory or open its descriptors."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        if self._libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
            raise OSError("the driver cannot shield its memory from the answer")
        writable = ("", os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0])))
        sys.path[:] = [entry for entry in sys.path if entry not in writable]  # The answer could plant a module there.
        self._report = open(os.dup(1), "w", encoding="ascii")  # noqa: SIM115
        self.null = os.open(os.devnull, os.O_RDWR)
        os.dup2(self.null, 1)  # Tests may print.

    def read_request(self) -> dict[str, Any]:
        """Read what the scorer sent. A process that is forked after this has a copy of it."""
        request = dict(loads(sys.stdin.read()))
        self._test_seconds = request["test_seconds"]
        self._deadline = time.monotonic() + request["total_seconds"]
        return request

    def report(self, outcome: str, payload: str = "") -> None:
        """Send the scorer a line."""
        print(outcome, payload, file=self._report, flush=True)

    def fork_answer(self, stdin: int, stdout: int) -> int:
        """Fork, as `os.fork` does. The child has a session of its own, no capability, and no other descriptor."""
        if pid := os.fork():
            return pid
        os.setsid()
        _signal.signal(_signal.SIGALRM, _signal.SIG_DFL)
        self._report.close()
        for target, source in enumerate((stdin, stdout, self.null)):
            os.dup2(source, target)
        os.closerange(3, _MAX_DESCRIPTOR)
        # SandboxFusion runs code as root, whose capabilities reach into any process.
        header, no_capabilities = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
        if self._libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or self._libc.capset(header, no_capabilities):
            os._exit(1)
        return 0

    def start_timer(self, answer_pid: int, on_expiry: Callable[[], None]) -> None:
        """Call `on_expiry` at every tick after a test's time has passed. Waiting for a free core does not count."""

        def read_clock() -> float:
            return time.monotonic() - _measure_wait_for_core(answer_pid) - _measure_wait_for_core(os.getpid())

        def tick(*_: Any) -> None:
            if read_clock() > end or time.monotonic() > self._deadline:
                on_expiry()

        end = read_clock() + self._test_seconds
        _signal.signal(_signal.SIGALRM, tick)
        _signal.setitimer(_signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)

    def stop_timer(self) -> None:
        """Cancel the timer."""
        _signal.setitimer(_signal.ITIMER_REAL, 0)


def kill_answer(pid: int) -> None:
    """Kill the answer's process group, if it still has a process."""
    try:
        os.killpg(pid, _signal.SIGKILL)
    except ProcessLookupError:
        return


def create_module(name: str) -> dict[str, Any]:
    """Create the module in which an answer runs, and return its namespace."""
    if hasattr(sys, "set_int_max_str_digits"):  # Most tasks are older than this limit.
        sys.set_int_max_str_digits(0)
    sys.modules[name] = module = type(sys)(name)
    return vars(module)


def seed_if_used(source: str) -> None:
    """Seed `random` for code that mentions it, so that an answer always gets the same score."""
    if "random" in source:
        import random

        random.seed(0)


def _measure_wait_for_core(pid: int) -> float:
    """The seconds that a process has spent ready to run but not running, or 0 if the kernel does not tell."""
    longest = 0
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/schedstat", "rb") as file:
                longest = max(longest, int(file.read().split()[1]))
    except (OSError, IndexError):  # A thread has just ended.
        pass
    return longest / 1e9
