"""Fleet: the rollout engines of a run, wherever they are, and partial rollout across weight syncs."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from verl_like.cluster import WorkerGroup
from verl_like.errors import EngineLost
from verl_like.fleet.probe import WeightProbe
from verl_like.fleet.weight_sync import WeightSync
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.requests import Generate, Generation, SamplingParams
from verl_like.training.engine import WeightsPart


class RequestDropped(Exception):
    """One attempt at a request gave nothing, for a reason that is not the request's. The fleet retries it."""


class WeightVersion(NamedTuple):
    """Which policy's weights an engine has. A run that restarts is another owner, since its versions repeat."""

    owner: str
    version: int


class Fleet(ABC):
    """A set of rollout engines that hold one policy's weights at a time.

    Each policy has a gate, an event that is set only while the engines have its weights. Its requests wait at the gate,
    so they survive a pause, a weight sync, another policy's turn, and the loss of an engine.
    """

    def __init__(self, spec: RolloutSpec) -> None:
        self.spec = spec
        # Whether another policy's turn takes the weights away, so that a sync is wasted unless generation follows it.
        self.is_time_shared = False
        self.generation = 0  # It rises when workers are replaced, after which each weight sync must connect again.
        self._weight_version: WeightVersion | None = None
        self._engine_error: EngineLost | None = None
        self._engine_lost = asyncio.Event()
        self._open_gate = asyncio.Event()
        self._num_in_flight = 0
        self._busy_seconds = self._busy_since = 0.0

    @abstractmethod
    def connect(self, trainer: WorkerGroup, directory: Path | None) -> WeightSync:
        """Set up the weight sync from a trainer's workers. With a directory, weights go through files there."""

    @abstractmethod
    async def verify_weights(self, version: WeightVersion, probe: WeightProbe) -> None:
        """Finish a weight sync. No request reaches an engine that fails the probe."""

    @abstractmethod
    def _route(
        self, prompt_lengths: Sequence[int], sampling_params: Sequence[SamplingParams], is_asynchronous: bool
    ) -> list[list[Generate]]:
        """For each sample of each prompt, a function that makes one attempt at a request on some engine."""

    @abstractmethod
    async def drop_requests(self) -> None:
        """Drop every request in flight."""

    @abstractmethod
    def take_metrics(self) -> dict[str, float]:
        """The fleet's metrics for this step."""

    def start(self) -> None:  # noqa: B027
        """Start the engines, unless they are running or are not this run's to start."""

    async def add_returned_workers(self) -> None:  # noqa: B027
        """Take in the replacements of lost workers that had to wait for room. A weight sync must follow."""

    def expire_prefix_cache(self) -> None:  # noqa: B027
        """Have later requests reuse nothing that earlier ones computed, if the engines' results are reproducible."""

    def has_weights(self, version: WeightVersion) -> bool:
        """Whether the engines could generate with these weights without a sync."""
        return self._weight_version == version

    def send_weights(self, sync: WeightSync, version: WeightVersion, part: WeightsPart) -> None:
        """Pause generation and transfer a policy's weights. `verify_weights` must follow."""
        self.start()
        sync.trainer.pool.run(self.pause())
        self._weight_version = None
        sync.send(version.version, "adapter" if self.spec.adapter else part)

    async def resume(self, gate: asyncio.Event) -> None:
        """Let the requests that wait at this gate through."""
        self._open_gate = gate
        gate.set()

    async def pause(self) -> None:
        """Hold all requests, with the tokens that they have, until `resume` opens their gate again."""
        self._open_gate.clear()

    async def restart(self) -> None:
        """Replace the engines that were lost. They then need a weight sync."""
        self._open_gate.clear()
        await self.drop_requests()
        self._forget_loss()

    def _forget_loss(self) -> None:
        self._weight_version = self._engine_error = None
        self._engine_lost.clear()

    @property
    def engine_error(self) -> EngineLost | None:
        """Why an engine was lost, until `restart`."""
        return self._engine_error

    def report_lost(self, error: EngineLost) -> None:
        """Record the loss of an engine, and wake those who wait for one."""
        self._engine_error = error
        self._engine_lost.set()

    async def wait_until_lost(self) -> None:
        """Return once an engine is lost."""
        await self._engine_lost.wait()

    async def wait(self, tasks: Collection[asyncio.Task[Any]]) -> None:
        """Wait until all the tasks are done or one has failed. Raises EngineLost if an engine is lost first."""
        done = asyncio.create_task(asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION))
        lost = asyncio.create_task(self.wait_until_lost())
        try:
            await asyncio.wait([done, lost], return_when=asyncio.FIRST_COMPLETED)
        finally:
            done.cancel()
            lost.cancel()
        if self._engine_error:
            raise self._engine_error

    def route(
        self,
        gate: asyncio.Event,
        prompt_lengths: Sequence[int],
        sampling_params: Sequence[SamplingParams],
        is_asynchronous: bool = False,
    ) -> list[list[Generate]]:
        """For each sample of each prompt, the function that generates its turns.

        On the built-in engine, whose results are reproducible, routes depend on timing only if `is_asynchronous`.
        """
        groups, generate = self._route(prompt_lengths, sampling_params, is_asynchronous), self.generate
        return [[partial(generate, gate, generate_once) for generate_once in group] for group in groups]

    async def generate(
        self, gate: asyncio.Event, generate_once: Generate, prompt_ids: Sequence[int], params: SamplingParams
    ) -> Generation:
        """Generate one whole response, by partial rollout.

        A weight sync aborts the request. It keeps its tokens and continues from them under the new weights, which
        prefill their KV cache again. Each token records the weight version that sampled it.
        """
        response = await self.generate_partial(gate, generate_once, prompt_ids, params)
        while response.finish_reason == "abort":
            context, remaining = prompt_ids, params
            if length := len(response.token_ids):
                if response.token_ids[-1] in params.stop_ids:
                    return replace(response, finish_reason="stop")
                if length >= params.max_tokens:
                    return replace(response, finish_reason="length")
                context = (*prompt_ids, *response.token_ids)
                remaining = params.with_derived_seed("after", length, max_tokens=params.max_tokens - length)
                if params.stop or params.constraint:
                    remaining = replace(remaining, resumed_tokens=length)
                if params.routed_experts_start is not None:  # Earlier tokens keep the experts that sampled them.
                    remaining = replace(remaining, routed_experts_start=len(context) - 1)
            response = response.concatenate(await self.generate_partial(gate, generate_once, context, remaining))
        return response

    async def generate_partial(
        self, gate: asyncio.Event, generate_once: Generate, prompt_ids: Sequence[int], params: SamplingParams
    ) -> Generation:
        """Generate under one weight version, so perhaps only part of a response. A dropped attempt is retried."""
        while True:
            while not gate.is_set():
                await gate.wait()
            if not self._num_in_flight:
                self._busy_since = time.perf_counter()
            self._num_in_flight += 1
            try:
                return await generate_once(prompt_ids, params)
            except RequestDropped:
                pass
            except EngineLost as error:
                self._open_gate.clear()
                self.report_lost(error)
            finally:
                self._num_in_flight -= 1
                if not self._num_in_flight:
                    self._busy_seconds += time.perf_counter() - self._busy_since

    def busy_seconds(self) -> float:
        """The total time for which any request has been in flight."""
        return self._busy_seconds + (time.perf_counter() - self._busy_since if self._num_in_flight else 0.0)
