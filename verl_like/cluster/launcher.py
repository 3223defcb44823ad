"""What a pool needs of the launcher of its processes, and the launcher that starts none."""

from collections.abc import Mapping
from typing import Any, Protocol

from verl_like.cluster.rank import Rank
from verl_like.cluster.replies import await_rank, gather_results
from verl_like.cluster.shares import DPAssignments, PartialColumns, Shares


class Ranks(Protocol):
    """The launcher of a pool's rank processes: Ray actors, or the calling process.

    A call on which any rank fails, or misses the timeout, raises CallFailed.
    """

    spans_machines: bool  # Whether the cluster does, even if this pool does not.
    bytes_sent: int  # Of the pickled arguments that have left this process.

    async def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]], timeout: float) -> list[Any]:
        """Call a method of `Rank` on some ranks, each directly and with its own arguments."""

    async def broadcast(
        self, method: str, arguments: tuple[Any, ...], timeout: float | None, in_background: bool = False
    ) -> list[Any]:
        """Call a method of `Rank` on every rank. A call in the background runs even while the ranks compute."""

    def stage(self, shares: Shares) -> Any:
        """Make shares ready for `scatter`, without calling a rank."""

    async def scatter(
        self, arguments: tuple[Any, ...], staged: Any, assignments: DPAssignments, timeout: float
    ) -> PartialColumns:
        """Call `Rank.call_worker_on_share` on every rank, and join the output ranks' results."""

    def close(self) -> None:
        """Close the workers and end their processes."""


class LocalRanks:
    """A single rank inside the calling process, for `trainer.launcher=local`."""

    spans_machines = False
    bytes_sent = 0

    def __init__(self) -> None:
        self._rank = Rank()

    async def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]], timeout: float) -> list[Any]:
        return await self.broadcast(method, arguments[0], timeout)

    async def broadcast(
        self, method: str, arguments: tuple[Any, ...], timeout: float | None, in_background: bool = False
    ) -> list[Any]:
        async def run() -> Any:  # A task that is cancelled before it starts must leave no coroutine unawaited.
            return await await_rank(0, getattr(self._rank, method)(*arguments), timeout)

        return await gather_results([run()])

    def stage(self, shares: Shares) -> Shares:
        return shares

    async def scatter(
        self, arguments: tuple[Any, ...], staged: Shares, assignments: DPAssignments, timeout: float
    ) -> PartialColumns:
        return (await self.broadcast("call_worker_on_share", (*arguments, staged), timeout))[0]

    def close(self) -> None:
        self._rank.close()
