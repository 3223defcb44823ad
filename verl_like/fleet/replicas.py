"""A fleet of engine replicas on the workers of a pool: colocated with the trainer, or disaggregated."""

import asyncio
import logging
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

from verl_like.cluster import Pool, WorkerGroup
from verl_like.errors import EngineLost, RolloutWorkerLost, WorkerError
from verl_like.fleet.balancer import Backend, LoadBalancer
from verl_like.fleet.base import Fleet, WeightVersion
from verl_like.fleet.probe import WeightProbe
from verl_like.fleet.replica import Replica
from verl_like.fleet.routing import StickyRouter, least_loaded
from verl_like.fleet.weight_sync import (
    ColocatedWeightSync,
    DisaggregatedWeightSync,
    WeightSync,
    raise_if_lost,
)
from verl_like.fleet.worker import RolloutWorker
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.requests import Generate, Generation, SamplingParams

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_ABORTS = 0.2


class ReplicaFleet(Fleet):
    """One engine replica for each `spec.tp_size` consecutive ranks of a pool.

    The engines begin at `start`, or at the first weight sync. On a pool with no trainer, set `runs_concurrently`, so
    that the fleets of several policies generate at once, and a lost worker is replaced.
    """

    def __init__(self, name: str, pool: Pool, spec: RolloutSpec, *, runs_concurrently: bool = False) -> None:
        super().__init__(spec)
        self.workers = WorkerGroup(pool, name, RolloutWorker, spec, runs_concurrently=runs_concurrently)
        self.device_memory: int = min(self.workers.device_memory())
        self._is_started = self._is_prefix_cache_expired = False
        pool.set_before_release(self.workers.name, self.pause)
        self._balancer = LoadBalancer()
        self._create_replicas()
        self._priorities = count()
        self._metrics: dict[str, float] = {}
        if runs_concurrently:
            pool.replace_lost_workers(self.workers.name, spec.tp_size, self._follow_new_ranks)

    def _create_replicas(self) -> None:
        """Make a client of each replica that the pool has now. No request may be in flight; routes stay valid."""
        self._replicas = [Replica(self.workers, rank) for rank in range(0, self.workers.pool.size, self.spec.tp_size)]
        self._router = StickyRouter(self.num_replicas)
        self._balancer.replace_backends(Backend(replica.generate, self.spec.max_num_seqs) for replica in self._replicas)

    @property
    def num_replicas(self) -> int:
        """How many replicas there are."""
        return len(self._replicas)

    def start(self) -> None:
        if self._is_started:
            return
        pool = self.workers.pool
        logger.info("Starting %d replica(s) of the %s engine", len(self._replicas), self.spec.engine)
        self.workers.start(pool.addresses, pool.per_node)
        if self.generation:  # The engines that were kept may have requests that nobody awaits.
            self.workers.drop_requests()
        pool.set_resident_bytes(self.workers.name, max(self.workers.resident_bytes()))
        self._is_started = True

    def weight_bytes(self) -> float:
        """The size of the model's weights on each device."""
        return max(self.workers.weight_bytes())

    def set_memory_fraction(self, fraction: float) -> None:
        """Change the engines' fraction of each device. Running ones end, and their requests wait for the new ones."""
        pool = self.workers.pool
        if self._is_started:
            pool.run(self.pause())
        self.spec = replace(self.spec, gpu_memory_utilization=fraction)
        pool.set_recipe(self.workers.name, RolloutWorker, (self.spec,))
        self.workers.reconfigure(self.spec)
        self._is_started, self._weight_version = False, None
        pool.set_resident_bytes(self.workers.name, 0)

    def connect(self, trainer: WorkerGroup, directory: Path | None) -> WeightSync:
        if trainer.pool is self.workers.pool:
            return ColocatedWeightSync(trainer, self.workers, self.spec)
        return DisaggregatedWeightSync(trainer, self.workers, self.spec, directory)

    def expire_prefix_cache(self) -> None:
        # `resume` empties it. A call to the workers now could take the device from the trainer for nothing.
        self._is_prefix_cache_expired = self.spec.is_builtin

    def has_weights(self, version: WeightVersion) -> bool:
        has_slept = self.spec.enable_sleep_mode and not self.workers.owns_device
        return super().has_weights(version) and not has_slept

    async def load_weight_files(self, directory: Path | None, version: int) -> None:
        """Pause generation, and load a directory of safetensors files, or with none the model's own files."""
        await self.pause()
        raise_if_lost(await self.workers.call("load_weight_files", directory, version))

    async def score_on_all(self, token_ids: Sequence[int]) -> list[list[float]]:
        """Wake every replica, and return its log-probs of the tokens after the first."""
        return (await self.workers.call("score", token_ids))[:: self.spec.tp_size]

    async def score(self, token_ids: Sequence[int]) -> list[float]:
        """The first replica's log-probs of the tokens after the first."""
        return await self.workers.on_rank(0, "score", token_ids)

    async def score_top1(self, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        """The first replica's top token, with its log-prob, at each position after the first."""
        return await self.workers.on_rank(0, "score_top1", token_ids)

    async def verify_weights(self, version: WeightVersion, probe: WeightProbe) -> None:
        by_replica = await self.score_on_all(probe.token_ids)
        for number, log_probs in enumerate(by_replica):
            if mismatch := probe.mismatch(log_probs):
                raise WorkerError(
                    f"After a weight update, replica {number} of the {self.spec.engine} engine {mismatch}"
                )
        self._weight_version = version
        self._balancer.end_period()
        self._metrics["rollout/probe_gap"] = max(map(probe.gap, by_replica))

    def take_metrics(self) -> dict[str, float]:
        return self._metrics

    async def resume(self, gate: asyncio.Event) -> None:
        await self.workers.take_device()
        if self._is_prefix_cache_expired:
            await self.workers.call("reset_prefix_cache")
            self._is_prefix_cache_expired = False
        await super().resume(gate)

    async def pause(self) -> None:
        await super().pause()
        self._balancer.drop_waiting()
        # In a loop, since an abort misses a request that is still on its way to the worker.
        while calls := [task for replica in self._replicas for task in replica.calls]:
            await self.workers.call("abort")
            await asyncio.wait(calls, timeout=_SECONDS_BETWEEN_ABORTS)

    async def drop_requests(self) -> None:
        await super().pause()
        self._balancer.drop_waiting()
        for replica in self._replicas:
            replica.drop_requests()
        if self._is_started and self.workers.owns_device:  # Otherwise nothing is in flight.
            with suppress(RolloutWorkerLost):  # The next weight sync or request finds it out.
                await self.workers.call("drop_requests")

    @property
    def engine_error(self) -> EngineLost | None:
        return self.workers.pool.loss or super().engine_error

    def report_lost(self, error: EngineLost) -> None:
        if isinstance(error, RolloutWorkerLost):  # If only a weight sync's link broke, the pool does not know.
            self.workers.pool.mark_lost(error)
        super().report_lost(error)

    async def add_returned_workers(self) -> None:
        await self.workers.pool.add_returned_nodes()

    def _follow_new_ranks(self) -> None:
        """Hold the requests for the replicas that the pool has now. The next weight sync starts the new engines."""
        self._open_gate.clear()
        self._balancer.drop_waiting()
        for replica in self._replicas:
            replica.drop_requests()
        self._create_replicas()
        self._is_started = False
        self._forget_loss()
        self.generation += 1

    async def restart(self) -> None:
        pool = self.workers.pool
        if not pool.loss:
            await super().restart()
        if pool.loss:  # Perhaps only now.
            await pool.regroup()
        else:
            await self.workers.call("start", pool.addresses, pool.per_node)

    def _route(
        self, prompt_lengths: Sequence[int], sampling_params: Sequence[SamplingParams], is_asynchronous: bool
    ) -> list[list[Generate]]:
        if self.num_replicas > 1 and (is_asynchronous or not self.spec.is_builtin):
            return self._balancer.route(len(prompt_lengths), sampling_params, self.num_replicas)
        priority = next(self._priorities)  # An earlier step's groups are served first.
        routes = least_loaded(self.num_replicas, prompt_lengths, sampling_params)
        attempts = [partial(self._attempt_on, index, priority) for index in range(self.num_replicas)]
        return [[attempts[index] for index in group] for group in routes]

    def _attempt_on(
        self, index: int, priority: int, prompt_ids: Sequence[int], params: SamplingParams
    ) -> Awaitable[Generation]:
        """Make one attempt on the replica of a fixed route, or on another if the pool has shrunk since."""
        return self._replicas[index % len(self._replicas)].generate(prompt_ids, params, priority)

    def route_one(self, prompt_ids: Sequence[int]) -> Generate:
        """A function that makes one attempt at a request, on the replica that has the prompt's prefix, if any has."""
        route = self._router.route(prompt_ids)

        async def generate(context: Sequence[int], params: SamplingParams) -> Generation:
            generation = await self._replicas[route.replica].generate(context, params)
            self._router.record_turn(route, context, generation.token_ids)
            return generation

        return generate
