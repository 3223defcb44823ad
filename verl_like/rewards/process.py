"""The entry point of a reward process. The function runs on the main thread, where it may use signals."""

from typing import Any

from verl_like.errors import UserError, describe_error
from verl_like.rewards.code.scorer import CodeScorer
from verl_like.rewards.function_set import FunctionSet
from verl_like.rpc.children import die_with_parent
from verl_like.rpc.multiplexer import RpcServer


class RewardHandler:
    """Handles the pool's requests: `load` with the configs, and then `score` with a function's index and inputs."""

    def __call__(self, method: str, *arguments: Any) -> Any:
        if method == "score":
            index, inputs = arguments
            return self._rule.functions[index].call_and_wait(inputs)
        functions_config, code_config = arguments
        self._rule: FunctionSet = FunctionSet.from_config(functions_config)
        CodeScorer(code_config).make_default()
        return None


if __name__ == "__main__":
    server = RpcServer(
        die_with_parent(), lambda error: error if isinstance(error, UserError) else describe_error(error)
    )
    server.serve_sequentially(RewardHandler())
