"""Many ranks, called like one object."""

from collections.abc import Callable
from itertools import chain, count
from typing import Any

from verl_like.cluster.pool import Pool
from verl_like.cluster.rank import Colocated
from verl_like.errors import UserError


class WorkerGroup:
    """Builds `worker(platform, *arguments)` on each rank of a pool. Its decorated methods become the group's.

    Another group of the same pool can be an argument: each rank then gets its own worker of that group. Workers that
    define `acquire_device` and `release_device` take turns on the pool's devices; any call makes it their turn.
    """

    def __init__(self, pool: Pool, name: str, worker: type, *arguments: Any) -> None:
        names = chain([name], (f"{name} ({number})" for number in count(2)))
        pool.groups.add(name := next(each for each in names if each not in pool.groups))
        self.pool, self.name, self._worker = pool, name, worker
        self._takes_turns = hasattr(worker, "release_device")
        if self._takes_turns:
            pool.run(pool.pass_device(name, is_new=True))
        everyone = dict.fromkeys(range(pool.size), (name, worker, arguments))
        try:
            pool.run(pool.call("create", everyone, f"loading the {name}"))
        except BaseException:
            pool.holder = None if self._takes_turns else pool.holder
            raise

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if not hasattr(getattr(self._worker, method, None), "scatter"):
            raise AttributeError(f"{self._worker.__name__}.{method} is not a method with a dispatch decorator")
        return lambda *arguments: self.pool.run(self.call(method, *arguments))

    async def call(self, method: str, *arguments: Any) -> Any:
        """A decorated method, without blocking other pools."""
        by_rank, join = getattr(self._worker, method).scatter(self.pool.size, arguments)
        return join(await self._call(method, dict(enumerate(by_rank))))

    async def on_rank(self, rank: int, method: str, *arguments: Any) -> Any:
        """Call one rank without blocking the others."""
        return (await self._call(method, {rank: arguments}))[0]

    def peek(self, method: str) -> list[Any]:
        """A quick method that does not touch the device. Any thread may ask, even while the ranks are busy."""
        return self.pool.peek(self.name, method)

    def dissolve(self) -> None:
        """Free its workers, while the pool goes on."""
        pool = self.pool
        pool.holder = None if pool.holder == self.name else pool.holder
        pool.run(pool.call("remove", dict.fromkeys(range(pool.size), (self.name,)), f"removing the {self.name}"))
        pool.groups.discard(self.name)
        pool.resident.pop(self.name, None)

    async def take_device(self) -> None:
        if self._takes_turns:
            await self.pool.pass_device(self.name)

    async def _call(self, method: str, by_rank: dict[int, tuple[Any, ...]]) -> list[Any]:
        calls = {rank: (self.name, method, tuple(map(self._sendable, values))) for rank, values in by_rank.items()}
        await self.take_device()
        return await self.pool.call("call", calls, f"{self.name}.{method}")

    def _sendable(self, value: Any) -> Any:
        if not isinstance(value, WorkerGroup):
            return value
        if value.pool is not self.pool:
            raise UserError(f"The {self.name} can take weights from the {value.name} only if they share a pool.")
        return Colocated(value.name)
