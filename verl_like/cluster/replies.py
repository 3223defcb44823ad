"""Waiting for several ranks' results. The driver does so, and so does each relay for the ranks behind it."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from verl_like.errors import OutOfMemory, WorkerLost

T = TypeVar("T")

_ROOT_CAUSE_WAIT_SECONDS = 2


@dataclass(eq=False)
class CallFailed(Exception):
    """What became of a call on which some ranks gave no result."""

    errors: dict[int, Exception] = field(default_factory=dict)  # By rank.
    late_ranks: list[int] = field(default_factory=list)  # Those that missed the deadline.
    is_abandoned: bool = False  # Whether the wait ended while other ranks were still in the call.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.errors, self.late_ranks, self.is_abandoned)

    @property
    def has_lost_rank(self) -> bool:
        """Whether a rank is dead, silent or cut off from its peers."""
        return any(isinstance(error, WorkerLost) for error in self.errors.values())

    @property
    def is_conclusive(self) -> bool:
        """Whether the other ranks' answers could explain no more. A relay that has abandoned a call has had them."""
        is_out_of_memory = any(isinstance(error, OutOfMemory) for error in self.errors.values())
        return self.has_lost_rank or is_out_of_memory or self.is_abandoned

    @property
    def root_cause(self) -> Exception | None:
        """The error that explains the others, or None if ranks were only late."""
        errors = [self.errors[rank] for rank in sorted(self.errors)]
        # A WorkerLost with a cause is a broken connection, which only echoes a peer's death.
        lost = sorted((error for error in errors if isinstance(error, WorkerLost)), key=lambda error: bool(error.cause))
        return next(iter(lost or errors), None)

    def describe_late_ranks(self, timeout: float) -> str:
        """Say which ranks missed the deadline."""
        return f"no answer from rank {', '.join(map(str, sorted(self.late_ranks)))} within {timeout:g} s"


async def await_rank(rank: int, call: Awaitable[T], timeout: float | None) -> T:
    """Await a call on one rank. Any failure, or the end of the timeout, raises CallFailed."""
    try:
        async with asyncio.timeout(timeout) as deadline:
            return await call
    except CallFailed:  # The rank is a relay, and reports on those behind it.
        raise
    except Exception as error:
        raise (CallFailed(late_ranks=[rank]) if deadline.expired() else CallFailed({rank: error})) from None


async def gather_results(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Await calls that were wrapped in `await_rank`, and raise one CallFailed for all that fail.

    The first failure ends the wait, since the other ranks may be stuck in a collective.
    """
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        _, waiting = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        if (failure := _merge_failures(tasks)) and waiting and not failure.is_conclusive:
            # A rank's death first shows as its peers' broken connections, and a relay's deadline is a little later.
            _, waiting = await asyncio.wait(waiting, timeout=_ROOT_CAUSE_WAIT_SECONDS)
            failure = _merge_failures(tasks)
        if failure:
            failure.is_abandoned |= bool(waiting)
            raise failure
        return [task.result() for task in tasks]
    finally:
        for task in tasks:
            task.cancel()


def _merge_failures(tasks: Sequence[asyncio.Future[Any]]) -> CallFailed | None:
    failures = [error for task in tasks if task.done() and isinstance(error := task.exception(), CallFailed)]
    if not failures:
        return None
    return CallFailed(
        errors={rank: error for failure in failures for rank, error in failure.errors.items()},
        late_ranks=[rank for failure in failures for rank in failure.late_ranks],
        is_abandoned=any(failure.is_abandoned for failure in failures),
    )
