"""The time of a call to a tool or an environment, without that for which other calls held the interpreter."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

_SECONDS_BETWEEN_SUMS = 0.02


class _Meter:
    """The processor time of one call on a thread of its own."""

    def __init__(self) -> None:
        self._seconds, self._lock = 0.0, threading.Lock()
        self._clock: int | None = None

    def run(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        if hasattr(time, "pthread_getcpuclockid"):  # macOS tells it only to the thread itself.
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
        try:
            return function(*arguments, **options)
        finally:
            with self._lock:  # The clock ends with the thread.
                self._seconds, self._clock = time.thread_time(), None

    def read(self) -> float:
        with self._lock:
            return self._seconds if self._clock is None else time.clock_gettime(self._clock)


class _AllCalls:
    """The processor time of all calls. One that is no longer awaited stops counting, even if it runs on."""

    def __init__(self) -> None:
        self.open: set[_Meter] = set()
        self._closed = self._sum = self._summed_at = 0.0

    def close(self, meter: _Meter) -> None:
        self.open.remove(meter)
        self._closed += meter.read()

    def seconds(self) -> float:
        if time.monotonic() > self._summed_at + _SECONDS_BETWEEN_SUMS:
            self._sum = self._closed + sum(meter.read() for meter in tuple(self.open))
            self._summed_at = time.monotonic()
        return self._sum


_ALL = _AllCalls()
_METERS: ContextVar[list[_Meter]] = ContextVar("meters")


class Stopwatch:
    """Times the calls that this task makes from now on."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._started, self._before = clock, clock(), _ALL.seconds()
        _METERS.set(meters := list[_Meter]())
        self._meters = meters

    def seconds(self) -> float:
        own = sum(meter.read() for meter in self._meters)
        others = max(_ALL.seconds() - self._before - own, 0)
        return max(self._clock() - self._started - others, own)


@contextmanager
def metered(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Gives the function to run on a new thread, for as long as it is awaited."""
    _ALL.open.add(meter := _Meter())
    _METERS.get([]).append(meter)
    try:
        yield partial(meter.run, function)
    finally:
        _ALL.close(meter)
