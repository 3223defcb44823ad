"""Running the reward function in processes of its own, so that it overlaps generation and can be timed out."""

import asyncio
import threading
from typing import Any

from verl_like.chat.messages import Messages
from verl_like.data.rows import Row
from verl_like.rewards.deadline import DeadlineExceeded, deadline
from verl_like.rewards.function import RewardFunction, Score
from verl_like.rpc import clock
from verl_like.rpc.children import ChildFailed, ChildLost, ChildProcess
from verl_like.tracking.recoveries import Recoveries

_MAX_ASYNC_CALLS = 256


class RewardPool:
    """A pool of processes that run the reward function.

    An async function, or any function if there are no processes, runs on the controller's event loop instead.
    """

    def __init__(
        self, function: RewardFunction, processes: int, timeout: float, recoveries: Recoveries | None = None
    ) -> None:
        self._function = function
        self._timeout = timeout
        self._recoveries = recoveries or Recoveries()
        if threading.current_thread() is not threading.main_thread():  # No other thread can be interrupted.
            processes = max(processes, 1)
        self._processes = [] if function.is_async else [_RewardProcess(function) for _ in range(processes)]
        self._idle = list(self._processes)
        self._slots = asyncio.Semaphore(len(self._processes) or _MAX_ASYNC_CALLS)

    async def score(self, row: Row, response: str, messages: Messages | None = None) -> Score:
        """Score one response.

        A timeout or an error gives a failed score. If the process dies, it is tried once more.
        """
        arguments = self._function.build_arguments(row, response, messages)
        async with self._slots:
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
                    self._recoveries.record("reward_restarts", "A reward process died.", "Another scores its sample")
                    return await process.call(arguments, self._timeout)
                finally:
                    self._idle.append(process)
            except (TimeoutError, DeadlineExceeded):
                if self._processes:
                    self._recoveries.record(
                        "reward_restarts", "A reward process missed its deadline.", "It is replaced"
                    )
                return Score(failure=f"no result within reward.timeout={self._timeout:g} s")
            except ChildLost:
                return Score(failure="the reward process died")
            except ChildFailed as error:
                return Score(failure=str(error))

    def close(self) -> None:
        """Stop the processes."""
        for process in self._processes:
            process.stop()


class _RewardProcess:
    """One process of the pool. It is started on first use, and again after it dies or is stopped."""

    def __init__(self, function: RewardFunction) -> None:
        self._function = function
        self._child: ChildProcess | None = None

    async def call(self, arguments: dict[str, Any], timeout: float) -> Score:
        try:
            if self._child is None:
                self._child = ChildProcess(f"{__package__}.process")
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
