"""Where the reward function runs: in processes of its own, so that it overlaps generation and can be stopped."""

import asyncio
import threading
from typing import Any

from verl_like.chat.template import Messages
from verl_like.data.rows import Row
from verl_like.rewards.deadline import Overdue, deadline
from verl_like.rewards.function import RewardFunction, Score
from verl_like.rpc import clock
from verl_like.rpc.children import Child, ChildFailed, ChildLost
from verl_like.tracking.recoveries import Recoveries

_ASYNC_CALLS_AT_ONCE = 256


class RewardPool:
    """An async function, or any with no processes, runs on the controller's event loop."""

    def __init__(
        self, function: RewardFunction, processes: int, timeout: float, recoveries: Recoveries | None = None
    ) -> None:
        self._function, self._timeout, self._recoveries = function, timeout, recoveries or Recoveries()
        if threading.current_thread() is not threading.main_thread():  # No other thread can be interrupted.
            processes = max(processes, 1)
        self._processes = [] if function.is_async else [_Process(function) for _ in range(processes)]
        self._idle = list(self._processes)
        self._turns = asyncio.Semaphore(len(self._processes) or _ASYNC_CALLS_AT_ONCE)

    async def score(self, row: Row, text: str, messages: Messages | None = None) -> Score:
        arguments = self._function.arguments(row, text, messages)
        async with self._turns:
            try:
                if self._function.is_async:
                    async with clock.timeout(self._timeout):
                        return await self._function.call_async(arguments)
                if not self._processes:
                    with deadline(self._timeout):
                        return self._function(arguments)
                # The last one used is taken first, so a quick function keeps few processes alive.
                process = self._idle.pop()
                try:
                    return await process.call(arguments, self._timeout)
                except ChildLost:
                    self._recoveries.note("reward_restarts", "A reward process died.", "Another scores its sample")
                    return await process.call(arguments, self._timeout)
                finally:
                    self._idle.append(process)
            except (TimeoutError, Overdue):
                if self._processes:
                    self._recoveries.note("reward_restarts", "A reward process missed its deadline.", "It is replaced")
                return Score(failure=f"no result within reward.timeout={self._timeout:g} s")
            except ChildLost:
                return Score(failure="the reward process died")
            except ChildFailed as error:
                return Score(failure=str(error))

    def close(self) -> None:
        for process in self._processes:
            process.stop()


class _Process:
    """Started on first use, and again after it dies or is stopped."""

    def __init__(self, function: RewardFunction) -> None:
        self._function = function
        self._child: Child | None = None

    async def call(self, arguments: dict[str, Any], timeout: float) -> Score:
        try:
            if self._child is None:
                self._child = Child(f"{__package__}.process")
                await self._child.start(self._function.config)
            async with clock.timeout(timeout):
                return await self._child.call("score", arguments)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        if self._child is not None:
            self._child.stop()
            self._child = None
