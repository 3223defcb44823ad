"""Rollout: generation with one policy's current weights."""

import asyncio
import uuid
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

from verl_like.batch import Batch
from verl_like.errors import EngineLost
from verl_like.fleet import Fleet, WeightProbe, WeightVersion
from verl_like.roles.model import Model
from verl_like.rollout.requests import Generate, SamplingParams
from verl_like.tracking.metrics import StepMetrics

T = TypeVar("T")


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
        self.weight_sync = fleet.connect(policy.workers, weights_directory)
        self._probe_ids, self._probe_tolerance = probe_ids, probe_tolerance
        self._metrics, self._max_restarts = metrics, max_restarts
        self._run = policy.workers.pool.run
        self._owner = uuid.uuid4().hex
        self._gate = asyncio.Event()
        self._is_stopping = False

    def route(self, prompt_lengths: Sequence[int], sampling_params: Sequence[SamplingParams]) -> list[list[Generate]]:
        """For each sample of each prompt, the function that generates its turns."""
        return self.fleet.route(self._gate, prompt_lengths, sampling_params)

    def sync_weights(self) -> None:
        """Give the engines the policy's weights, unless they have them, and let its requests run."""
        self.sync_and_wait(())

    def sync_and_wait(self, tasks: Collection[asyncio.Task[Any]]) -> None:
        """Sync the weights if needed, and generate until the tasks end or one fails. A lost engine is replaced."""
        restarts_left = self._max_restarts
        while not self._is_stopping:
            try:
                self._update_weights()
                return self._run(self._generate_until(tasks))
            except EngineLost as error:
                if self._is_stopping:  # `stop` may be called while the event loop runs.
                    return None  # type: ignore[unreachable]
                if not restarts_left:
                    raise
                self._metrics.recoveries.record("engine_restarts", str(error), "The engine is replaced")
            restarts_left -= 1
            self._run(self.fleet.restart())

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
            self.weight_sync.close()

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
