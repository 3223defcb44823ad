"""An environment of openenv, with `reset` and `step`, whose episodes are played by the model behind the gateway."""

import asyncio
import json
from collections import defaultdict
from numbers import Real
from typing import Any

import httpx

from verl_like.agents.environments.libraries.adapter import (
    NUM_GENERATED_TASKS,
    NUM_GENERATED_VAL_TASKS,
    EnvironmentFailed,
    EnvironmentHung,
    Settings,
    Task,
    TaskSets,
    is_limit_refusal,
)
from verl_like.agents.environments.libraries.openenv_backends import LocalBackend, ServerBackend, Session, Step
from verl_like.agents.environments.libraries.openenv_text import (
    ActionFormat,
    InvalidAction,
    render_observation,
    render_tool_result,
)
from verl_like.errors import ConfigError

_FIRST_VAL_SEED = 2**30  # The training seeds count from 0.
_VAL_SPLITS = ("validation", "val", "dev", "eval", "test")  # The first that there is.
_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
_NO_CALL = "Invalid action: the reply has no valid call of a tool."

Backend = LocalBackend | ServerBackend


async def load(settings: Settings) -> "OpenEnvAdapter":
    """Import the environment's class, or reach its server."""
    backend: Backend
    if settings.source.startswith(("http://", "https://")):
        backend = ServerBackend(settings.source, settings.config, settings.step_timeout)
    else:
        backend = LocalBackend(settings.source, settings.config)
    schema = await backend.get_action_schema()
    return OpenEnvAdapter(settings, backend, None if schema.get("title") in _MCP_ACTIONS else ActionFormat(schema))


class OpenEnvAdapter:
    """A loaded environment of openenv. Without an `action_format`, its actions are calls of its MCP tools."""

    def __init__(self, settings: Settings, backend: Backend, action_format: ActionFormat | None) -> None:
        self._settings, self._backend, self._action_format = settings, backend, action_format
        self._system_prompt = settings.system_prompt
        if self._system_prompt is None and action_format:
            self._system_prompt = action_format.describe()
        # No connection is kept: the gateway may close an idle one just as it is used again.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.AsyncClient(timeout=None, limits=limits, trust_env=False)

    async def list_tasks(self) -> TaskSets:
        """List the arguments of `reset` for each task: a seed, and a split and an index if it has the task API."""
        settings, train_split, val_split = self._settings, "", ""
        num_tasks, num_val_tasks = settings.num_tasks, settings.num_val_tasks
        if counts := await self._backend.count_tasks():
            if "train" not in counts:
                raise ConfigError(f"it has no split named train, only {', '.join(counts)}.")
            train_split, val_split = "train", next((name for name in _VAL_SPLITS if name in counts), "")
            train_indices = range(counts["train"])[:num_tasks]
            val_indices = range(counts.get(val_split, 0))[:num_val_tasks]
        else:
            train_indices = range(num_tasks or NUM_GENERATED_TASKS)
            val_indices = range(NUM_GENERATED_VAL_TASKS if num_val_tasks is None else num_val_tasks)
        tasks = TaskSets(
            [_build_task(index, index, train_split) for index in train_indices],
            [_build_task(index, _FIRST_VAL_SEED + index, val_split) for index in val_indices],
            self._backend.is_serial,
        )
        for task in tasks.train[:1]:  # An environment that cannot start is then refused before the model loads.
            try:
                async with asyncio.timeout(settings.step_timeout), self._backend.open(task.data) as (session, _):
                    await self._list_tools(session)
            except TimeoutError:
                raise _describe_timeout(settings.step_timeout) from None
        return tasks

    async def run_episode(self, task: dict[str, Any], base_url: str, api_key: str) -> dict[str, float]:
        """Play until the environment is done or the episode reaches a limit. The score is the sum of the rewards."""
        async with self._backend.open(task) as (session, first):
            episode = _Episode(session, self._settings.step_timeout)
            messages = [{"role": "system", "content": self._system_prompt}] if self._system_prompt else []
            messages.append({"role": "user", "content": render_observation(first.observation) or "Begin."})
            tools = await self._list_tools(session)
            request = {"model": "policy", "messages": messages} | ({"tools": tools} if tools else {})
            while not episode.is_done and (turn := await self._generate(base_url, api_key, request)):
                if self._action_format:
                    replies = [await episode.act(turn["content"] or "", self._action_format)]
                elif calls := turn.get("tool_calls"):
                    replies = [await episode.call_tool(call) for call in calls if not episode.is_done]
                elif messages[-1].get("content") != _NO_CALL:  # The gateway leaves a malformed call in the text.
                    replies = [{"role": "user", "content": episode.refuse(_NO_CALL)}]
                else:  # Some environments are never done, so the model must be able to stop.
                    break
                messages += [turn, *replies]
        return episode.scores

    async def _list_tools(self, session: Session) -> list[dict[str, Any]]:
        if self._action_format:
            return []
        if not (tools := (await session.step({"type": "list_tools"})).observation.get("tools")):
            raise EnvironmentFailed(
                "it lists no MCP tools, and its type of action is not known. Derive it from Environment[ACTION, "
                "OBSERVATION, STATE], or annotate the argument of its step."
            )
        functions = (
            {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
            for tool in tools
        )
        return [{"type": "function", "function": function} for function in functions]

    async def _generate(self, base_url: str, api_key: str, request: dict[str, Any]) -> dict[str, Any] | None:
        """Sample the model's next message. Returns None if the episode has no turns or tokens left."""
        headers = {"Authorization": f"Bearer {api_key}"}
        response = await self._http.post(f"{base_url}/chat/completions", json=request, headers=headers)
        if response.is_success:
            return response.json()["choices"][0]["message"]
        if is_limit_refusal(response.text):
            return None
        raise EnvironmentFailed(f"the model cannot be sampled: {response.text}")


class _Episode:
    """Takes the model's actions in a session, and adds up their rewards. An invalid one gets a reply that says so."""

    def __init__(self, session: Session, step_timeout: float) -> None:
        self._session, self._step_timeout = session, step_timeout
        self._sums = defaultdict[str, float](float, score=0.0, invalid_actions=0.0)
        self._metrics: dict[str, float] = {}
        self.is_done = False

    @property
    def scores(self) -> dict[str, float]:
        """The score, the sum of each part of the rubric, and the latest of each number in the metadata."""
        return {**self._sums, **self._metrics}

    async def act(self, text: str, action_format: ActionFormat) -> dict[str, Any]:
        """Take the action in a turn's text, and return the message that replies."""
        try:
            content = render_observation((await self._step(action_format.parse(text))).observation)
        except InvalidAction as error:
            content = self.refuse(f"Invalid action: {error}.")
        return {"role": "user", "content": content}

    async def call_tool(self, call: dict[str, Any]) -> dict[str, Any]:
        """Run a tool call, and return the message that replies."""
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        step = await self._step({"type": "call_tool", "tool_name": name, "arguments": arguments})
        problem = step.observation.get("error") if "tool_name" in step.observation else None
        if problem and problem["error_type"] == "transport_error":
            raise EnvironmentFailed(f"the tool {name} cannot be reached: {problem['message']}")
        if problem and problem["error_type"] == "invalid_args":
            self._sums["invalid_actions"] += 1
        return {"role": "tool", "tool_call_id": call["id"], "content": render_tool_result(step.observation)}

    def refuse(self, reply: str) -> str:
        """Count an invalid action, and return the reply to it."""
        self._sums["invalid_actions"] += 1
        return reply

    async def _step(self, action: dict[str, Any]) -> Step:
        try:
            async with asyncio.timeout(self._step_timeout):
                step = await self._session.step(action)
        except TimeoutError:
            raise _describe_timeout(self._step_timeout) from None
        self.is_done = step.done
        self._sums["score"] += step.reward or 0.0
        for name, score in step.rubric_scores.items():
            self._sums[f"rewards/{name}"] += score
        metadata = step.observation.get("metadata") or {}
        self._metrics |= {
            f"metrics/{name}": float(value) for name, value in metadata.items() if isinstance(value, Real)
        }
        return step


def _describe_timeout(seconds: float) -> EnvironmentHung:
    return EnvironmentHung(f"no result within rollout.multi_turn.tool_timeout={seconds:g} s")


def _build_task(index: int, seed: int, split: str) -> Task:
    if split:
        return Task([{"role": "user", "content": f"{split} {index}"}], {"seed": seed, "split": split, "index": index})
    return Task([{"role": "user", "content": f"seed {seed}"}], {"seed": seed})
