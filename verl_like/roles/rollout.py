"""Rollout: generation with one policy's current weights."""

import asyncio
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from verl_like.batch import Batch
from verl_like.errors import EngineLost, RolloutWorkerLost
from verl_like.fleet import Fleet, WeightProbe, WeightVersion
from verl_like.fleet.weight_sync import WeightSync
from verl_like.roles.model import Model
from verl_like.rollout.requests import Generate, SamplingParams
from verl_like.tracking.metrics import StepMetrics

T = TypeVar("T")

_STOP_POLL_SECONDS = 0.5


def collect_results(tasks: Collection[asyncio.Task[T]]) -> list[T]:
    """The tasks' results after `Rollout.sync_and_wait`. If one has failed, others are unfinished: raise its error."""
    for task in tasks:
        if task.done() and (error := task.exception()):
            raise error
    return [task.result() for task in tasks]


class Rollout:
    """Binds a policy to a fleet of engines. It syncs the weights whenever the policy's version is newer than theirs.

    `probe_ids` are the tokens that both sides score after each sync. With `weights_directory`, the weights
    are transferred as files there.
    """

    def __init__(
        self,
        policy: Model,
        fleet: Fleet,
        *,
        probe_ids: Sequence[int],
        metrics: StepMetrics,
        probe_tolerance: float | None = None,
        weights_directory: Path | None = None,
        max_restarts: int = 0,
    ) -> None:
        self.policy, self.fleet = policy, fleet
        self._weights_directory = weights_directory
        self._weight_sync: WeightSync | None = None
        self._connected_generation = 0
        self._probe_ids, self._probe_tolerance = probe_ids, probe_tolerance
        self._metrics, self._max_restarts = metrics, max_restarts
        self._run = policy.workers.pool.run
        self._owner = uuid.uuid4().hex
        self._gate = asyncio.Event()
        self._is_stopping = False
        with suppress(RolloutWorkerLost):  # The first sync replaces the worker, and connects then.
            self._connect()

    def route(
        self, prompt_lengths: Sequence[int], sampling_params: Sequence[SamplingParams], is_asynchronous: bool = False
    ) -> list[list[Generate]]:
        """For each sample of each prompt, the function that generates its turns. See `Fleet.route`."""
        return self.fleet.route(self._gate, prompt_lengths, sampling_params, is_asynchronous)

    def sync_weights(self) -> None:
        """Give the engines the policy's weights, unless they have them, and let its requests run."""
        self.sync_and_wait(())

    def sync_and_wait(self, tasks: Collection[asyncio.Task[Any]]) -> None:
        """Sync the weights if needed, and generate until the tasks end or one fails.

        A lost engine is replaced, and so is a lost worker of the rollout's own pool.
        """
        restarts = 0
        while not self._is_stopping:
            try:
                if restarts:
                    self._run(self._restart_fleet())
                    if self._is_stopping:  # `stop` may be called while the event loop runs.
                        return None  # type: ignore[unreachable]
                self._update_weights()
                return self._run(self._generate_until(tasks))
            except EngineLost as error:
                if self._is_stopping:
                    return None  # type: ignore[unreachable]
                restarts += 1
                self._record_loss(error, restarts)

    def _record_loss(self, error: EngineLost, number: int) -> None:
        """Note what the fleet must replace, or raise if it has been tried often enough."""
        self.fleet.report_lost(error)
        is_within_limit, recoveries = number <= self._max_restarts, self._metrics.recoveries
        if not isinstance(error, RolloutWorkerLost):
            if not is_within_limit:
                raise error
            recoveries.record("engine_restarts", str(error), "The engine is replaced")
        elif is_within_limit:
            tries = f"{number} of trainer.max_restarts={self._max_restarts}"
            recoveries.record("rollout_restarts", str(error), f"It is replaced, and the trainers go on ({tries})")
        else:  # No WorkerLost, for which the trainers would be restarted.
            raise EngineLost(f"{error}\nThat is more losses in a row than trainer.max_restarts={self._max_restarts}.")

    async def _restart_fleet(self) -> None:
        """Restart the fleet, unless the run stops first: it may wait long for a node."""
        restart = asyncio.create_task(self.fleet.restart())
        try:
            while not (self._is_stopping or restart.done()):
                await asyncio.wait([restart], timeout=_STOP_POLL_SECONDS)
            if restart.done():
                restart.result()
        finally:
            restart.cancel()

    def stop(self) -> None:
        """Sync and replace no engine from now on: the signal that stops a run may have ended its engines too."""
        self._is_stopping = True

    def drop_requests(self) -> None:
        """Drop this policy's requests in flight."""
        if self._gate.is_set():
            self._run(self.fleet.drop_requests())

    def close(self) -> None:
        """Leave a fleet that goes on serving other policies."""
        try:
            self.drop_requests()
        finally:
            self._disconnect()

    @property
    def weight_sync(self) -> WeightSync:
        """The path from the policy to the fleet's present workers."""
        return self._connect()

    def _connect(self) -> WeightSync:
        if self._connected_generation != self.fleet.generation:
            self._disconnect()
        if not self._weight_sync:
            self._weight_sync = self.fleet.connect(self.policy.workers, self._weights_directory)
            self._connected_generation = self.fleet.generation
        return self._weight_sync

    def _disconnect(self) -> None:
        weight_sync, self._weight_sync = self._weight_sync, None
        if weight_sync:
            weight_sync.close()

    async def _generate_until(self, tasks: Collection[asyncio.Task[Any]]) -> None:
        await self.fleet.resume(self._gate)
        if tasks:
            await self.fleet.wait(tasks)

    def _update_weights(self) -> None:
        """The weight sync's stages: score the probe in the trainer, transfer, and verify on the engines."""
        if error := self.fleet.engine_error:
            raise error
        version = WeightVersion(self._owner, self.policy.version)
        if self.fleet.has_weights(version):
            return
        self._run(self.fleet.add_returned_workers())
        self._run(self.policy.workers.take_device())
        with self._metrics.timed("probe"):
            probe = self._score_probe()
        with self._metrics.timed("update_weights"):
            self.fleet.send_weights(self.weight_sync, version, self.policy.weights_part)
        with self._metrics.timed("probe"):
            self._run(self.fleet.verify_weights(version, probe))

    def _score_probe(self) -> WeightProbe:
        batch = Batch.from_token_ids([self._probe_ids[:1]], [self._probe_ids[1:]])
        return WeightProbe(
            token_ids=self._probe_ids,
            expected=self.policy.runner.forward(batch)["log_probs"].tolist(),
            role=self.policy.name,
            dtype=self.policy.dtype,
            tolerance=self._probe_tolerance,
        )
