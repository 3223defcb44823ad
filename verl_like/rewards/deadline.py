"""A timeout for a function that runs in this process. It cannot interrupt compiled code that does not return."""

import inspect
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SIGNAL = signal.SIGVTALRM  # SIGALRM is left for the reward function to use.


class DeadlineExceeded(BaseException):
    """Raised inside a function that has run too long. It is not an Exception, which the function might catch."""


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raise DeadlineExceeded inside the block once `seconds` have passed. This works only on the main thread."""
    is_running = True

    def interrupt(*_: Any) -> None:
        if is_running and "pdb" not in _list_modules_on_stack():  # Time at a breakpoint does not count.
            raise DeadlineExceeded

    signal.signal(_SIGNAL, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, [threading.get_ident(), _SIGNAL])
    timer.start()
    try:
        yield
    finally:
        is_running = False
        timer.cancel()


def _list_modules_on_stack() -> set[str]:
    return {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe())}
