"""Generation with a model's current weights, over the replicas of a pool."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from verl_like.agents.episode import Generation, SamplingParams
from verl_like.batch import Batch
from verl_like.cluster import Pool, WorkerGroup
from verl_like.errors import EngineLost, WorkerError
from verl_like.roles.model import Model
from verl_like.roles.weight_sync import WeightSync
from verl_like.roles.workers import RolloutWorker
from verl_like.rollout.engine import RolloutSpec
from verl_like.tracking.metrics import StepMetrics

T = TypeVar("T")

# Mean gaps in log-prob. Rounding stays far below these, and a weight in the wrong place goes above.
_TOLERANCES = {"float32": 0.01, "bfloat16": 0.3}


@dataclass(frozen=True)
class Probe:
    """Tokens that the trainer and every replica score after each update."""

    token_ids: Sequence[int]
    tolerance: float | None = None


class Rollout:
    max_restarts = 0

    def __init__(
        self,
        policy: Model,
        pool: Pool,
        spec: RolloutSpec,
        probe: Probe,
        metrics: StepMetrics,
        files: Path | None = None,
    ) -> None:
        self.policy, self._spec, self._probe, self._metrics = policy, spec, probe, metrics
        self.workers = WorkerGroup(pool, f"{policy.name}'s rollout", RolloutWorker, spec)
        self.workers.start(pool.addresses, pool.per_node)
        self.sync = WeightSync(policy.workers, self.workers, spec, files)
        self._version: int | None = None
        self._replicas = [_Replica(self.workers, rank) for rank in range(0, pool.size, spec.tensor_parallel)]

    def follow(self) -> None:
        """Bring the engines up to the policy's weights, if they are behind or have slept."""
        self.generating(lambda: None)

    def generating(self, work: Callable[[], T]) -> T:
        """Do `work` with engines that are up to date. If one is lost, replace it and call `work` again."""
        for attempts_left in range(self.max_restarts, -1, -1):
            try:
                self._update()
                return work()
            except EngineLost as error:
                if not attempts_left:
                    raise
                self._metrics.recoveries.note("engine_restarts", str(error), "The engine is replaced")
            self.abandon()
            self._version = None
            self.workers.start(self.workers.pool.addresses, self.workers.pool.per_node)
        raise AssertionError("the last attempt returns or raises")

    def abandon(self) -> None:
        """Drop every request that is still out."""
        for replica in self._replicas:
            replica.cancel()
        self.workers.abandon()

    def _update(self) -> None:
        has_slept = self._spec.sleeps and self.workers.pool.holder != self.workers.name
        if self._version == self.policy.version and not has_slept:
            return
        self._version, token_ids = None, self._probe.token_ids
        self.workers.pool.run(self.policy.workers.take_device())
        with self._metrics.timed("probe"):
            expected = self.policy.outputs(Batch.of([token_ids[:1]], [token_ids[1:]]))["log_probs"]
        with self._metrics.timed("update_weights"):
            self.sync.send(self.policy.version, "adapter" if self._spec.adapter else self.policy.part)
        with self._metrics.timed("probe"):
            scores = self.workers.score(token_ids)[:: self._spec.tensor_parallel]
        gaps = (expected.new_tensor(scores) - expected).abs().mean(1)
        tolerance = self._probe.tolerance or _TOLERANCES[self.policy.dtype]
        if not gaps.max() <= tolerance:
            raise WorkerError(
                f"After a weight update, replica {int(gaps.argmax())} of the {self._spec.engine} engine disagrees with "
                f"the {self.policy.name}: its log-probs on a probe are off by {gaps.max():.3g} on average, where "
                f"{tolerance:g} is allowed. It has other weights, or computes this model differently. If you have "
                "quantized it, raise rollout.probe_tolerance."
            )
        self._metrics.record({"rollout/probe_gap": gaps.max().item()})
        self._version = self.policy.version

    def assign(self, prompt_lengths: Sequence[int], samples: Sequence[SamplingParams]) -> list[list["_Replica"]]:
        """A replica for each sample of each prompt: the one with the fewest tokens to compute so far.

        A group stays on one, sharing its prompt, unless there are too few groups to keep every replica busy.
        """
        loads, assigned = [0] * len(self._replicas), []
        share = min(-(-len(samples) * len(prompt_lengths) // len(loads)), len(samples))
        for length in prompt_lengths:
            group: list[_Replica] = []
            while taken := samples[len(group) :][:share]:
                replica = loads.index(min(loads))
                loads[replica] += length + sum(params.max_tokens for params in taken)
                group += [self._replicas[replica]] * len(taken)
            assigned.append(group)
        return assigned


class _Replica:
    """Requests made in one turn of the event loop travel as one call, so batching never depends on timing."""

    def __init__(self, workers: WorkerGroup, rank: int) -> None:
        self._workers, self._rank = workers, rank
        self._numbers = count()
        self._unsent: list[tuple[int, Sequence[int], SamplingParams]] = []
        self._results: dict[int, asyncio.Future[Generation]] = {}
        self._collecting = False
        self._tasks: set[asyncio.Task[None]] = set()

    async def generate(self, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        if not self._unsent:
            self._tasks.add(task := asyncio.create_task(self._exchange()))
            task.add_done_callback(self._tasks.discard)
        number = next(self._numbers)
        self._unsent.append((number, prompt_ids, params))
        self._results[number] = asyncio.get_running_loop().create_future()
        return await self._results[number]

    def cancel(self) -> None:
        pending: list[asyncio.Future[Any]] = [*self._tasks, *self._results.values()]
        for each in pending:
            each.cancel()
        self._unsent, self._results = [], {}

    async def _exchange(self) -> None:
        try:
            requests, self._unsent = self._unsent, []
            await self._workers.on_rank(self._rank, "submit", requests)
            if not self._collecting:
                await self._collect()
        except Exception as error:
            while self._results:
                if not (result := self._results.popitem()[1]).done():
                    result.set_exception(error)

    async def _collect(self) -> None:
        self._collecting = True
        try:
            while self._results:
                for number, generation in (await self._workers.on_rank(self._rank, "collect")).items():
                    if not (result := self._results.pop(number)).done():
                        result.set_result(generation)
        finally:
            self._collecting = False
