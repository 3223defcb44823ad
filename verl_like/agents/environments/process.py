"""An environment's process. It serves many episodes at once, and what it prints goes to the environment's log."""

import asyncio
import logging
import sys
import time
import traceback
from typing import Any

from verl_like.agents.environments.spec import EnvironmentSpec, Running, RunningInteraction
from verl_like.agents.stopwatch import Stopwatch
from verl_like.config.secrets import remember_all, safe_text
from verl_like.errors import blame_user_code, cause_of
from verl_like.rpc.children import die_with_parent
from verl_like.rpc.multiplexer import Server


class Episodes:
    def __init__(self) -> None:
        self._running: dict[int, Running] = {}

    async def __call__(self, _: int, method: str, *arguments: Any) -> Any:
        """The result, and the seconds that were this episode's own."""
        watch = Stopwatch(time.monotonic)
        result = await asyncio.shield(getattr(self, method)(*arguments))  # Users' code is never cut short.
        return result, watch.seconds()

    async def load(self, name: str, spec: EnvironmentSpec) -> None:
        remember_all(spec.config)
        self._kind, self._config = spec.load(name), spec.config

    async def start(self, episode: int, task: dict[str, Any]) -> None:
        running = RunningInteraction() if hasattr(self._kind, "generate_response") else Running()
        await running.start(self._kind, self._config, task)
        self._running[episode] = running

    async def step(self, episode: int, answer: str) -> Any:
        return await self._running[episode].step(answer)

    async def close(self, episode: int) -> None:
        await self._running.pop(episode).close()


def _fault_of(error: Exception) -> str:
    print(safe_text("".join(traceback.format_exception(error))), file=sys.stderr)
    return blame_user_code(error) or cause_of(error)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(process)d %(levelname)s %(message)s")
    asyncio.run(Server(die_with_parent(), _fault_of).serve(Episodes()))
