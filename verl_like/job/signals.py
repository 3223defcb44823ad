"""SIGTERM and Ctrl-C ask a run to stop at the next moment at which it can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from verl_like.errors import Interrupted


class StopRequest:
    """Turns a signal into a request to stop. Until it is armed, and at a second Ctrl-C, a signal interrupts at once."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._on_request: Callable[[], object] | None = None

    def arm(self, on_request: Callable[[], object] | None) -> None:
        """Have the next signal call `on_request` in place of interrupting. None disarms it."""
        self._on_request = on_request

    def request(self, number: int) -> None:
        """Ask for a stop between two steps, as this signal would."""
        self.signal = number

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle SIGINT and SIGTERM within the block, if this is the main thread and they are not ignored."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.getsignal(number) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
        for number in before:
            signal.signal(number, self._handle)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, _: Any) -> None:
        if self._on_request is None or (self.signal and number == signal.SIGINT):
            raise Interrupted(number)
        if self.signal is None:
            self.signal = number
            self._on_request()
