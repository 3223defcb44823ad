"""The scorer of code, with a run's settings, and the one that `compute_score` uses."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from verl_like.config.keys import AUTO
from verl_like.config.sections.rewards import RewardConfig
from verl_like.rewards.code.grading import Grader
from verl_like.rewards.code.truths import read_tests
from verl_like.rewards.sandbox import Sandbox, open_sandbox

CODE_SOURCES = {  # Each with whether it is scored by the share of its tests by default, as verl's are.
    **dict.fromkeys(("code", "humaneval", "mbpp"), False),
    **dict.fromkeys(("codecontests", "apps", "codeforces", "taco"), True),
}
_SHARE_OF_TIMEOUT = 0.6  # Of reward.timeout, which the tests of an answer may take. Reaching that would be a failure.


class CodeScorer:
    """Scores responses by running their code in the sandbox that `config` names. Any thread may call it."""

    def __init__(self, config: RewardConfig) -> None:
        self.config = config
        self._lock = threading.Lock()
        self._sandbox: Sandbox | None = None
        self._threads: ThreadPoolExecutor | None = None

    def check(self, data_source: str, ground_truth: Any) -> None:
        """Raise ValueError for a ground truth that holds no tests, and ConfigError if there is no sandbox."""
        self.score(data_source, "", ground_truth)

    def score(self, data_source: str, response: str, ground_truth: Any) -> float:
        """Return 1 or 0, or the share of the tests that pass. Raises SandboxError if the sandbox fails."""
        setting = self.config.code.continuous
        is_continuous = CODE_SOURCES[data_source] if setting == AUTO else bool(setting)
        tests = read_tests(ground_truth, is_split=is_continuous)
        grader = Grader(
            sandbox=self._open_sandbox(),
            test_seconds=self.config.code.timeout,
            total_seconds=_SHARE_OF_TIMEOUT * self.config.timeout,
            memory_mb=self.config.sandbox_fusion.memory_limit_mb,
            stops_at_failure=not is_continuous,
        )
        program = tests.extract_program(response)
        share = grader.count_passed(program, tests) / len(tests) if program else 0.0
        return share if is_continuous else float(share == 1)

    async def score_async(self, data_source: str, response: str, ground_truth: Any) -> float:
        """Do as `score` does, on one of as many threads as the sandbox has slots. Its time starts on the thread."""
        self._threads = self._threads or ThreadPoolExecutor(self._open_sandbox().max_concurrent, "code_reward")
        return await asyncio.wrap_future(self._threads.submit(self.score, data_source, response, ground_truth))

    def _open_sandbox(self) -> Sandbox:
        with self._lock:
            remote = self.config.sandbox_fusion
            self._sandbox = self._sandbox or open_sandbox(remote.url, remote.max_concurrent)
            return self._sandbox

    def close(self) -> None:
        """End the runs in progress. A later call starts anew."""
        if self in _defaults:
            _defaults.remove(self)
        threads, self._threads = self._threads, None
        if threads:
            threads.shutdown(wait=False, cancel_futures=True)
        if self._sandbox:
            self._sandbox.close()

    def make_default(self) -> None:
        """Have `compute_score` use this scorer, on every thread of the process, until it is closed."""
        _defaults.append(self)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Have `compute_score` use this scorer within the block, though a later run has set the default."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


_active = ContextVar[CodeScorer]("code_scorer")
_defaults = [CodeScorer(RewardConfig())]


def score_code(data_source: str, response: str, ground_truth: Any) -> float:
    """Score code with the settings of the run that is calling, or outside a run with the defaults."""
    return _active.get(_defaults[-1]).score(data_source, response, ground_truth)
