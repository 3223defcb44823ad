"""Engines on the workers of a pool."""

import asyncio
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path

from verl_like.cluster import Pool, WorkerGroup
from verl_like.errors import WorkerError
from verl_like.fleet.base import Dropped, Engines, Probe, Stamp
from verl_like.fleet.weight_sync import WeightSync
from verl_like.fleet.worker import RolloutWorker
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.requests import Generate, Generation, SamplingParams
from verl_like.rpc.multiplexer import Pending

_SECONDS_BETWEEN_ABORTS = 0.2


class Replicas(Engines):
    def __init__(self, name: str, pool: Pool, spec: RolloutSpec) -> None:
        super().__init__(spec)
        self.workers = WorkerGroup(pool, name, RolloutWorker, spec)
        self.workers.start(pool.addresses, pool.per_node)
        pool.resident[self.workers.name] = max(self.workers.resident_bytes())
        pool.before_leaving[self.workers.name] = self.pause
        self.replicas = [Replica(self.workers, rank) for rank in range(0, pool.size, spec.tensor_parallel)]
        self._tickets, self._metrics = count(), dict[str, float]()

    def link(self, source: WorkerGroup, files: Path | None) -> WeightSync:
        return WeightSync(source, self.workers, self.spec, files)

    def hold(self, stamp: Stamp) -> bool:
        has_slept = self.spec.sleeps and self.workers.pool.holder != self.workers.name
        return self.stamp == stamp and not has_slept

    async def score(self, token_ids: Sequence[int]) -> list[list[float]]:
        """By each replica, which wakes for it."""
        return (await self.workers.call("score", token_ids))[:: self.spec.tensor_parallel]

    async def accept(self, stamp: Stamp, probe: Probe) -> None:
        for number, scores in enumerate(scored := await self.score(probe.token_ids)):
            if fault := probe.fault(scores):
                raise WorkerError(f"After a weight update, replica {number} of the {self.spec.engine} engine {fault}")
        self.stamp, self._metrics["rollout/probe_gap"] = stamp, max(map(probe.gap, scored))

    def take_metrics(self) -> dict[str, float]:
        return self._metrics

    async def open(self, gate: asyncio.Event) -> None:
        await self.workers.take_device()
        await super().open(gate)

    async def pause(self) -> None:
        await super().pause()
        # Again and again, since an abort passes over a request that is still on its way.
        while exchanges := [task for replica in self.replicas for task in replica.exchanges]:
            await self.workers.call("abort")
            await asyncio.wait(exchanges, timeout=_SECONDS_BETWEEN_ABORTS)

    async def abandon(self) -> None:
        await super().pause()
        for replica in self.replicas:
            replica.drop()
        if self.workers.pool.holder == self.workers.name:  # Otherwise nothing is out.
            await self.workers.call("abandon")

    async def restart(self) -> None:
        await super().restart()
        await self.workers.call("start", self.workers.pool.addresses, self.workers.pool.per_node)

    def assign(self, prompt_lengths: Sequence[int], samples: Sequence[SamplingParams]) -> list[list[Generate]]:
        ticket, places = next(self._tickets), least_loaded(len(self.replicas), prompt_lengths, samples)
        return [[partial(self.replicas[at].generate, ticket=ticket) for at in group] for group in places]


def least_loaded(replicas: int, prompt_lengths: Sequence[int], samples: Sequence[SamplingParams]) -> list[list[int]]:
    """A replica for each sample of each prompt: the one with the fewest tokens to compute so far.

    A group stays on one, sharing its prompt, unless there are too few groups to keep every replica busy.
    """
    loads, assigned = [0] * replicas, []
    share = min(-(-len(samples) * len(prompt_lengths) // replicas), len(samples))
    for length in prompt_lengths:
        group: list[int] = []
        while taken := samples[len(group) :][:share]:
            replica = loads.index(min(loads))
            loads[replica] += length + sum(params.max_tokens for params in taken)
            group += [replica] * len(taken)
        assigned.append(group)
    return assigned


class Replica:
    """Requests made in one turn of the event loop travel as one call, so batching never depends on timing."""

    def __init__(self, workers: WorkerGroup, rank: int) -> None:
        self._workers, self._rank = workers, rank
        self._pending = Pending[Generation](self._cancel)
        self._unsent: list[tuple[int, int, Sequence[int], SamplingParams]] = []
        self._cancelled: set[int] = set()
        self._collecting = False
        self.exchanges: set[asyncio.Task[None]] = set()

    async def generate(self, prompt_ids: Sequence[int], params: SamplingParams, ticket: int = 0) -> Generation:
        """Of those that travel together, the lowest tickets are served first."""
        self._start_exchange()
        number, result = self._pending.add()
        self._unsent.append((ticket, number, prompt_ids, params))
        return await result

    def _cancel(self, number: int) -> None:
        self._start_exchange()
        self._cancelled.add(number)

    def _start_exchange(self) -> None:
        if not (self._unsent or self._cancelled):
            self.exchanges.add(task := asyncio.create_task(self._exchange()))
            task.add_done_callback(self.exchanges.discard)

    def drop(self) -> None:
        for task in self.exchanges:
            task.cancel()
        self._fail(Dropped())

    def _fail(self, error: Exception) -> None:
        self._unsent, self._cancelled = [], set()
        self._pending.fail_all(lambda: error)

    async def _exchange(self) -> None:
        try:
            requests, cancelled = [request[1:] for request in sorted(self._unsent)], self._cancelled
            self._unsent, self._cancelled = [], set()
            await self._workers.on_rank(self._rank, "submit", requests, cancelled)
            if not self._collecting:
                await self._collect()
        except Exception as error:
            self._fail(error)

    async def _collect(self) -> None:
        self._collecting = True
        try:
            while self._pending:
                for number, outcome in (await self._workers.on_rank(self._rank, "collect")).items():
                    self._pending.settle(number, outcome if isinstance(outcome, Exception) else None, outcome)
        finally:
            self._collecting = False
