"""The entry point of a reward process. The function runs on the main thread, where it may use signals."""

import os
import pickle
import time
from typing import Any

from verl_like.errors import UserError, describe_error
from verl_like.rewards.code.scorer import CodeScorer
from verl_like.rewards.function_set import FunctionSet
from verl_like.rewards.score import Score
from verl_like.rpc.children import ChildFailed, die_with_parent
from verl_like.rpc.multiplexer import RpcServer

BATCH_SECONDS = 0.05
"""After this long, a process begins no further call of a batch."""


class RewardHandler:
    """Handles the pool's requests: `load` with the configs, and then `score` with a batch of calls.

    Before each call it writes a byte to a pipe, so that the pool can tell which one hung or crashed.
    """

    def __call__(self, method: str, *arguments: Any) -> Any:
        if method == "score":
            return self._score(*arguments)
        functions_config, code_config, self._progress_pipe = arguments
        self._rule: FunctionSet = FunctionSet.from_config(functions_config)
        CodeScorer(code_config).make_default()
        return None

    def _score(self, calls: list[tuple[int, bytes]]) -> tuple[list[list[Score] | Exception], bool]:
        """Return the outcome of each call that was made, and whether they used up the time."""
        outcomes: list[list[Score] | Exception] = []
        deadline = time.monotonic() + BATCH_SECONDS
        for function_index, inputs in calls:
            os.write(self._progress_pipe, b".")
            try:
                outcomes.append(self._rule.functions[function_index].call_and_wait(pickle.loads(inputs)))
            except Exception as error:
                outcomes.append(_encode_error(error))
            if time.monotonic() > deadline:
                return outcomes, True
        return outcomes, False


def _encode_error(error: Exception) -> Exception:
    return error if isinstance(error, UserError) else ChildFailed(describe_error(error))


if __name__ == "__main__":
    RpcServer(die_with_parent(), _encode_error).serve_sequentially(RewardHandler())
