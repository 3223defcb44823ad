"""The two places where an openenv environment may run: its class in this process, or a server."""

import asyncio
import inspect
import typing
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol
from urllib.parse import quote

import httpx
import jsonschema
import pydantic
import pydantic_core
from openenv import GenericEnvClient
from openenv.core.env_server import Action, Environment, Observation, deserialize_action, serialize_observation

from verl_like.agents.environments.libraries.openenv_text import InvalidAction
from verl_like.errors import ConfigError, describe_error
from verl_like.plugins import check_arguments, filter_kwargs, load_callable

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Step:
    """What a reset or a step returns. The observation is in JSON's types."""

    observation: dict[str, Any]
    reward: float | None
    done: bool
    rubric_scores: dict[str, float] = field(default_factory=dict)


class Session(Protocol):
    """One episode's instance of the environment."""

    async def step(self, action: dict[str, Any]) -> Step:
        """Take an action. Raises InvalidAction if it does not fit the environment's type."""


class LocalBackend:
    """An environment's class. Each episode gets an instance of its own, which is called as openenv's server would."""

    def __init__(self, source: str, config: dict[str, Any]) -> None:
        environment_class: Any = load_callable(source, "openenv")
        if Environment not in getattr(environment_class, "__mro__", ()):
            raise ConfigError(f"{source} is no subclass of openenv's Environment. Name one, or a server's URL.")
        check_arguments(environment_class, 0, config, "config")
        self._build = partial(environment_class, **config)
        self._action_class = _find_action_class(environment_class)
        self.is_serial = not environment_class.SUPPORTS_CONCURRENT_SESSIONS
        self._exclusive = asyncio.Lock() if self.is_serial else nullcontext()
        self._shared_thread = ThreadPoolExecutor(1) if environment_class.REQUIRES_SINGLE_THREAD_EXECUTOR else None

    async def get_action_schema(self) -> dict[str, Any]:
        """Return the JSON schema of an action."""
        return self._action_class.model_json_schema()

    async def count_tasks(self) -> dict[str, int]:
        """Count the tasks of each split, if the environment has openenv's task API."""
        async with self._open_instance() as session:
            if not hasattr(session.environment, "list_splits"):
                return {}
            splits = _to_json(await session.call(session.environment.list_splits))
            names = [split if isinstance(split, str) else split["name"] for split in splits]
            return {name: await session.call(partial(session.environment.num_tasks, name)) for name in names}

    @asynccontextmanager
    async def open(self, task: dict[str, Any]) -> AsyncIterator[tuple[Session, Step]]:
        """Open a session and reset it with the arguments `task`."""
        async with self._open_instance() as session:
            yield session, await session.reset(task)

    @asynccontextmanager
    async def _open_instance(self) -> AsyncIterator["_LocalSession"]:
        async with self._exclusive, AsyncExitStack() as stack:
            thread = self._shared_thread or ThreadPoolExecutor(1)
            if thread is not self._shared_thread:
                stack.callback(thread.shutdown, wait=False)
            environment = await asyncio.wrap_future(thread.submit(self._build))
            session = _LocalSession(environment, self._action_class, thread)
            stack.push_async_callback(session.close)
            if hasattr(environment, "mcp_session"):
                await stack.enter_async_context(environment.mcp_session())
            yield session


class _LocalSession:
    """One instance, whose synchronous methods all run on one thread."""

    def __init__(self, environment: Any, action_class: type[Action], thread: ThreadPoolExecutor) -> None:
        self.environment, self._action_class, self._thread = environment, action_class, thread
        self._was_interrupted = False

    async def reset(self, arguments: dict[str, Any]) -> Step:
        reset = self._choose_method("reset")
        return self._read(await self.call(partial(reset, **filter_kwargs(reset, arguments))))

    async def step(self, action: dict[str, Any]) -> Step:
        try:
            typed = deserialize_action(action, self._action_class)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            raise InvalidAction(f"{'.'.join(map(str, problem['loc'])) or 'action'}: {problem['msg']}") from None
        return self._read(await self.call(partial(self._choose_method("step"), typed)))

    async def close(self) -> None:
        if self._was_interrupted:  # Its thread may never be free again.
            self._thread.submit(self.environment.close)
        else:
            await self.call(self.environment.close)

    async def call(self, method: Callable[[], Any]) -> Any:
        try:
            is_async = inspect.iscoroutinefunction(method)
            result = method() if is_async else await asyncio.wrap_future(self._thread.submit(method))
            return await result if inspect.isawaitable(result) else result
        except asyncio.CancelledError:
            self._was_interrupted = True
            raise

    def _choose_method(self, name: str) -> Callable[..., Any]:
        """Choose the async form of a method if the class defines one. The default would block the event loop."""
        is_async = getattr(type(self.environment), f"{name}_async") is not getattr(Environment, f"{name}_async")
        return getattr(self.environment, f"{name}_async" if is_async else name)

    def _read(self, observation: Observation) -> Step:
        scores, rubric = {}, getattr(self.environment, "rubric", None)
        for name, part in rubric.named_rubrics() if rubric is not None else ():
            scores[name], part.last_score = part.last_score or 0.0, None  # Not every step calls every part.
        result = _to_json(serialize_observation(observation))
        return Step(result["observation"], observation.reward, observation.done, scores)


def _find_action_class(environment_class: type) -> type[Action]:
    """Find the type of actions in the class's generic arguments, or else in the annotations of its `step`."""
    bases = (base for each in environment_class.__mro__ for base in vars(each).get("__orig_bases__", ()))
    candidates = [argument for base in bases for argument in typing.get_args(base)]
    for name in ("step", "step_async"):
        with suppress(NameError):
            candidates += typing.get_type_hints(getattr(environment_class, name)).values()
    return next((each for each in candidates if inspect.isclass(each) and Action in each.__mro__[1:]), Action)


def _to_json(value: Any) -> Any:
    return pydantic_core.to_jsonable_python(
        value, fallback=lambda other: other.tolist() if hasattr(other, "tolist") else str(other)
    )


class ServerBackend:
    """A running server. Each episode gets a session of its own, and waits for one while the server is full."""

    is_serial = False

    def __init__(self, url: str, reset_arguments: dict[str, Any], timeout: float) -> None:
        self._url, self._reset_arguments, self._timeout = url.rstrip("/"), reset_arguments, timeout
        self._queue = asyncio.Lock()  # Only the first of the episodes that wait asks the server again.

    async def get_action_schema(self) -> dict[str, Any]:
        """Fetch the JSON schema of an action."""
        try:
            schema = (await self._fetch("schema"))["action"]
        except (httpx.HTTPError, ValueError, KeyError) as error:
            raise ConfigError(f"no server of openenv answers at {self._url}: {describe_error(error)}") from None
        self._validator = jsonschema.Draft202012Validator(schema)
        return schema

    async def count_tasks(self) -> dict[str, int]:
        """Count the tasks of each split, if the server has openenv's task API."""
        try:
            prefix = quote((await self._fetch("list_environments"))[0], safe="")
            names = [split["name"] for split in await self._fetch(f"{prefix}/splits")]
        except httpx.HTTPStatusError as error:
            if error.response.status_code in (httpx.codes.NOT_FOUND, httpx.codes.NOT_IMPLEMENTED):
                return {}
            raise
        return {name: (await self._fetch(f"{prefix}/num_tasks", {"split": name}))["num_tasks"] for name in names}

    @asynccontextmanager
    async def open(self, task: dict[str, Any]) -> AsyncIterator[tuple[Session, Step]]:
        """Open a session and reset it with the arguments `task`."""
        async with AsyncExitStack() as stack:
            opened = None if self._queue.locked() else await self._try_open(task, stack)
            if not opened:
                async with self._queue:
                    while not (opened := await self._try_open(task, stack)):
                        await asyncio.sleep(_POLL_SECONDS)
            yield opened

    async def _try_open(self, task: dict[str, Any], stack: AsyncExitStack) -> tuple[Session, Step] | None:
        async with AsyncExitStack() as attempt:
            # A step that blocks the server also delays its answer to a ping.
            client = GenericEnvClient(self._url, self._timeout, self._timeout, websocket_ping_timeout_s=None)
            await attempt.enter_async_context(client)
            try:
                result = await client.reset(**self._reset_arguments | task)
            except RuntimeError as error:
                if _has_code(error, "CAPACITY_REACHED"):
                    return None
                raise
            stack.push_async_exit(attempt.pop_all())
        return _ServerSession(client, self._validator), Step(result.observation, result.reward, result.done)

    async def _fetch(self, path: str, body: Any = None) -> Any:
        async with httpx.AsyncClient(timeout=self._timeout) as client:
            response = await client.request("GET" if body is None else "POST", f"{self._url}/{path}", json=body)
        return response.raise_for_status().json()


class _ServerSession:
    """One WebSocket session."""

    def __init__(self, client: GenericEnvClient, validator: Any) -> None:
        self._client, self._validator = client, validator

    async def step(self, action: dict[str, Any]) -> Step:
        is_mcp = action.get("type") in ("list_tools", "call_tool")  # The server takes these whatever its schema says.
        # Checked here too, since the server's refusal does not say what is wrong.
        if not is_mcp and (problem := next(self._validator.iter_errors(action), None)):
            raise InvalidAction(f"{'.'.join(map(str, problem.path)) or 'action'}: {problem.message:.200}")
        try:
            result = await self._client.step(action)
        except RuntimeError as error:
            if _has_code(error, "VALIDATION_ERROR"):
                raise InvalidAction("the environment does not accept it") from None
            raise
        return Step(result.observation, result.reward, result.done)


def _has_code(error: RuntimeError, code: str) -> bool:
    """Tell whether a server's error has this code, which the client keeps only in the message."""
    return str(error).endswith(f"(code: {code})")
