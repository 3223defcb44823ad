"""Pool: a set of devices, each with one worker process that colocated roles share."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from itertools import chain, count
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from verl_like.cluster.launcher import LocalRanks, Ranks
from verl_like.cluster.replies import CallFailed
from verl_like.cluster.shares import DPAssignments, PartialColumns, Shares
from verl_like.cluster.stopped_pass import stop_pass
from verl_like.errors import OutOfMemory, RolloutWorkerLost, WorkerLost
from verl_like.platforms import Platform
from verl_like.platforms.network import LOOPBACK
from verl_like.tracking.trace import SpanRecorder

if TYPE_CHECKING:
    from verl_like.cluster.ray_ranks import RayRanks

T = TypeVar("T")


@dataclass
class _GroupState:
    resident_bytes: float = 0  # What the group keeps on each device while another group owns it.
    before_release: Callable[[], Awaitable[None]] | None = None
    after_regroup: Callable[[], None] | None = None
    recipe: tuple[type, tuple[Any, ...]] | None = None  # The class and the arguments of its workers.


class Pool:
    """A resource pool: one process per device, joined in one process group. Ranks are numbered node by node.

    Worker groups on one pool are colocated. They time-slice its devices, and the pool tracks which one owns them.
    The dataflow's thread waits by running `loop`, so episodes and scoring go on while it does.
    """

    def __init__(
        self,
        platform: Platform,
        loop: asyncio.AbstractEventLoop,
        per_node: int = 1,
        *,
        nodes: int = 1,
        launcher: str = "ray",
        timeout: float = 3600.0,
        heartbeat: float = 60.0,
        log_prefix: str | None = None,  # A rank logs to PREFIX_RANK.log.
        environment: Mapping[str, str] | None = None,  # Variables for Ray's workers, beside the platform's.
    ) -> None:
        self.platform = platform
        self.size, self.per_node = nodes * per_node, per_node
        self.addresses: list[str] = []  # Of each node.
        self.timeout = timeout
        self.spans = SpanRecorder()
        self.is_healthy = True  # Until an error leaves a rank in the middle of a call, perhaps in a collective.
        self.loss: RolloutWorkerLost | None = None  # Why every call fails, until `regroup`.
        self._nodes_per_replica: int | None = None  # Only a pool that replaces lost workers has one.
        self._loop = loop
        self._groups: dict[str, _GroupState] = {}
        self._device_owner: str | None = None
        self._ranks: Ranks
        if launcher == "local":
            self._ranks = LocalRanks()
        else:
            from verl_like.cluster.ray_ranks import RayRanks

            self._ranks = RayRanks(
                platform,
                nodes=nodes,
                per_node=per_node,
                timeout=timeout,
                heartbeat=heartbeat,
                log_prefix=log_prefix,
                default_environment=environment or {},
            )
        try:
            self.run(self._connect(platform.name, per_node))
        except BaseException:
            self.close()
            raise

    async def _connect(self, platform: str, per_node: int) -> None:
        self.addresses = [LOOPBACK] * (self.size // per_node)
        if self._ranks.spans_machines:
            self.addresses = await self.call_ranks(
                "address", dict.fromkeys(range(0, self.size, per_node), ()), "start-up"
            )
        address = self.addresses[0]
        [port] = await self.call_ranks("listen", {0: (address, self.timeout)}, "start-up") if self.size > 1 else [None]
        ranks = {rank: (platform, rank, per_node, self.addresses, port, self.timeout) for rank in range(self.size)}
        await self.call_ranks("join", ranks, "start-up")

    def run(self, work: Coroutine[Any, Any, T], *concurrent: Coroutine[Any, Any, Any]) -> T:
        """Run coroutines concurrently and return the first one's result. An error in any cancels the others."""
        tasks = [self._loop.create_task(each) for each in (work, *concurrent)]
        try:
            return self._loop.run_until_complete(asyncio.gather(*tasks))[0]
        finally:
            for task in tasks:
                task.cancel()

    def set_call_timeout(self, seconds: float) -> None:
        """Change how long a later call to the ranks may take. A process group that exists keeps its own timeout."""
        self.timeout = seconds

    def add_group(self, name: str) -> str:
        """Register a worker group, and return a name for it that is unique in this pool."""
        candidates = chain([name], (f"{name} ({number})" for number in count(2)))
        unique = next(each for each in candidates if each not in self._groups)
        self._groups[unique] = _GroupState()
        return unique

    def remove_group(self, group: str) -> None:
        """Forget a worker group, with its memory and its ownership of the devices."""
        del self._groups[group]
        if self.owns_device(group):
            self._device_owner = None

    def set_recipe(self, group: str, worker: type, arguments: tuple[Any, ...]) -> None:
        """Record how a process that replaces a lost one builds this group's worker."""
        self._groups[group].recipe = worker, arguments

    def replace_lost_workers(self, group: str, replica_size: int, after_regroup: Callable[[], None]) -> None:
        """Make the loss of a worker a RolloutWorkerLost, which `regroup` repairs, and no reason for a restart.

        That is only for a pool with no trainer. This group works in replicas of `replica_size` ranks, and is told by
        `after_regroup` that the ranks have changed.
        """
        self._nodes_per_replica = math.lcm(self._nodes_per_replica or 1, math.ceil(replica_size / self.per_node))
        self._groups[group].after_regroup = after_regroup

    @property
    def replaces_lost_workers(self) -> bool:
        """Whether this pool can lose a worker, and go on."""
        return self._nodes_per_replica is not None

    @property
    def _ray_ranks(self) -> "RayRanks":
        """The launcher of a pool that replaces lost workers, which is never the local one."""
        return cast("RayRanks", self._ranks)

    def mark_lost(self, error: RolloutWorkerLost) -> None:
        """Have every call fail with this error until `regroup`, unless an earlier one already does."""
        self.loss = self.loss or error

    async def regroup(self) -> None:
        """Replace the lost workers' processes, and number the ranks again. The others keep their workers.

        Nodes that Ray has no room for are left out, until `add_returned_nodes`.
        """
        assert self._nodes_per_replica
        self.size = await self._ray_ranks.regroup(self._nodes_per_replica, self.timeout)
        for state in self._groups.values():
            if state.after_regroup:
                state.after_regroup()
        self.loss, self.is_healthy = None, True
        recipes = {name: state.recipe for name, state in self._groups.items() if state.recipe}
        try:
            await self._connect(self.platform.name, self.per_node)
            await self.broadcast("restore_workers", (recipes,), "replacing a worker")
        except BaseException:
            self.mark_lost(RolloutWorkerLost("The replacement of a rollout worker was cut short."))
            raise

    async def add_returned_nodes(self) -> None:
        """Regroup if the workers of a node that was left out have started. The groups' background work stops first."""
        if self.loss or not (self._nodes_per_replica and self._ray_ranks.has_spare_nodes(self._nodes_per_replica)):
            return
        for state in list(self._groups.values()):
            if state.before_release:
                await state.before_release()
        await self.regroup()

    def set_resident_bytes(self, group: str, size: float) -> None:
        """Record the memory that a group keeps on each device while another group owns it."""
        self._groups[group].resident_bytes = size

    def resident_bytes_of_others(self, group: str) -> float:
        """The memory on each device that is not available to this group."""
        return sum(state.resident_bytes for name, state in self._groups.items() if name != group)

    def set_before_release(self, group: str, hook: Callable[[], Awaitable[None]]) -> None:
        """Have `hook` stop a group's background work, such as generation, before the group loses the devices."""
        self._groups[group].before_release = hook

    def owns_device(self, group: str) -> bool:
        """Whether this group is the one that computes on the devices now."""
        return self._device_owner == group

    async def switch_device_owner(self, group: str, is_new: bool = False) -> None:
        """The hybrid engine's context switch: the owner offloads or sleeps, and `group` loads back.

        Every rank releases before any acquires, since one engine may span several devices. A new group has no workers
        yet, and so nothing to load back.
        """
        if self.owns_device(group):
            return
        if self._device_owner and (hook := self._groups[self._device_owner].before_release):
            await hook()
        previous, self._device_owner = self._device_owner, group
        if previous:
            await self._call_workers(previous, "release_device")
        if not is_new:
            await self._call_workers(group, "acquire_device")

    async def _call_workers(self, group: str, method: str) -> None:
        await self.broadcast("call_worker", (group, method, ()), f"{group}.{method}")

    @property
    def bytes_sent(self) -> int:
        """The bytes of pickled arguments that have left the driver for this pool so far."""
        return self._ranks.bytes_sent

    async def call_ranks(self, method: str, arguments: dict[int, tuple[Any, ...]], purpose: str) -> list[Any]:
        """Call a method of `Rank` on some ranks, with each one's own arguments. It costs the driver a call a rank."""
        self._check_not_lost()
        call = self._ranks.call(method, arguments, self.timeout)
        return await self._wait(call, purpose, min(arguments), max(arguments))

    async def broadcast(self, method: str, arguments: tuple[Any, ...], purpose: str) -> list[Any]:
        """Call a method of `Rank` on every rank, with the same arguments."""
        self._check_not_lost()
        return await self._wait(self._ranks.broadcast(method, arguments, self.timeout), purpose, 0, self.size - 1)

    def stage(self, shares: Shares) -> Any:
        """Make shares ready for `scatter`, even while the ranks compute. Dropping the result frees them."""
        return self._ranks.stage(shares)

    async def scatter(
        self, group: str, method: str, arguments: tuple[Any, ...], staged: Any, assignments: DPAssignments
    ) -> PartialColumns:
        """Call a worker's method on every rank, with its share's micro-batches and then the common arguments."""
        call = self._ranks.scatter((group, method, arguments), staged, assignments, self.timeout)
        return await self._wait(call, f"{group}.{method}", 0, self.size - 1)

    async def call_in_background(
        self, group: str, method: str, arguments: tuple[Any, ...], timeout: float | None
    ) -> list[Any]:
        """See `WorkerGroup.call_in_background`. It touches no state of the pool, so any thread's loop may run it."""
        try:
            return await self._ranks.broadcast("await_worker", (group, method, arguments), timeout, in_background=True)
        except CallFailed as failure:
            error = failure.root_cause or TimeoutError(failure.describe_late_ranks(timeout or 0))
        raise error

    def _check_not_lost(self) -> None:
        if self.loss:
            raise RolloutWorkerLost(str(self.loss))

    async def _wait(self, call: Awaitable[T], purpose: str, first_rank: int, last_rank: int) -> T:
        """Await a call on the ranks, and turn its failure into the one error that explains it."""
        timeout = self.timeout
        try:
            with self.spans.span(f"{purpose} on ranks {first_rank} to {last_rank}", purpose):
                return await call
        except CallFailed as failure:
            error = await self._handle_failure(failure, purpose, timeout)
        raise error  # Out here, so that a local worker's error keeps its own cause and context.

    async def _handle_failure(self, failure: CallFailed, purpose: str, timeout: float) -> Exception:
        """Return the error to raise. If it is an OutOfMemory, every rank has by then left the call."""
        error = failure.root_cause or WorkerLost(
            f"{purpose}: {failure.describe_late_ranks(timeout)}. "
            "If the work really takes longer, raise trainer.worker_timeout."
        )
        was_healthy = self.is_healthy
        if failure.is_abandoned or failure.late_ranks or failure.has_lost_rank:
            self.is_healthy = False
        if isinstance(error, WorkerLost) and self.replaces_lost_workers:
            if not self.loss:  # Later failures only echo the first, and `regroup` finds any other loss.
                self._ray_ranks.discard(failure)
            self.mark_lost(error := RolloutWorkerLost(f"The rollout's pool has lost a worker. {error}"))
        elif isinstance(error, OutOfMemory) and self.size > 1:
            self.is_healthy = False
            await stop_pass(self._ranks, error, timeout)
            self.is_healthy = was_healthy
        return error

    def close(self) -> None:
        """End the worker processes."""
        self._ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
