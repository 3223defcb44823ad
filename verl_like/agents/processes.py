"""The worker processes that run users' code for an environment or a program, and the retries when one is lost."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from verl_like.agents.conversation import Conversation
from verl_like.agents.user_code import kill_descendants
from verl_like.rpc import clock
from verl_like.rpc.children import ChildFailed, ChildLost, ChildProcess
from verl_like.tracking.recoveries import Recoveries

_NUM_SHARED_ATTEMPTS = 2
_MIN_SPARES = 4
_PING_SECONDS = 5

Attempt = Callable[["Worker"], Awaitable[None]]


class WorkerPool:
    """Processes that each serve many episodes at once. They start on first use.

    `owner` says in messages whose they are, as in "the environment maze". `spawn` starts one that prints to `log`, and
    its `load` method is then called with `load_arguments`.
    """

    def __init__(
        self,
        owner: str,
        spawn: Callable[[Path], ChildProcess],
        load_arguments: Sequence[Any],
        *,
        num_workers: int,
        log: Path,
        recoveries: Recoveries,
    ) -> None:
        self._owner, self._log = owner, log
        self._spawn, self._load_arguments = spawn, load_arguments
        self._recoveries = recoveries
        self._shared = [_Slot() for _ in range(num_workers)]
        self._spares = asyncio.LifoQueue[_Slot]()  # Each runs one episode at a time.
        for _ in range(max(num_workers, _MIN_SPARES)):
            self._spares.put_nowait(_Slot())
        self._workers: set[Worker] = set()

    async def run_episode(self, conversation: Conversation, attempt: Attempt) -> None:
        """Run an episode in the least busy process. `attempt` raises ChildFailed for an error of the user's code.

        If the process is lost, the episode runs again. Its third attempt is alone in a spare process, so an episode
        that kills its process cannot make the others fail.
        """
        for _ in range(_NUM_SHARED_ATTEMPTS):
            if await self._try_episode(conversation, attempt, min(self._shared, key=lambda slot: slot.num_episodes)):
                return
        spare = await self._spares.get()
        try:
            if not await self._try_episode(conversation, attempt, spare):
                conversation.fail(conversation.failure or f"the process of {self._owner} died; see {self._log}")
        finally:
            self._spares.put_nowait(spare)

    def close(self) -> None:
        """Stop the processes."""
        for worker in self._workers:
            worker.stop()

    async def _try_episode(self, conversation: Conversation, attempt: Attempt, slot: "_Slot") -> bool:
        """Run the episode from its start. Returns False if the process was lost."""
        conversation.restart()
        try:
            async with self._borrow_worker(slot, conversation) as worker:
                await attempt(worker)
        except ChildLost:  # Another episode may have killed the process.
            return False
        except ChildFailed as error:
            conversation.fail(f"{error}\nin {self._owner}")
        return True

    @asynccontextmanager
    async def _borrow_worker(self, slot: "_Slot", conversation: Conversation) -> AsyncIterator["Worker"]:
        """Lend the slot's process, which is first started if the slot has none that takes episodes."""
        slot.num_episodes += 1
        try:
            with conversation.time_budget.pause():
                async with slot.start_lock:
                    if not (slot.worker and slot.worker.child.is_running) or slot.worker.is_retired:
                        slot.worker = await self._start_worker()
            worker = slot.worker
            worker.num_episodes += 1
            try:
                yield worker
            finally:
                worker.num_episodes -= 1
                if not worker.num_episodes and (worker.is_retired or not worker.child.is_running):
                    worker.stop()
                    self._workers.discard(worker)
        finally:
            slot.num_episodes -= 1

    async def _start_worker(self) -> "Worker":
        self._log_event("starting")
        worker = Worker(self._spawn(self._log), self._report_loss)
        try:
            await worker.child.start(*self._load_arguments, on_loss=lambda: worker.stop_as_lost("died"))
        except BaseException:
            worker.stop()
            raise
        self._workers.add(worker)
        return worker

    def _report_loss(self, cause: str) -> None:
        self._log_event(cause)
        description = f"A process of {self._owner} {cause}; see {self._log}."
        self._recoveries.record(
            "environment_restarts", description, "It is replaced, and its episodes are played again"
        )

    def _log_event(self, event: str) -> None:
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError), self._log.open("a") as log:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), f"A process of {self._owner}: {event}", file=log)


class Worker:
    """One process. Its loss is reported once, however many episodes notice it."""

    def __init__(self, child: ChildProcess, report_loss: Callable[[str], None]) -> None:
        self.child, self._report_loss = child, report_loss
        self.num_episodes = 0
        self.is_retired = False  # It then takes no new episode, and is stopped when its last one ends.

    async def retire(self) -> None:
        """Give the process up after an episode that did not end, since a thread cannot be interrupted.

        Raises ChildLost if its event loop is blocked: another episode may have held this one up.
        """
        self.is_retired = True
        try:
            async with clock.timeout(_PING_SECONDS):
                await self.child.call("ping")
        except TimeoutError:
            self.stop_as_lost("was blocked by an async function that does not await")
            raise ChildLost from None

    def stop(self) -> None:
        """Kill the process, and whatever it has started."""
        if self.child.is_running:
            kill_descendants(self.child.pid)
        self.child.stop()

    def stop_as_lost(self, cause: str) -> None:
        """Kill the process, so that its episodes run again in another."""
        if self.child.is_running:
            self._report_loss(cause)
            self.stop()


class _Slot:
    """One place in the pool, which one process after another fills."""

    def __init__(self) -> None:
        self.worker: Worker | None = None
        self.num_episodes = 0
        self.start_lock = asyncio.Lock()
