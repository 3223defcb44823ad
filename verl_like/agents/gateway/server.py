"""The gateway's HTTP server. It runs on the controller's event loop, and gives each episode an address and a key."""

import asyncio
import hmac
import ipaddress
import logging
import resource
import secrets
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request

from verl_like.agents.conversation import Conversation
from verl_like.agents.gateway.episode import ENDED, GatewayEpisode
from verl_like.agents.gateway.results import record_result
from verl_like.chat.wire.routes import build_chat_routes, read_api_key
from verl_like.config.secrets import sanitize_text
from verl_like.config.sections.agents import GatewayConfig
from verl_like.errors import ConfigError, RequestError
from verl_like.rewards.score import Score
from verl_like.rpc import clock
from verl_like.rpc.children import ChildFailed
from verl_like.rpc.http_server import bind_socket, get_url

logger = logging.getLogger(__name__)

_KEY = "rollout.agent.gateway"
_MAX_BODY_BYTES = 64 * 2**20
_KEEP_ALIVE_SECONDS = 75  # Longer than clients keep an idle connection, so that none is closed under a request.
_BACKLOG = 4096
_OPEN_FILES = 10240  # The most that macOS is sure to grant.
_CUT_SHORT = "An agent that raises at a limit on turns or tokens has not failed, and counts in episodes/cut_short."
_NEVER_CALLED = (
    "it never called the model. A command finds it at OPENAI_BASE_URL. A function must use its own base_url and "
    "api_key, and keep them out of global state."
)


@dataclass(frozen=True)
class Endpoint:
    """Where one episode's agent reaches the policy. `base_url` is what OpenAI's client takes."""

    base_url: str
    api_key: str


Agent = Callable[[Endpoint], Awaitable[Any]]
"""Runs an episode, and returns a reward, a dict with `score`, or None. If the user's code fails, raises ChildFailed."""


class Gateway:
    """Serves the policy to agents. It takes its port at once, and starts to serve with the first episode."""

    def __init__(self, config: GatewayConfig) -> None:
        try:
            self._listener = bind_socket(config.host, config.port)
        except OSError as error:
            raise ConfigError(f"Cannot listen on {_KEY}.host={config.host} and port={config.port}: {error}.") from None
        if ipaddress.ip_address(self._listener.getsockname()[0]).is_unspecified and not config.url:
            self._listener.close()
            raise ConfigError(f"{_KEY}.host={config.host} is no address for an agent to call. Set {_KEY}.url too.")
        self._url = (config.url or get_url(self._listener)).rstrip("/")
        _allow_many_connections()
        self._episodes: dict[str, GatewayEpisode] = {}
        self._notified: set[str] = set()
        routes = [
            route
            for prefix in ("/episodes/{episode}/v1", "/episodes/{episode}")  # Some clients drop the /v1.
            for route in build_chat_routes(prefix, self._find_episode, _MAX_BODY_BYTES)
        ]
        self._server = _Server(
            uvicorn.Config(
                Starlette(routes=routes),
                log_config=None,
                log_level="error",
                access_log=False,
                lifespan="off",
                ws="none",
                proxy_headers=False,
                server_header=False,
                date_header=False,
                backlog=_BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
        )
        self._serving: asyncio.Task[None] | None = None

    async def run_episode(self, conversation: Conversation, agent: Agent) -> Score:
        """Run an agent against an endpoint of its own, and return its score, which is absent if it gives none.

        An agent that runs out of time is cancelled. Raises ChildFailed if it does so, fails, or never calls the model.
        """
        if not self._serving:
            self._listener.listen(_BACKLOG)
            self._serving = asyncio.create_task(self._server.serve([self._listener]))
        episode_id, api_key = secrets.token_hex(8), secrets.token_urlsafe(24)
        episode = self._episodes[episode_id] = GatewayEpisode(conversation, api_key, self._notify_once)
        work = asyncio.ensure_future(agent(Endpoint(f"{self._url}/episodes/{episode_id}/v1", api_key)))
        must_end = asyncio.create_task(episode.must_end.wait())
        try:
            async with clock.timeout(lambda: conversation.time_budget.seconds_left):
                await asyncio.wait([work, must_end], return_when=asyncio.FIRST_COMPLETED)
        except TimeoutError:
            seconds = conversation.limits.episode_timeout
            raise ChildFailed(f"it did not end within rollout.multi_turn.episode_timeout={seconds:g} s") from None
        finally:
            has_returned = work.done()
            work.cancel()
            must_end.cancel()
            del self._episodes[episode_id]
            await episode.end()
        if episode.error:
            raise episode.error
        return self._score(conversation, episode, work if has_returned else None)

    async def close(self) -> None:
        """Stop serving, and give the port back."""
        if self._serving:
            self._server.should_exit = self._server.force_exit = True
            await self._serving
        self._listener.close()

    def _score(self, conversation: Conversation, episode: GatewayEpisode, work: asyncio.Future[Any] | None) -> Score:
        """Read the outcome of an agent's `work`, which is None if it was cancelled for calling on past a limit.

        An agent that a limit has stopped gives no score, but has not failed: or long episodes would never lose.
        """
        try:
            result = work.result() if work else None
        except ChildFailed as error:
            if not (episode.replies and episode.limits.explain(str(error))):
                raise
            self._notify_once(_CUT_SHORT, detail=f" The first raised:\n{sanitize_text(str(error))}")
            work = result = None
        if not episode.replies:
            raise ChildFailed(episode.limits.refusal or _NEVER_CALLED)
        conversation.is_cut_short = work is None
        conversation.add_counts({"episodes/cut_short": int(conversation.is_cut_short)})
        try:
            return record_result(conversation, result, episode.replies)
        except ValueError as error:
            raise ChildFailed(str(error)) from None

    def _find_episode(self, request: Request) -> GatewayEpisode:
        if not (episode := self._episodes.get(request.path_params["episode"])):
            raise RequestError(ENDED, 410)
        if not hmac.compare_digest(read_api_key(request).encode(), episode.api_key.encode()):
            raise RequestError("The API key is not this episode's. Use the api_key that came with the base_url.", 401)
        return episode

    def _notify_once(self, message: str, detail: str = "") -> None:
        if message not in self._notified:
            self._notified.add(message)
            logger.info("%s%s", message, detail)


class _Server(uvicorn.Server):
    """A server that leaves the signals to the run."""

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


def _allow_many_connections() -> None:
    """Raise the soft limit on open files, which may be 256. The workers inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:  # A negative limit is none.
        resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(hard, _OPEN_FILES), hard))
