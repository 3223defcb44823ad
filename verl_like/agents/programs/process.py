"""The entry point of a program's worker process. It runs many episodes at once, and prints to the program's log."""

import asyncio
import logging
import os
from collections.abc import Mapping
from typing import Any

from verl_like.agents.programs.spec import ProgramSpec
from verl_like.agents.user_code import EXECUTOR, call_user_code, serve_user_code
from verl_like.config.secrets import register_secrets
from verl_like.plugins import filter_kwargs
from verl_like.rpc.children import bypass_proxy_for_loopback
from verl_like.tracking.metrics import to_jsonable


class ProgramHandler:
    """Handles the controller's requests. Async episodes share this event loop, and each other one has a thread."""

    def __init__(self) -> None:
        self._admission = asyncio.Lock()

    async def __call__(self, _: int, method: str, *arguments: Any) -> Any:
        """Dispatch a request."""
        return await getattr(self, method)(*arguments)

    async def load(self, key: str, spec: ProgramSpec) -> None:
        """Import the user's function, once, when the process starts."""
        bypass_proxy_for_loopback()
        os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # That SDK would upload each episode to OpenAI.
        # Frameworks run their plain tools on the loop's executor, and the default one has only a few threads.
        asyncio.get_running_loop().set_default_executor(EXECUTOR)
        for client in ("httpx", "httpx2"):  # Their line for each request would bury the tracebacks.
            logging.getLogger(client).setLevel(logging.WARNING)
        register_secrets(spec.config)
        self._function, self._config = spec.load(key), spec.config

    async def run(self, arguments: dict[str, Any]) -> Any:
        """Run one episode, and return its result as JSON values."""
        # Episodes start one to a turn of the loop. Hundreds that built their clients at once would block it for longer
        # than the first ones wait for a connection.
        async with self._admission:
            await asyncio.sleep(0)
        try:
            result = await call_user_code(self._function, **filter_kwargs(self._function, arguments), **self._config)
        except BaseException as error:
            if isinstance(error, Exception) or ((task := asyncio.current_task()) and task.cancelling()):
                raise
            raise RuntimeError(repr(error)) from error  # Such as a CancelledError of its own, which gets no reply.
        score = result.get("score") if isinstance(result, Mapping) else result
        if score is not None and to_jsonable(score) is None:  # As JSON, it would pass for no score.
            raise ValueError(f"the score is not a finite number: {score}")
        return to_jsonable(result)

    async def ping(self) -> None:
        """Reply, which shows that no episode blocks the event loop."""


if __name__ == "__main__":
    serve_user_code(ProgramHandler())
