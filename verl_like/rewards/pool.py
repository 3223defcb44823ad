"""Running reward functions in processes of their own, so that they overlap generation and can be timed out."""

import asyncio
import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from verl_like.compat.asyncio import suspend_running_loop
from verl_like.config.sections.rewards import CustomRewardConfig, RewardConfig
from verl_like.errors import describe_error
from verl_like.rewards.code.scorer import CODE_SOURCES, CodeScorer
from verl_like.rewards.deadline import DeadlineExceeded, deadline
from verl_like.rewards.function import Inputs, RewardFunction, SampleFunction
from verl_like.rewards.process_pool import RewardProcessPool
from verl_like.rewards.score import Score
from verl_like.rpc import clock
from verl_like.rpc.children import ChildFailed, ChildLost
from verl_like.tracking.recoveries import Recoveries

_MAX_ASYNC_CALLS = 256


class RewardPool:
    """A pool of processes that run the reward functions of `config`. `timeout` is for each sample of a call.

    An async function, a program's own object, or any function if there are no processes, runs on the controller's event
    loop instead. The built-in scorer hands code straight to `code`, whose sandbox has its own processes and limits.
    """

    def __init__(
        self,
        config: CustomRewardConfig,
        processes: int,
        timeout: float,
        recoveries: Recoveries | None = None,
        code: CodeScorer | None = None,
    ) -> None:
        self._code = code or CodeScorer(RewardConfig(timeout=timeout))
        self._code.make_default()
        self._timeout = timeout
        self._recoveries = recoveries or Recoveries()
        if threading.current_thread() is not threading.main_thread():  # No other thread can be woken from a wait.
            processes = max(processes, 1)
        self._processes = None
        if processes:
            self._processes = RewardProcessPool(config, self._code.config, processes, self._recoveries)
        self._async_slots = asyncio.Semaphore(_MAX_ASYNC_CALLS)
        self._spare_loop: asyncio.AbstractEventLoop | None = None

    async def score(self, function: RewardFunction[Inputs], inputs: Inputs, group: int | None = None) -> list[Score]:
        """Call a function, and return a score for each sample of the call.

        A timeout or an error gives failed scores. If the process dies, it is tried once more. With the number of a
        `group`, that chooses the process, so that what a function has seen before does not depend on timing.
        """
        if _is_built_in_code(function, inputs):
            return [await self._score_code(inputs)]
        count = function.count_samples(inputs)
        in_process = False
        try:
            if self._processes and function.index is not None and not function.is_async:
                in_process = True
                return await self._processes.submit(function.index, inputs, count * self._timeout, group)
            with self._code.activate():
                return await self._call_in_driver(function, inputs, count * self._timeout)
        except (TimeoutError, DeadlineExceeded):
            if in_process:
                self._recoveries.record("reward_restarts", "A reward process missed its deadline.", "It is replaced")
            each = f" for each of {count} samples" if count > 1 else ""
            return function.fail(
                inputs, f"{function.name} gave no result within reward.timeout={self._timeout:g} s{each}"
            )
        except ChildLost:
            return function.fail(inputs, "the reward process died")
        except ChildFailed as error:
            return function.fail(inputs, str(error))

    async def _score_code(self, inputs: Any) -> Score:
        try:
            source, response, truth = inputs["data_source"], inputs["solution_str"], inputs["ground_truth"]
            return Score(await self._code.score_async(source, response, truth))
        except Exception as error:
            return Score(failure=describe_error(error))

    async def _call_in_driver(self, function: RewardFunction[Inputs], inputs: Inputs, timeout: float) -> list[Score]:
        async with self._async_slots:
            if function.is_async:
                scores = function(inputs)
            else:
                with self._outside_event_loop(), deadline(timeout):
                    scores = function(inputs)
            if not inspect.isawaitable(scores):
                return scores
            async with clock.timeout(timeout):
                return await scores

    @contextmanager
    def _outside_event_loop(self) -> Iterator[None]:
        """Let a synchronous function call `asyncio.run` or `run_until_complete`, as it can in a process of its own."""
        if not self._spare_loop or self._spare_loop.is_closed():
            self._spare_loop = asyncio.new_event_loop()
        with suspend_running_loop():
            asyncio.set_event_loop(self._spare_loop)
            yield

    def close(self) -> None:
        """Stop the processes, and the code that is running."""
        self._code.close()
        if self._processes:
            self._processes.close()
        if self._spare_loop:
            self._spare_loop.close()


def _is_built_in_code(function: RewardFunction[Any], inputs: Any) -> bool:
    return isinstance(function, SampleFunction) and function.is_built_in and inputs["data_source"] in CODE_SOURCES
