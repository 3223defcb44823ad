"""WorkerGroup: one worker on each rank of a pool, called like a single object."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from verl_like.batch import Batch
from verl_like.cluster.micro_batches import MicroBatchSpec, plan_micro_batches
from verl_like.cluster.pool import Pool
from verl_like.cluster.rank import ColocatedWorker
from verl_like.cluster.shares import Column, DPAssignments, Shares, assemble_column, count_shares
from verl_like.errors import RolloutWorkerLost, UserError

_SEND_SECONDS = 0.001  # What a call gets to leave the driver, before other work holds up the event loop.


@dataclass(frozen=True)
class PlannedBatch:
    """A batch whose micro-batches are planned, and ready to be sent."""

    batch: Batch
    spec: MicroBatchSpec
    assignments: DPAssignments
    staged: Any  # What the pool's launcher has made of the shares.


class WorkerGroup:
    """A proxy for `worker(platform, *arguments)` on each rank of a pool. It has the worker's dispatch methods.

    A colocated group can be an argument: each rank then gets its own worker of that group. Workers that define
    `acquire_device` and `release_device` time-slice the pool's devices, and any call makes their group the owner.
    With `runs_concurrently`, the group has a share of the devices to itself, and takes no turns.
    """

    def __init__(self, pool: Pool, name: str, worker: type, *arguments: Any, runs_concurrently: bool = False) -> None:
        self.pool, self._worker = pool, worker
        self.name = pool.add_group(name)
        self._meanwhile: Callable[[], None] | None = None
        self._is_time_sliced = hasattr(worker, "release_device") and not runs_concurrently
        try:
            if self._is_time_sliced:
                pool.run(pool.switch_device_owner(self.name, is_new=True))
            pool.run(pool.broadcast("create", (self.name, worker, arguments), f"loading the {self.name}"))
        except BaseException:
            pool.remove_group(self.name)
            raise
        pool.set_recipe(self.name, worker, arguments)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if not hasattr(getattr(self._worker, method, None), "dispatch_mode"):
            raise AttributeError(f"{self._worker.__name__}.{method} is not a method with a dispatch decorator")
        return lambda *arguments: self.pool.run(self.call(method, *arguments))

    async def call(self, method: str, *arguments: Any) -> Any:
        """Dispatch a decorated method to the ranks and collect their results, without blocking other pools."""
        return await getattr(self._worker, method).dispatch_mode(self, method, arguments)

    async def on_all_ranks(self, method: str, *arguments: Any) -> list[Any]:
        """Call every rank with the same arguments."""
        call = (self.name, method, self._sendable(arguments))
        await self.take_device()
        return await self.pool.broadcast("call_worker", call, f"{self.name}.{method}")

    async def on_shares(self, method: str, planned: PlannedBatch, *arguments: Any) -> dict[str, Column]:
        """Call every rank with its micro-batches and then the same arguments. Returns whole columns."""
        arguments = self._sendable(arguments)
        await self.take_device()
        call = asyncio.create_task(self.pool.scatter(self.name, method, arguments, planned.staged, planned.assignments))
        try:
            if meanwhile := self._meanwhile:
                self._meanwhile = None
                await asyncio.wait([call], timeout=_SEND_SECONDS)
                meanwhile()
            results = await call
        finally:
            call.cancel()
        return {name: assemble_column(planned.batch, rows, values) for name, (rows, values) in results.items()}

    @contextmanager
    def while_computing(self, work: Callable[[], None] | None) -> Iterator[None]:
        """Do some work on the driver while the ranks compute the block's first call on shares."""
        self._meanwhile = work
        try:
            yield
        finally:
            self._meanwhile = None

    def plan(self, batch: Batch, spec: MicroBatchSpec) -> PlannedBatch:
        """Cut a batch into each rank's micro-batches, and stage them. It calls no rank, so they may be computing."""
        assignments = spec.dp_assignments or tuple((rank, True) for rank in range(self.pool.size))
        plan = plan_micro_batches(batch, count_shares(assignments), spec)
        staged = self.pool.stage(Shares(batch, plan, torch.arange(len(batch), device="cpu")))
        return PlannedBatch(batch, spec, assignments, staged)

    async def on_rank(self, rank: int, method: str, *arguments: Any) -> Any:
        """Call one rank without blocking the others."""
        call = (self.name, method, self._sendable(arguments))
        await self.take_device()
        return (await self.pool.call_ranks("call_worker", {rank: call}, f"{self.name}.{method}"))[0]

    async def call_in_background(self, method: str, *arguments: Any, timeout: float | None = None) -> list[Any]:
        """Call a quick, thread-safe method on every rank, even while they compute, and await the futures it returns.

        Any thread's event loop may run this. The end of the timeout raises TimeoutError, and leaves the pool healthy.
        """
        return await self.pool.call_in_background(self.name, method, arguments, timeout)

    def remove_workers(self) -> None:
        """Free the group's workers. The pool goes on."""
        self.pool.remove_group(self.name)
        with suppress(RolloutWorkerLost):  # The ranks that remain remove theirs when the pool is repaired.
            self.pool.run(self.pool.broadcast("remove", (self.name,), f"removing the {self.name}"))

    @property
    def owns_device(self) -> bool:
        """Whether this group may compute on the pool's devices now."""
        return not self._is_time_sliced or self.pool.owns_device(self.name)

    async def take_device(self) -> None:
        """Become the owner of the pool's devices."""
        if self._is_time_sliced:
            await self.pool.switch_device_owner(self.name)

    def _sendable(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(self._replace_group, arguments))

    def _replace_group(self, value: Any) -> Any:
        if not isinstance(value, WorkerGroup):
            return value
        if value.pool is not self.pool:
            raise UserError(
                f"The {self.name} can take weights from the {value.name} only if they share a pool. Remove the "
                "n_gpus_per_node that gives one of them a pool of its own."
            )
        return ColocatedWorker(value.name)
