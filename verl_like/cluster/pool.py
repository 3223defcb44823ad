"""A set of devices, each with one process that the pool's roles share."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, Protocol, Self, TypeVar

from verl_like.cluster.rank import Host
from verl_like.errors import WorkerLost
from verl_like.platforms import Platform
from verl_like.platforms.network import LOOPBACK
from verl_like.tracking.trace import Spans

T = TypeVar("T")

_SECONDS_FOR_A_CAUSE = 2


class Hosts(Protocol):
    """Where a pool's hosts live."""

    spans_machines: bool  # Whether the cluster does, even if this pool does not.

    async def call(self, rank: int, method: str, arguments: tuple[Any, ...]) -> Any: ...

    def peek(self, worker: str, method: str) -> list[Any]:
        """Call a quick method on every rank, from any thread, whatever the ranks are doing."""

    def close(self) -> None: ...


class _LocalHost:
    spans_machines = False

    def __init__(self) -> None:
        self._host = Host()

    async def call(self, rank: int, method: str, arguments: tuple[Any, ...]) -> Any:
        return await getattr(self._host, method)(*arguments)

    def peek(self, worker: str, method: str) -> list[Any]:
        return [self._host.peek(worker, method)]

    def close(self) -> None:
        self._host.close()


class Pool:
    """The controller has one thread. It waits by running `loop`, so episodes and scoring go on while it does."""

    def __init__(
        self,
        platform: Platform,
        loop: asyncio.AbstractEventLoop,
        per_node: int = 1,
        nodes: int = 1,
        launcher: str = "ray",
        timeout: float = 3600.0,
        heartbeat: float = 60.0,
        logs: str | None = None,  # Each rank's file has this path, and then its number.
        environment: Mapping[str, str] | None = None,  # That Ray's workers start with, beside the platform's.
    ) -> None:
        self.platform, self.size, self._loop, self.timeout = platform, nodes * per_node, loop, timeout
        self.holder: str | None = None  # The group whose turn it is on the devices.
        self.groups: set[str] = set()
        self.resident: dict[str, float] = {}  # The bytes that each group keeps on a device during another's turn.
        self.spans = Spans()
        self.is_healthy = True  # Until an error leaves a rank in the middle of a call, perhaps in a collective.
        self.before_leaving: dict[str, Callable[[], Awaitable[None]]] = {}  # For a group that works on its own.
        self.per_node, self.addresses = per_node, [LOOPBACK] * nodes  # Ranks are numbered node by node.
        self._hosts: Hosts
        if launcher == "local":
            self._hosts = _LocalHost()
        else:
            from verl_like.cluster.ray_ranks import RayHosts

            self._hosts = RayHosts(platform, nodes, per_node, timeout, heartbeat, logs, environment or {})
        try:
            self.run(self._connect(platform.name, per_node))
        except BaseException:
            self.close()
            raise
        self.peek = self._hosts.peek

    async def _connect(self, platform: str, per_node: int) -> None:
        if self._hosts.spans_machines:
            self.addresses = await self.call("address", dict.fromkeys(range(0, self.size, per_node), ()), "start-up")
        address = self.addresses[0]
        [port] = await self.call("listen", {0: (address, self.timeout)}, "start-up") if self.size > 1 else [None]
        ranks = {rank: (platform, rank, per_node, self.addresses, port, self.timeout) for rank in range(self.size)}
        await self.call("join", ranks, "start-up")

    def run(self, work: Coroutine[Any, Any, T], *beside: Coroutine[Any, Any, Any]) -> T:
        """The first one's result. An error in any ends the wait for all."""
        tasks = [self._loop.create_task(each) for each in (work, *beside)]
        try:
            return self._loop.run_until_complete(asyncio.gather(*tasks))[0]
        finally:
            for task in tasks:
                task.cancel()

    async def pass_device(self, group: str, is_new: bool = False) -> None:
        """Every rank lets go before any takes hold, since one engine may span several of the devices."""
        if group != self.holder:
            if self.holder in self.before_leaving:
                await self.before_leaving[self.holder]()
            previous, self.holder = self.holder, group
            for name, hook in ((previous, "release_device"), (None if is_new else group, "acquire_device")):
                if name:
                    await self.call("call", dict.fromkeys(range(self.size), (name, hook, ())), f"{name}.{hook}")

    async def call(self, method: str, arguments: dict[int, tuple[Any, ...]], purpose: str) -> list[Any]:
        """Call hosts by rank. The first error ends the wait, since the other ranks may be stuck in a collective."""
        calls = {rank: asyncio.ensure_future(self._hosts.call(rank, method, args)) for rank, args in arguments.items()}
        try:
            with self.spans.span(f"{purpose} on ranks {min(calls)} to {max(calls)}", purpose):
                waited = calls.values()
                done, late = await asyncio.wait(waited, timeout=self.timeout, return_when=asyncio.FIRST_EXCEPTION)
            errors = [error for call in calls.values() if call in done and (error := call.exception())]
            if errors and late and not isinstance(errors[0], WorkerLost):
                # A rank's death first shows as its peers' broken connections.
                done |= (await asyncio.wait(late, timeout=_SECONDS_FOR_A_CAUSE))[0]
                errors += [error for call in calls.values() if call in done and (error := call.exception())]
            if len(done) < len(calls) or any(isinstance(error, WorkerLost) for error in errors):
                self.is_healthy = False
            if errors:
                raise next((error for error in errors if isinstance(error, WorkerLost)), errors[0])
            if late:
                ranks = ", ".join(str(rank) for rank, call in calls.items() if call in late)
                raise WorkerLost(
                    f"{purpose}: no answer from rank {ranks} within {self.timeout:g} s. "
                    "If the work really takes longer, raise trainer.worker_timeout."
                )
            return [call.result() for call in calls.values()]
        finally:
            for call in calls.values():
                call.cancel()

    def close(self) -> None:
        self._hosts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
