"""A deadline for a function that runs in this process. It cannot interrupt compiled code that holds on."""

import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SIGNAL = signal.SIGVTALRM  # SIGALRM is the function's own to use.


class Overdue(BaseException):
    """Not an Exception, which the function might catch."""


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Only on the main thread."""
    thread, is_running = threading.current_thread(), True

    def interrupt(*_: Any) -> None:
        if is_running and "pdb" not in _callers():  # Someone at a breakpoint is not late.
            raise Overdue

    signal.signal(_SIGNAL, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, [thread.ident, _SIGNAL])
    timer.start()
    try:
        yield
    finally:
        is_running = False
        timer.cancel()


def _callers() -> set[str]:
    return {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())}
