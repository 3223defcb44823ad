"""Load balancing by the work in flight: groups wait at the driver for the replica that would finish them first."""

import asyncio
import heapq
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Literal

from verl_like.fleet.base import RequestDropped
from verl_like.fleet.routing import count_samples_per_replica
from verl_like.fleet.speed import Forecast, Lengths, Speed, forecast
from verl_like.rollout.requests import Generate, Generation, SamplingParams

_MIN_REPLAN_SECONDS = 0.002
_WINDOW = 1.25  # In batches. The rest waits in the replica, so that its batch stays full while replies travel.

State = Literal["ready", "expected", "gone"]
"""A replica takes requests, or soon will and so has groups kept for it, or is not to be counted on."""

_Waiter = asyncio.Future[tuple["Backend", float]]  # Gives a request its replica, and where its share of time begins.


@dataclass(eq=False)
class Backend:
    """A replica, as the balancer sees it. `generate` makes one attempt there."""

    generate: Generate
    max_num_seqs: int  # How many requests it decodes at once.
    max_in_flight: float = math.inf
    window: int = 1  # How many the plan lets it have.
    state: State = "gone"
    speed: Speed = field(default_factory=Speed)
    expected_at: float = 0.0
    cache_epoch: int = 0  # Counts the times that its prefix cache was lost.
    planned: deque["_Route"] = field(default_factory=deque)  # Groups that the next plan may still move.
    bound: deque[_Waiter] = field(default_factory=deque)  # Requests whose prefix it has, and which wait for room.


@dataclass(eq=False, slots=True)
class _Route:
    """Samples of one prompt that share a replica, and so its prefix cache, for all their turns."""

    number: int
    backend: Backend | None = None
    cache_epoch: int = 0
    waiters: list[_Waiter] = field(default_factory=list)  # Its requests, until it has a replica.


class LoadBalancer:
    """Binds each group to a replica as late as it can: when that replica has room, and its first request is sent.

    A plan deals the waiting groups out in order, each to the replica that would finish it first, given its requests
    in flight and its speed. So a slow replica gets its share of a long queue, and none of the last groups. The plan is
    redone as requests come and go, but only as often as keeps its cost for each of them at O(log replicas).

    A request that has been sent is never moved. To start it afresh would favour short responses.
    """

    def __init__(self, backends: Iterable[Backend] = ()) -> None:
        self.lengths = Lengths()
        self._backends: dict[Backend, None] = {}
        self._num_ready = self._num_requests = 0
        self._numbers = count()
        self._unbound: set[_Route] = set()
        self._unplanned: list[_Route] = []
        # The last plan, as a heap of (when a replica would finish one more group, its requests, its index).
        self._finish_times: list[tuple[float, float, int]] = []
        self._forecasts: list[tuple[Backend, Forecast, float]] = []  # With the time until it is ready.
        self._changes_since_plan: float = math.inf
        self._is_plan_scheduled = False
        self._timer: asyncio.TimerHandle | None = None
        self._error: Exception | None = None
        self.replace_backends(backends)

    @property
    def has_requests(self) -> bool:
        """Whether any request waits or is in flight."""
        return self._num_requests > 0

    def replace_backends(self, backends: Iterable[Backend]) -> None:
        """Use these replicas, which are all ready, in place of the others."""
        self.drop_waiting()
        for backend in self._backends:
            backend.state = "gone"
        self._backends = dict.fromkeys(backends)
        for backend in self._backends:
            backend.state = "ready"
        self._num_ready = len(self._backends)

    def set_state(self, backend: Backend, state: State) -> None:
        """Add a replica, remove it, or change its state. One that stops being ready loses its groups."""
        before, backend.state = backend.state, state
        if state == before:
            return
        now = asyncio.get_running_loop().time()
        self._num_ready += (state == "ready") - (before == "ready")
        if before == "ready":
            self._unbind(backend)
        if state == "gone":
            del self._backends[backend]
            backend.planned.clear()
        else:
            self._backends[backend], backend.expected_at = None, now
        if state == "ready" and self._num_ready == 1:  # Only from now on are the others late.
            for other in self._backends:
                other.expected_at = now
        self.replan()

    def replan(self) -> None:
        """Have the plan redone, since a replica has changed."""
        self._changes_since_plan = math.inf
        self._schedule_plan()

    def drop_waiting(self) -> None:
        """Fail the requests that have not been sent with RequestDropped, and free every group to go anywhere."""
        for backend in self._backends:
            self._unbind(backend)
            backend.planned.clear()
        for route in sorted(self._unbound, key=attrgetter("number")):
            _drop(route.waiters)
            route.waiters.clear()
        self._unbound.clear()
        self._unplanned.clear()
        self._changes_since_plan = math.inf

    def set_error(self, error: Exception | None) -> None:
        """Fail every request with this error, until it is None again: waiting for a replica cannot help."""
        self._error = error
        if error:
            self.drop_waiting()

    def end_period(self) -> None:
        """Let what was observed so far count for less. Call it once for each weight version."""
        self.lengths.end_period()
        for backend in self._backends:
            backend.speed.end_period()

    def route(
        self, num_prompts: int, sampling_params: Sequence[SamplingParams], num_replicas: int
    ) -> list[list[Generate]]:
        """For each sample of each prompt, a function that makes one attempt at a request."""
        self.lengths.max_tokens = max(params.max_tokens for params in sampling_params)
        size = len(sampling_params)
        together = count_samples_per_replica(num_replicas, size * num_prompts + self._num_requests, size)
        groups: list[list[Generate]] = []
        for _ in range(num_prompts):
            group: list[Generate] = []
            while len(group) < size:
                group += [partial(self._generate, _Route(next(self._numbers)))] * min(together, size - len(group))
            groups.append(group)
        return groups

    async def _generate(self, route: _Route, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        if self._error:
            raise self._error
        loop = asyncio.get_running_loop()
        waiter: _Waiter = loop.create_future()
        self._num_requests += 1
        self._enqueue(route, waiter)
        num_tokens, sent_at = 0, 0.0
        try:
            backend, _ = await waiter
            if route.backend is not backend or route.cache_epoch != backend.cache_epoch:
                raise RequestDropped  # The replica stopped being ready before this task woke.
            sent_at = loop.time()
            generation = await backend.generate(prompt_ids, params)
            num_tokens = len(generation.token_ids)
            return generation
        finally:
            self._num_requests -= 1
            if waiter.done() and not waiter.cancelled() and not waiter.exception():
                self._release(*waiter.result(), num_tokens, sent_at, loop.time())

    def _enqueue(self, route: _Route, waiter: _Waiter) -> None:
        if (backend := route.backend) and route.cache_epoch == backend.cache_epoch:
            backend.bound.append(waiter)
            return self._fill(backend)
        route.backend = None
        route.waiters.append(waiter)
        self._changes_since_plan += 1
        if route not in self._unbound:
            self._unbound.add(route)
            self._unplanned.append(route)
            self._schedule_plan()

    def _release(self, backend: Backend, share_at_start: float, num_tokens: int, sent_at: float, now: float) -> None:
        backend.speed.end(share_at_start, num_tokens, sent_at, now)
        if num_tokens:
            self.lengths.add(num_tokens)
        self._changes_since_plan += 1
        if self._unbound and self._is_plan_stale:
            self._schedule_plan()
        if backend.bound or backend.planned:
            self._fill(backend)

    def _fill(self, backend: Backend) -> None:
        """Let requests go to a replica while it has room: first those that are bound to it, then its planned groups."""
        speed, now = backend.speed, asyncio.get_running_loop().time()
        while backend.state == "ready" and (room := backend.window - speed.in_flight) > 0:
            if backend.bound:
                if not (waiter := backend.bound.popleft()).done():
                    waiter.set_result((backend, speed.begin(now)))
            # A group waits for room to go whole, and so in one call, if that leaves few places empty.
            elif backend.planned and room >= min(len(backend.planned[0].waiters), backend.window // 4):
                self._unbound.remove(route := backend.planned.popleft())
                route.backend, route.cache_epoch = backend, backend.cache_epoch
                backend.bound.extend(route.waiters)
                route.waiters.clear()
            else:
                return

    def _unbind(self, backend: Backend) -> None:
        backend.cache_epoch += 1
        _drop(backend.bound)
        backend.bound.clear()

    @property
    def _is_plan_stale(self) -> bool:
        return 2 * self._changes_since_plan >= len(self._backends) + len(self._unbound)

    def _schedule_plan(self) -> None:
        if self._unbound and not self._is_plan_scheduled:
            self._is_plan_scheduled = True
            asyncio.get_running_loop().call_soon(self._plan)

    def _plan(self) -> None:
        """Deal the unplanned groups out, or all that wait if the plan is stale, and send what there is room for."""
        self._is_plan_scheduled = False
        if not (self._num_ready and self._unbound):
            return
        if self._is_plan_stale:
            self._begin_plan()
        chosen: dict[Backend, None] = {}
        for route in self._unplanned:
            _, num_requests, index = self._finish_times[0]
            backend, expected, delay = self._forecasts[index]
            backend.planned.append(route)
            chosen[backend] = None
            num_requests += (size := len(route.waiters))
            finish_time = delay + expected.seconds_for(num_requests + size)
            heapq.heapreplace(self._finish_times, (finish_time, num_requests, index))
        self._unplanned = []
        for backend in chosen:
            self._fill(backend)
        self._watch_expected([backend for backend in chosen if backend.state == "expected"])

    def _begin_plan(self) -> None:
        self._changes_since_plan = 0
        self._unplanned = sorted(self._unbound, key=attrgetter("number"))
        backends, now = list(self._backends), asyncio.get_running_loop().time()
        speeds, batch_sizes = [each.speed for each in backends], [each.max_num_seqs for each in backends]
        forecasts = forecast(speeds, batch_sizes, self.lengths, self._num_requests)
        size = round(sum(len(route.waiters) for route in self._unplanned) / len(self._unplanned))
        self._forecasts, self._finish_times = [], []
        for index, (backend, expected) in enumerate(zip(backends, forecasts, strict=True)):
            backend.planned.clear()
            backend.window = int(min(math.ceil(_WINDOW * expected.batch_size), backend.max_in_flight))
            # A replica that is late is expected to take as long again.
            delay = now - backend.expected_at if backend.state == "expected" else 0.0
            num_requests = expected.count_remaining(backend.speed, now) + len(backend.bound)
            self._forecasts.append((backend, expected, delay))
            self._finish_times.append((delay + expected.seconds_for(num_requests + size), num_requests, index))
        heapq.heapify(self._finish_times)

    def _watch_expected(self, backends: list[Backend]) -> None:
        """Plan again later, since groups are kept for these replicas, which may never be ready."""
        if not backends:
            return
        if self._timer:
            self._timer.cancel()
        loop = asyncio.get_running_loop()
        delay = loop.time() - max(backend.expected_at for backend in backends)
        self._timer = loop.call_later(max(delay / 4, _MIN_REPLAN_SECONDS), self.replan)


def _drop(waiters: Iterable[_Waiter]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_exception(RequestDropped())
