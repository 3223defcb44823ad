"""Timing an episode, so that it is charged only for time that is its own.

`rpc.clock` leaves out the time for which the whole event loop stood still. On top of that, `TimeBudget` leaves out an
episode's waits for shared resources, and `Stopwatch` the time for which other episodes' calls held the GIL.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from verl_like.rpc import clock

_SUM_CACHE_SECONDS = 0.02


class TimeBudget:
    """An episode's time limit. It runs from now on, except while it is paused."""

    def __init__(self, seconds: float) -> None:
        self._limit = seconds
        self._used = 0.0
        self._updated_at = clock.now()
        self._num_pauses = 0  # Parallel tool calls and branches pause it at the same time.

    @property
    def seconds_left(self) -> float:
        """The time that remains, which is negative once it is overspent."""
        self._update()
        return self._limit - self._used

    @property
    def is_spent(self) -> bool:
        """Whether no time remains."""
        return self.seconds_left <= 0

    def pause(self) -> AbstractContextManager[None]:
        """Stop counting during a wait that depends on other episodes: a queue, or an engine or process they share."""
        return self

    def __enter__(self) -> None:
        self._update()
        self._num_pauses += 1

    def __exit__(self, *_: object) -> None:
        self._update()
        self._num_pauses -= 1

    def charge(self, seconds: float) -> None:
        """Count the episode's own part of a wait during which the budget was paused."""
        self._used += seconds

    def _update(self) -> None:
        now = clock.now()
        if not self._num_pauses:
            self._used += now - self._updated_at
        self._updated_at = now


class _CpuMeter:
    """The CPU time of one call, which runs on a thread of its own."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._lock = threading.Lock()
        self._clock_id: int | None = None

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if hasattr(time, "pthread_getcpuclockid"):  # On macOS, only the thread itself can read its CPU time.
            self._clock_id = time.pthread_getcpuclockid(threading.get_ident())
        try:
            return function(*args, **kwargs)
        finally:
            with self._lock:  # The clock ends with the thread.
                self._seconds, self._clock_id = time.thread_time(), None

    def read(self) -> float:
        with self._lock:
            return self._seconds if self._clock_id is None else time.clock_gettime(self._clock_id)


class _CpuTotal:
    """The CPU time of all metered calls. A call that is no longer awaited stops counting, even if it runs on."""

    def __init__(self) -> None:
        self._running: set[_CpuMeter] = set()
        self._closed = 0.0  # The seconds of the calls that have ended.
        self._sum = self._summed_at = 0.0

    def open(self) -> _CpuMeter:
        self._running.add(meter := _CpuMeter())
        return meter

    def close(self, meter: _CpuMeter) -> None:
        self._running.remove(meter)
        self._closed += meter.read()

    def seconds(self) -> float:
        if time.monotonic() > self._summed_at + _SUM_CACHE_SECONDS:
            self._sum = self._closed + sum(meter.read() for meter in tuple(self._running))
            self._summed_at = time.monotonic()
        return self._sum


_CPU_TOTAL = _CpuTotal()
_TASK_METERS: ContextVar[list[_CpuMeter]] = ContextVar("meters")


class Stopwatch:
    """Times the calls to users' code that the current task makes from now on."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._started = now()
        self._total_at_start = _CPU_TOTAL.seconds()
        self._meters: list[_CpuMeter] = []
        _TASK_METERS.set(self._meters)

    def seconds(self) -> float:
        """Return the elapsed time less the CPU time of other tasks' calls, but at least this task's own CPU time."""
        own_cpu = sum(meter.read() for meter in self._meters)
        others_cpu = max(_CPU_TOTAL.seconds() - self._total_at_start - own_cpu, 0)
        return max(self._now() - self._started - others_cpu, own_cpu)


@contextmanager
def meter_cpu_time(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Wrap a function that is about to run on a new thread, so that its CPU time counts until the block ends."""
    meter = _CPU_TOTAL.open()
    _TASK_METERS.get([]).append(meter)
    try:
        yield partial(meter.run, function)
    finally:
        _CPU_TOTAL.close(meter)
