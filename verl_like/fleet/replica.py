"""Replica: the controller's client of one engine replica."""

import asyncio
from collections.abc import Sequence

from verl_like.cluster import WorkerGroup
from verl_like.fleet.base import RequestDropped
from verl_like.fleet.worker import Request
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.rpc.multiplexer import PendingRequests


class Replica:
    """The controller's client of one engine replica.

    Requests made in one iteration of the event loop travel as one call, so batching never depends on timing.
    """

    def __init__(self, workers: WorkerGroup, rank: int) -> None:
        self._workers, self._rank = workers, rank
        self._pending = PendingRequests[Generation](self._cancel)
        self._unsent: list[tuple[int, int, Sequence[int], SamplingParams]] = []
        self._cancelled: set[int] = set()
        self._collecting = False
        self.calls: set[asyncio.Task[None]] = set()

    async def generate(self, prompt_ids: Sequence[int], params: SamplingParams, priority: int = 0) -> Generation:
        """Make one attempt at a request. Of those that travel together, the lowest priority number goes first."""
        self._schedule_submit()
        number, result = self._pending.add()
        self._unsent.append((priority, number, prompt_ids, params))
        return await result

    def _cancel(self, number: int) -> None:
        self._schedule_submit()
        self._cancelled.add(number)

    def _schedule_submit(self) -> None:
        if not (self._unsent or self._cancelled):
            self.calls.add(task := asyncio.create_task(self._submit()))
            task.add_done_callback(self.calls.discard)

    def drop_requests(self) -> None:
        """Fail every request in flight with RequestDropped."""
        for task in self.calls:
            task.cancel()
        self._fail(RequestDropped())

    def _fail(self, error: Exception) -> None:
        self._unsent, self._cancelled = [], set()
        self._pending.fail_all(lambda: error)

    async def _submit(self) -> None:
        requests = [(number, prompt_ids, vars(params)) for _, number, prompt_ids, params in sorted(self._unsent)]
        cancelled, self._unsent, self._cancelled = self._cancelled, [], set()
        try:
            if self._collecting:
                await self._workers.on_rank(self._rank, "submit", requests, cancelled)
            elif requests or cancelled:
                await self._collect(requests, cancelled)
        except Exception as error:
            self._fail(error)

    async def _collect(self, requests: list[Request], cancelled: set[int]) -> None:
        """Submit these with the first call, and go on collecting until no request is left."""
        self._collecting = True
        try:
            while requests or cancelled or self._pending:
                outcomes = await self._workers.on_rank(self._rank, "collect", requests, cancelled)
                requests, cancelled = [], set()
                for number, outcome in outcomes.items():
                    self._pending.resolve(number, outcome if isinstance(outcome, Exception) else None, outcome)
        finally:
            self._collecting = False
