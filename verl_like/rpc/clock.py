"""Timeouts that do not count the time for which the event loop was blocked.

While the controller computes, or trains in its own process, it cannot notice a reply. The callee must not be charged
for that time.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from weakref import WeakKeyDictionary

_TICK_SECONDS = 0.05


class _LoopClock:
    """A clock that advances by at most two ticks between readings. A running event loop reads it at every tick."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last_read_at = time.monotonic()
        self._open_timeouts = WeakKeyDictionary[asyncio.AbstractEventLoop, int]()  # By loop, for those that tick.

    def now(self) -> float:
        """Return the time in seconds. It keeps up with real time only while a `timeout` is open and its loop runs."""
        real_time = time.monotonic()
        self._seconds += min(real_time - self._last_read_at, 2 * _TICK_SECONDS)
        self._last_read_at = real_time
        return self._seconds

    @contextmanager
    def keep_ticking(self, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        """Have `loop` read the clock at every tick until the block ends."""
        if loop not in self._open_timeouts:
            loop.call_later(_TICK_SECONDS, self._tick, loop)
        self._open_timeouts[loop] = self._open_timeouts.get(loop, 0) + 1
        try:
            yield
        finally:
            self._open_timeouts[loop] -= 1

    def _tick(self, loop: asyncio.AbstractEventLoop) -> None:
        self.now()
        if self._open_timeouts[loop]:
            loop.call_later(_TICK_SECONDS, self._tick, loop)
        else:
            del self._open_timeouts[loop]


_CLOCK = _LoopClock()
now = _CLOCK.now


@asynccontextmanager
async def timeout(seconds: float | Callable[[], float]) -> AsyncIterator[None]:
    """Raise TimeoutError as `asyncio.timeout` does, but by this module's clock.

    A callable gives the seconds that are left, and is asked again when they have passed.
    """
    loop = asyncio.get_running_loop()
    started_at = now()
    timer: asyncio.Handle

    def check_deadline() -> None:
        nonlocal timer
        seconds_left = seconds() if callable(seconds) else started_at + seconds - now()
        if seconds_left > 0:
            timer = loop.call_later(max(seconds_left, _TICK_SECONDS / 5), check_deadline)
        else:
            scope.reschedule(loop.time())

    async with asyncio.timeout(None) as scope:
        with _CLOCK.keep_ticking(loop):
            timer = loop.call_soon(check_deadline)
            try:
                yield
            finally:
                timer.cancel()
