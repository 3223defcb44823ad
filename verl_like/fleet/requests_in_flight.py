"""The requests that a rollout worker is running, and when their results go back to the controller."""

import asyncio
from array import array
from collections import Counter
from collections.abc import Collection, Coroutine, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from verl_like.errors import UserError, WorkerError
from verl_like.rollout.requests import Generation

# How long a result may wait for others: this share of the time that it took, up to a limit.
_HOLD_SHARE, _MAX_HOLD_SECONDS = 0.1, 1.0


@dataclass(frozen=True)
class _Request:
    task: asyncio.Task[Generation]
    group: Hashable | None  # Of those that are of no use until all have ended. None if a later turn waits for this one.
    started_at: float


class RequestsInFlight:
    """Runs requests, and gathers their results into few replies, since each reply costs the controller a call.

    An episode's only turn is held until its group has ended, and then briefly for other groups. Any other turn goes
    back at once, unless more requests are running than `max_num_seqs`. Nothing is held on an idle engine.
    """

    def __init__(self, max_num_seqs: int) -> None:
        self._max_num_seqs = max_num_seqs
        self._running: dict[int, _Request] = {}
        self._running_by_group = Counter[Hashable]()
        self._ended: dict[int, _Request] = {}
        self._is_due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def start(self, number: int, work: Coroutine[Any, Any, Generation], group: Hashable | None) -> None:
        """Start a request."""
        loop = asyncio.get_running_loop()
        request = self._running[number] = _Request(loop.create_task(work), group, loop.time())
        self._running_by_group[group] += 1
        request.task.add_done_callback(partial(self._on_end, number, request))

    def cancel(self, numbers: Collection[int]) -> None:
        """End requests that nobody awaits any more."""
        for number in numbers:
            self._ended.pop(number, None)
            if request := self._running.get(number):
                request.task.cancel()
            self._is_due.set()  # The controller may now have no reason to wait.

    async def wait_until_ended(self) -> None:
        """Wait until no request runs, and end any `collect` that is waiting."""
        await asyncio.gather(*(request.task for request in self._running.values()), return_exceptions=True)
        self._is_due.set()

    async def collect(self) -> dict[int, Generation | Exception]:
        """Wait until a reply is due, and return every result so far. A request that is refused harms no other."""
        await self._is_due.wait()
        self._is_due.clear()
        if self._timer:
            self._timer.cancel()
        ended, self._ended, self._timer = self._ended, {}, None
        return {number: _read_outcome(request) for number, request in ended.items()}

    def _on_end(self, number: int, request: _Request, task: asyncio.Task[Generation]) -> None:
        del self._running[number]
        self._running_by_group[request.group] -= 1
        if is_last_of_group := not self._running_by_group[request.group]:
            del self._running_by_group[request.group]
        if not task.cancelled():
            self._ended[number] = request
        has_failed = not task.cancelled() and task.exception()
        num_running = len(self._running)
        is_next_turn_due = request.group is None and num_running <= self._max_num_seqs
        has_new_room = num_running < self._max_num_seqs < num_running + len(self._ended)  # The router may have more.
        if has_failed or not num_running or is_next_turn_due or has_new_room:
            self._is_due.set()
        elif is_last_of_group or request.group is None:
            self._hold(request)

    def _hold(self, request: _Request) -> None:
        loop = asyncio.get_running_loop()
        due_at = loop.time() + min(_HOLD_SHARE * (loop.time() - request.started_at), _MAX_HOLD_SECONDS)
        if self._timer and self._timer.when() <= due_at:
            return
        if self._timer:
            self._timer.cancel()
        self._timer = loop.call_at(due_at, self._is_due.set)


def _read_outcome(request: _Request) -> Generation | Exception:
    if isinstance(error := request.task.exception(), UserError | WorkerError):
        return error
    generation = request.task.result()
    if request.group is None:
        return generation
    # It goes straight into a Batch. As buffers, the controller builds no object for each token.
    return replace(generation, token_ids=array("q", generation.token_ids), log_probs=array("d", generation.log_probs))
