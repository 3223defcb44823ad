"""A rollout engine as the worker of a group."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, cast

import torch.distributed as dist
from torch import Tensor

from verl_like.cluster import broadcast
from verl_like.errors import EngineLost, UserError, WorkerError
from verl_like.platforms import Platform
from verl_like.rollout.engine import RolloutEngine, RolloutSpec
from verl_like.rollout.process.engine import ProcessEngine
from verl_like.rollout.process.seats import take_seat
from verl_like.rollout.requests import Generation, SamplingParams

_SECONDS_TO_GATHER = 0.25


class RolloutWorker:
    """A replica, or one device of it. It generates on its own between `submit` and `collect`."""

    def __init__(self, platform: Platform, spec: RolloutSpec) -> None:
        self._platform, self._spec = platform, spec
        self.engine: RolloutEngine
        self._requests: dict[asyncio.Task[Generation], int] = {}
        self._finished = asyncio.Event()

    @broadcast
    async def start(self, addresses: list[str], per_node: int) -> None:
        """Called again, it replaces the replicas that have lost a process, and aborts the others' requests."""
        if self._spec.python is None:
            from verl_like.rollout.hf import HFEngine

            self.engine = HFEngine(self._spec, self._platform)
            return
        old: Any = getattr(self, "engine", None)
        address = addresses[dist.get_rank() // per_node]
        is_lost = old is None or not await old.survives()
        if seat := take_seat(self._platform, address, self._spec.tensor_parallel, per_node, is_lost, self.close):
            self.engine = ProcessEngine(self._spec, self._platform, seat)
            await self.engine.start()

    @broadcast
    def resident_bytes(self) -> float:
        """What it keeps of the device while another role has that."""
        if not self._spec.sleeps:
            return self._spec.memory_share * self._platform.memory()
        return self._platform.sleeping_engine_bytes if self._spec.python else 0

    @broadcast
    async def abort(self) -> None:
        """End every request with the tokens that it has. If the engine is lost, they say so."""
        with suppress(EngineLost):
            await self.engine.abort()

    @broadcast
    async def abandon(self) -> None:
        """End every request, and forget it."""
        requests, self._requests = self._requests, {}
        await self.abort()
        await asyncio.gather(*requests, return_exceptions=True)
        self._finished.set()  # For a `collect` that nobody awaits any more.

    async def load_weights(self, weights: Iterator[tuple[str, Tensor]], version: int) -> str | None:
        """Says why, if the engine is lost. The other ranks still need this one, to gather or to receive."""
        try:
            await self.engine.load_weights(weights, version)
        except EngineLost as error:
            deque(weights, maxlen=0)
            return str(error)
        return None

    def submit(self, requests: list[tuple[int, Sequence[int], SamplingParams]], cancelled: set[int]) -> None:
        """Start some requests, and end those that nobody awaits any more."""
        for number, prompt_ids, params in requests:
            task = asyncio.create_task(self.engine.generate(prompt_ids, params))
            task.add_done_callback(lambda _: self._finished.set())
            self._requests[task] = number
        for task in [task for task, number in self._requests.items() if number in cancelled] if cancelled else ():
            del self._requests[task]
            task.cancel()
            self._finished.set()

    async def collect(self) -> dict[int, Generation | Exception]:
        """Wait for a request to finish, and return all that have. One that is refused harms no other."""
        await self._finished.wait()
        self._finished.clear()
        requests = self._requests  # If they are abandoned meanwhile, later ones are not this call's to take.
        if sum(not task.done() for task in requests) > self._spec.max_num_seqs:
            await asyncio.sleep(_SECONDS_TO_GATHER)  # It has work in hand, and a call costs more than its answers.
        done = {requests.pop(task): task for task in list(requests) if task.done()}
        errors = {number: error for number, task in done.items() if (error := task.exception())}
        if unknown := [error for error in errors.values() if not isinstance(error, UserError | WorkerError)]:
            raise unknown[0]
        return {number: cast(Exception, errors.get(number)) or task.result() for number, task in done.items()}

    @broadcast
    async def score(self, token_ids: Sequence[int]) -> list[float]:
        await self.engine.wake()
        return await self.engine.score(token_ids)

    async def likeliest(self, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        return await self.engine.likeliest(token_ids)

    @broadcast
    def dtype(self) -> str:
        return str(self._platform.compute_dtype(self._spec.dtype)).removeprefix("torch.")

    def acquire_device(self) -> None:
        """It wakes in two steps of its own: for the weights, while the trainer still has the device, and to `score`."""

    async def release_device(self) -> None:
        if self._spec.sleeps:
            with suppress(EngineLost):  # It holds nothing, and the next update finds it out.
                await self.engine.sleep()

    def close(self) -> None:
        if hasattr(self, "engine"):
            self.engine.close()
