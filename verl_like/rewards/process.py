"""The entry point of a reward process. The function runs on the main thread, where it may use signals."""

from typing import Any

from verl_like.errors import UserError, describe_error
from verl_like.rewards.function import RewardFunction
from verl_like.rpc.children import die_with_parent
from verl_like.rpc.multiplexer import RpcServer


class RewardHandler:
    """Handles the pool's requests: `load` with the function's config, and then `score` with its arguments."""

    def __call__(self, method: str, argument: Any) -> Any:
        if method == "score":
            return self._function(argument)
        self._function: RewardFunction = RewardFunction(argument)
        return None


if __name__ == "__main__":
    server = RpcServer(
        die_with_parent(), lambda error: error if isinstance(error, UserError) else describe_error(error)
    )
    server.serve_sequentially(RewardHandler())
