"""The entry point of a library's process. Its interpreter has the library, and none of this package's dependencies."""

import asyncio
import importlib
import importlib.metadata
import logging
import re
import sys
import traceback
from typing import Any

from verl_like.agents.environments.libraries.adapter import MIN_VERSIONS, Adapter, EnvironmentFailed, Settings, TaskSets
from verl_like.errors import ConfigError, describe_error, describe_user_code_error
from verl_like.plugins import pause_gc_for_imports
from verl_like.rpc.children import ChildFailed, bypass_proxy_for_loopback, die_with_parent
from verl_like.rpc.multiplexer import RpcServer


class LibraryHandler:
    """Handles the controller's requests with the adapter of one environment."""

    async def __call__(self, _: int, method: str, *arguments: Any) -> Any:
        """Dispatch a request."""
        return await getattr(self, method)(*arguments)

    async def load(self, settings: Settings) -> None:
        """Import the library and load the environment, once, when the process starts."""
        _check_version(settings.library)
        with pause_gc_for_imports():
            module = importlib.import_module(f"{__package__}.{settings.library}_adapter")
        self._adapter: Adapter = await module.load(settings)

    async def list_tasks(self) -> TaskSets:
        """List the environment's tasks."""
        return await self._adapter.list_tasks()

    async def run_episode(self, task: dict[str, Any], base_url: str, api_key: str) -> dict[str, float]:
        """Run one episode against an endpoint of the gateway. Returns its `score` and its metrics."""
        return await self._adapter.run_episode(task, base_url, api_key)

    async def ping(self) -> None:
        """Show that no episode blocks the event loop."""


def _check_version(library: str) -> None:
    minimum = MIN_VERSIONS[library]
    remedy = f"Run: {sys.executable} -m pip install '{library}>={minimum}'"
    try:
        version = importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        raise ConfigError(f"its interpreter does not have {library}. {remedy}") from None
    if _parse_version(version) < _parse_version(minimum):
        raise ConfigError(f"its interpreter has {library} {version}, which is too old. {remedy}")


def _parse_version(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _encode_error(error: Exception) -> ChildFailed:
    """Describe an error. The traceback goes along as a note: the controller logs it, since it knows the secrets."""
    if isinstance(error, EnvironmentFailed):
        return error
    is_described = isinstance(error, ConfigError)
    failure = ChildFailed(str(error) if is_described else describe_user_code_error(error) or describe_error(error))
    failure.add_note("".join(traceback.format_exception(error)))
    return failure


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(process)d %(levelname)s %(name)s %(message)s")
    bypass_proxy_for_loopback()
    asyncio.run(RpcServer(die_with_parent(), _encode_error).serve(LibraryHandler()))
