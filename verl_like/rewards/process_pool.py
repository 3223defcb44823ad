"""The reward processes, and how calls of reward functions are dealt out to them."""

import asyncio
import os
import pickle
from collections import deque
from dataclasses import dataclass
from io import FileIO
from typing import Any

from verl_like.config.sections.rewards import CustomRewardConfig, RewardConfig
from verl_like.rewards.process import BATCH_SECONDS
from verl_like.rewards.score import Score
from verl_like.rpc import clock
from verl_like.rpc.children import ChildLost, ChildProcess
from verl_like.tracking.recoveries import Recoveries

_MAX_BATCH_SIZE = 512


@dataclass(slots=True)
class _Call:
    """One call of a reward function, which is named by its index in the config."""

    function_index: int
    inputs: bytes  # Pickled alone, so that a function that changes its arguments changes no other call's.
    timeout: float
    result: asyncio.Future[list[Score]]
    has_lost_a_process: bool = False

    def finish(self, outcome: list[Score] | Exception) -> None:
        if self.result.done():
            return
        if isinstance(outcome, Exception):
            self.result.set_exception(outcome)
        else:
            self.result.set_result(outcome)


class RewardProcessPool:
    """Runs calls of reward functions in processes, each of which starts at its first use.

    A round trip costs the driver more than a quick function takes, so waiting calls travel in batches. A process
    returns what it has after `BATCH_SECONDS`, and the batch size follows that, so a slow function gets one call at a
    time in every process.
    """

    def __init__(
        self, config: CustomRewardConfig, code_config: RewardConfig, size: int, recoveries: Recoveries
    ) -> None:
        self._processes = [_RewardProcess(config, code_config) for _ in range(size)]
        self._recoveries = recoveries
        self._queue = deque[_Call]()
        self._batch_size = 1

    def submit(
        self, function_index: int, inputs: Any, timeout: float, group: int | None
    ) -> asyncio.Future[list[Score]]:
        """Queue a call, for any process or for the one that the number of a `group` chooses.

        The future raises TimeoutError, the function's error, or ChildLost once the call has ended two processes.
        """
        call = _Call(function_index, pickle.dumps(inputs), timeout, asyncio.get_running_loop().create_future())
        if group is None:
            self._queue.append(call)
            if len(self._queue) == 1:
                self._wake_one()
        else:
            process = self._processes[group % len(self._processes)]
            process.own_calls.append(call)
            self._wake(process)
        return call.result

    def _wake_one(self) -> None:
        # The first that is idle, so a quick function keeps few processes alive.
        if idle := next((process for process in self._processes if not process.task), None):
            self._wake(idle)

    def _wake(self, process: "_RewardProcess") -> None:
        process.task = process.task or asyncio.create_task(self._drain(process))

    async def _drain(self, process: "_RewardProcess") -> None:
        try:
            while queue := process.own_calls or self._queue:
                size = min(len(queue), self._batch_size) if queue is self._queue else 1
                calls = [call for _ in range(size) if not (call := queue.popleft()).result.done()]
                if self._queue:
                    self._wake_one()
                if calls:
                    queue.extendleft(reversed(await self._run_batch(process, calls)))
        finally:
            process.task = None

    async def _run_batch(self, process: "_RewardProcess", calls: list[_Call]) -> list[_Call]:
        """Make the calls, and return those that are still to be made."""
        try:
            outcomes = await process.run(calls)
        except (TimeoutError, ChildLost) as error:
            culprit, self._batch_size = calls[process.read_position()], 1
            if isinstance(error, ChildLost) and not culprit.has_lost_a_process:
                self._recoveries.record("reward_restarts", "A reward process died.", "Another scores its sample")
                culprit.has_lost_a_process = True
            else:
                culprit.finish(error)
            return calls
        except Exception as error:  # The functions cannot be loaded.
            outcomes = [error] * len(calls)
        for call, outcome in zip(calls, outcomes, strict=False):
            call.finish(outcome)
        if len(outcomes) < len(calls) or process.was_slow:
            self._batch_size = len(outcomes)
        elif len(calls) >= self._batch_size:
            self._batch_size = min(2 * len(calls), _MAX_BATCH_SIZE)
        return calls[len(outcomes) :]

    def close(self) -> None:
        """Stop the processes."""
        for process in self._processes:
            process.close()


class _RewardProcess:
    """One process of the pool. It is started on first use, and again after it dies or is stopped."""

    def __init__(self, config: CustomRewardConfig, code_config: RewardConfig) -> None:
        self.own_calls = deque[_Call]()  # Those that no other process may take.
        self.task: asyncio.Task[None] | None = None  # It feeds the process while any call waits.
        self.was_slow = False  # Whether the last batch used up `BATCH_SECONDS`.
        self._configs = config, code_config
        self._child: ChildProcess | None = None
        # It carries a byte for each call that is begun. With a file, a full disk would end the run.
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        self._progress, self._progress_for_child = FileIO(reading), FileIO(writing, "w")

    async def run(self, calls: list[_Call]) -> list[list[Score] | Exception]:
        """Return the scores or the error of the first call, and of as many more as begin within `BATCH_SECONDS`."""
        descriptor = self._progress_for_child.fileno()
        self._progress.readall()  # The last batch's bytes.
        try:
            if self._child is None:
                self._child = ChildProcess(f"{__package__}.process", pass_fds=[descriptor])
                await self._child.start(*self._configs, descriptor)
            async with clock.timeout(max(call.timeout for call in calls) + BATCH_SECONDS):
                requests = [(call.function_index, call.inputs) for call in calls]
                outcomes, self.was_slow = await self._child.call("score", requests)
        except BaseException:
            self._stop()
            raise
        return outcomes

    def read_position(self) -> int:
        """Read which call of its batch the process had begun, when it hung or died."""
        return max(len(self._progress.readall() or b"") - 1, 0)

    def _stop(self) -> None:
        if self._child is not None:
            self._child.stop()
            self._child = None

    def close(self) -> None:
        if self.task and not self.task.get_loop().is_closed():
            self.task.cancel()
        self._stop()
        self._progress.close()
        self._progress_for_child.close()
