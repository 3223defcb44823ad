"""The entry point of an environment's process. It serves many episodes at once, and prints to the environment's log."""

import asyncio
import time
from typing import Any

from verl_like.agents.environments.spec import EnvironmentAdapter, EnvironmentSpec, InteractionAdapter
from verl_like.agents.timing import Stopwatch
from verl_like.agents.user_code import serve_user_code
from verl_like.config.secrets import register_secrets


class EnvironmentHandler:
    """Handles the controller's requests, with one instance of the user's class for each open episode."""

    def __init__(self) -> None:
        self._instances: dict[int, EnvironmentAdapter] = {}

    async def __call__(self, _: int, method: str, *arguments: Any) -> Any:
        """Dispatch a request. Returns its result, and the seconds that were this episode's own."""
        stopwatch = Stopwatch(time.monotonic)
        result = await asyncio.shield(getattr(self, method)(*arguments))  # Users' code is never cut short.
        return result, stopwatch.seconds()

    async def load(self, name: str, spec: EnvironmentSpec) -> None:
        """Import the user's class, once, when the process starts."""
        register_secrets(spec.config)
        self._environment_class, self._config = spec.load(name), spec.config

    async def start(self, episode_id: int, task: dict[str, Any]) -> None:
        """Create and reset an episode's instance."""
        is_interaction = hasattr(self._environment_class, "generate_response")
        instance = InteractionAdapter() if is_interaction else EnvironmentAdapter()
        await instance.start(self._environment_class, self._config, task)
        self._instances[episode_id] = instance

    async def step(self, episode_id: int, response: str) -> Any:
        """Pass the policy's turn to an episode's instance."""
        return await self._instances[episode_id].step(response)

    async def close(self, episode_id: int) -> None:
        """Close and forget an episode's instance."""
        await self._instances.pop(episode_id).close()


if __name__ == "__main__":
    serve_user_code(EnvironmentHandler())
