"""Generation with a model's current weights."""

import asyncio
import uuid
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from verl_like.batch import Batch
from verl_like.errors import EngineLost
from verl_like.fleet.base import Engines, Probe, Stamp
from verl_like.roles.model import Model
from verl_like.rollout.requests import Generate, SamplingParams
from verl_like.tracking.metrics import StepMetrics


class Rollout:
    max_restarts = 0
    is_stopping = False  # The signal that stops a run may end its engines too, which are then not replaced.

    def __init__(
        self, policy: Model, engines: Engines, probe: Probe, metrics: StepMetrics, files: Path | None = None
    ) -> None:
        self.policy, self.engines, self._probe, self._metrics = policy, engines, probe, metrics
        self.sync, self._run = engines.link(policy.workers, files), policy.workers.pool.run
        self._owner, self._gate = uuid.uuid4().hex, asyncio.Event()

    def assign(self, prompt_lengths: Sequence[int], samples: Sequence[SamplingParams]) -> list[list[Generate]]:
        """For each sample of each prompt, what answers its turns."""
        groups = self.engines.assign(prompt_lengths, samples)
        return [[partial(self.engines.generate, self._gate, attempt) for attempt in group] for group in groups]

    def follow(self, until: Collection[asyncio.Task[Any]] = ()) -> None:
        """Have the engines generate with the policy's weights, and wait until these tasks are done or one has failed.

        An engine that is lost is replaced.
        """
        for attempts_left in range(self.max_restarts, -1, -1):
            try:
                if self.is_stopping:
                    return None
                self._update()
                return self._run(self._generate(until))
            except EngineLost as error:
                if self.is_stopping:
                    return None
                if not attempts_left:
                    raise
                self._metrics.recoveries.note("engine_restarts", str(error), "The engine is replaced")
            self._run(self.engines.restart())

    def abandon(self) -> None:
        """Drop every request that is still out."""
        if self._gate.is_set():
            self._run(self.engines.abandon())

    async def _generate(self, until: Collection[asyncio.Task[Any]]) -> None:
        await self.engines.open(self._gate)
        if not until:
            return
        done = asyncio.create_task(asyncio.wait(until, return_when=asyncio.FIRST_EXCEPTION))
        lost = asyncio.create_task(self.engines.is_lost.wait())
        try:
            await asyncio.wait([done, lost], return_when=asyncio.FIRST_COMPLETED)
        finally:
            done.cancel()
            lost.cancel()
        if self.engines.loss:
            raise self.engines.loss

    def _update(self) -> None:
        policy, engines, token_ids = self.policy, self.engines, self._probe.token_ids
        if engines.loss:
            raise engines.loss
        if engines.hold(stamp := Stamp(self._owner, policy.version)):
            return
        self._run(policy.workers.take_device())
        with self._metrics.timed("probe"):
            expected = policy.outputs(Batch.of([token_ids[:1]], [token_ids[1:]]))["log_probs"].tolist()
        with self._metrics.timed("update_weights"):
            self._run(engines.pause())
            engines.stamp = None
            self.sync.send(policy.version, "adapter" if engines.spec.adapter else policy.part)
        with self._metrics.timed("probe"):
            probe = replace(self._probe, expected=expected, dtype=policy.dtype, role=policy.name)
            self._run(engines.accept(stamp, probe))
