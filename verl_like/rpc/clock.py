"""Deadlines that leave out the time for which the event loop stood still.

While the controller computes, or trains in its own process, it cannot notice a reply. That is not the callee's time.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary

_TICK = 0.05


class _Clock:
    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()
        self.waiting = WeakKeyDictionary[asyncio.AbstractEventLoop, int]()  # The loops that tick, with their deadlines.

    def now(self) -> float:
        """Seconds. It keeps up with real time only while a `timeout` is open and its loop runs."""
        real = time.monotonic()
        self._seconds, self._read_at = self._seconds + min(real - self._read_at, 2 * _TICK), real
        return self._seconds

    def tick(self, loop: asyncio.AbstractEventLoop) -> None:
        self.now()
        if self.waiting[loop]:
            loop.call_later(_TICK, self.tick, loop)
        else:
            del self.waiting[loop]


_CLOCK = _Clock()
now = _CLOCK.now


@asynccontextmanager
async def timeout(seconds: float | Callable[[], float]) -> AsyncIterator[None]:
    """As `asyncio.timeout`. A callable gives the seconds that are left, and is asked again when they have passed."""
    loop, started = asyncio.get_running_loop(), now()
    timer: asyncio.Handle

    def look() -> None:
        nonlocal timer
        if (left := seconds() if callable(seconds) else started + seconds - now()) > 0:
            timer = loop.call_later(max(left, _TICK / 5), look)
        else:
            scope.reschedule(loop.time())

    async with asyncio.timeout(None) as scope:
        if loop not in _CLOCK.waiting:
            loop.call_later(_TICK, _CLOCK.tick, loop)
        _CLOCK.waiting[loop] = _CLOCK.waiting.get(loop, 0) + 1
        timer = loop.call_soon(look)
        try:
            yield
        finally:
            timer.cancel()
            _CLOCK.waiting[loop] -= 1
