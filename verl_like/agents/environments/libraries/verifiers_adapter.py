"""A taskset of verifiers. The library runs and scores each episode itself, and its model client calls the gateway."""

import asyncio
import os
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

import pydantic
import verifiers.v1 as vf
from verifiers.v1.types import content_text

from verl_like.agents.environments.libraries.adapter import (
    NUM_GENERATED_TASKS,
    NUM_GENERATED_VAL_TASKS,
    EnvironmentFailed,
    Settings,
    Task,
    TaskSets,
)
from verl_like.agents.environments.libraries.verifiers_config import check_task, resolve_config
from verl_like.agents.environments.libraries.verifiers_relay import GatewayRelay
from verl_like.errors import ConfigError


async def load(settings: Settings) -> "VerifiersAdapter":
    """Import the taskset and build its environment."""
    taskset_id = _import_taskset(settings.source)
    try:
        config, policy_role = resolve_config(taskset_id, settings.config, settings.env)
        val_config = None
        if settings.val_config is not None:
            val_config = type(config.taskset).model_validate(vf.merge_defaults(config.taskset, settings.val_config))
    except pydantic.ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:3])
        raise ConfigError(f"its settings do not fit {taskset_id}: {problems}.") from None
    return VerifiersAdapter(settings, vf.load_environment(config), policy_role, val_config)


class VerifiersAdapter:
    """A loaded environment of verifiers, in which the policy plays `policy_role`."""

    def __init__(self, settings: Settings, env: vf.Env, policy_role: str, val_config: vf.TasksetConfig | None) -> None:
        self._settings, self._env = settings, env
        self._policy_role, self._val_config = policy_role, val_config
        self._relay = GatewayRelay()
        self._servers = AsyncExitStack()  # They end with the process.
        self._startup: asyncio.Task[None] | None = None

    async def list_tasks(self) -> TaskSets:
        """List the taskset's tasks. Those for validation come from `val_config`, or else are held out."""
        settings, taskset = self._settings, self._env.taskset
        num_tasks, num_val_tasks = settings.num_tasks, settings.num_val_tasks
        if not taskset.bounded:
            num_tasks = num_tasks or NUM_GENERATED_TASKS
            num_val_tasks = NUM_GENERATED_VAL_TASKS if num_val_tasks is None else num_val_tasks
        if self._val_config:
            train, validation = _take(taskset, num_tasks), _take(vf.load_taskset(self._val_config), num_val_tasks)
        elif not taskset.bounded:
            validation, train = _take(taskset, num_val_tasks), _take(taskset.skip(num_val_tasks), num_tasks)
        else:
            tasks = list(taskset)
            if (num_val_tasks or 0) > len(tasks):
                raise ConfigError(f"num_val_tasks is {num_val_tasks}, and there are {len(tasks)} tasks. Lower it.")
            held_out = set(random.Random(0).sample(range(len(tasks)), num_val_tasks or 0))  # The tasks may be sorted.
            validation = [task for index, task in enumerate(tasks) if index in held_out]
            train = [task for index, task in enumerate(tasks) if index not in held_out][:num_tasks]
        task_sets = TaskSets(list(map(_describe_task, train)), list(map(_describe_task, validation)))
        for task in (*task_sets.train[:1], *task_sets.validation[:1]):
            check_task(self._env, self._build_task(task.data), self._policy_role, settings.env)
        return task_sets

    async def run_episode(self, task: dict[str, Any], base_url: str, api_key: str) -> dict[str, float]:
        """Run one episode. Its score is the weighted sum of the task's rewards."""
        await self._start_servers()
        with self._relay.route_to(base_url, api_key) as context:
            episode = await self._env.run_episode(self._build_task(task), context)
        if not self._env.complete(episode):
            raise _describe_failure(episode)
        return _read_scores([trace for trace in episode.traces if trace.agent.name == self._policy_role])

    def _build_task(self, data: dict[str, Any]) -> vf.Task:
        """Build a task from its data alone, as verifiers' own server does, so that no worker loads the dataset."""
        task_class = self._env.taskset.task_type()
        return task_class(task_class.data_type().model_validate(data), self._env.config.taskset.task)

    async def _start_servers(self) -> None:
        """Start the relay and the environment's shared servers, on first use. No one episode's end cancels that."""

        async def start() -> None:
            async with AsyncExitStack() as servers:
                await servers.enter_async_context(self._relay.serving())
                await servers.enter_async_context(self._env.serving())
                self._servers = servers.pop_all()

        if not self._startup or (self._startup.done() and self._startup.exception()):
            self._startup = asyncio.create_task(start())
        await asyncio.shield(self._startup)


def _import_taskset(source: str) -> str:
    """Import a taskset by its id, or by the path of its file, its package or its project. Returns its id."""
    path = Path(source).expanduser().resolve()
    is_path = source.endswith(".py") or path.is_dir()
    if is_path:
        if not path.exists():
            raise ConfigError(f"there is no file {source}.")
        directory = path.parent if path.is_file() or (path / "__init__.py").exists() else path
        sys.path.insert(0, str(directory))
        # A tool server is `python -m` of the taskset's module.
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(directory), os.getenv("PYTHONPATH")]))
    taskset_id = path.stem if is_path else source
    try:
        module = vf.import_taskset(taskset_id)
    except ModuleNotFoundError as error:
        missing = getattr(error.__cause__, "name", None) or taskset_id
        raise ConfigError(
            f"{source} cannot be imported, since there is no module {missing}. Check the name, which must be in lower "
            f"case, or install its package with: {sys.executable} -m pip install PACKAGE"
        ) from error
    if is_path and not Path(module.__file__ or "").resolve().is_relative_to(path):
        raise ConfigError(f"{source} has the name of another module, {module.__name__}. Rename it.")
    exported = [getattr(module, name, None) for name in getattr(module, "__all__", ())]
    if not any(isinstance(each, type) and issubclass(each, vf.Taskset) for each in exported):
        if hasattr(module, "load_environment"):
            raise ConfigError(f"{source} has load_environment, an API that verifiers 0.4 dropped. Port it to Taskset.")
        raise ConfigError(f"{source} exports no Taskset. Name its class in __all__.")
    return taskset_id


def _take(taskset: vf.Taskset, count: int | None) -> list[vf.Task]:
    return list(taskset if count is None else taskset.take(count))


def _describe_task(task: vf.Task) -> Task:
    data = task.data
    if isinstance(data.prompt, list):
        prompt = [{"role": "user", "content": "\n\n".join(content_text(each.content) for each in data.prompt)}]
    else:  # Without a prompt, the environment opens the conversation.
        prompt = [{"role": "user", "content": data.prompt or data.name or f"Task {data.idx}"}]
    if data.system_prompt:
        prompt.insert(0, {"role": "system", "content": data.system_prompt})
    return Task(prompt, data.model_dump(mode="json"))


def _describe_failure(episode: vf.Episode) -> EnvironmentFailed:
    errors = [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
    failure = EnvironmentFailed(f"{errors[0].type}: {errors[0].message}" if errors else "the episode did not complete")
    for error in errors:
        failure.add_note(error.traceback or error.message)
    return failure


def _read_scores(traces: list[vf.Trace]) -> dict[str, float]:
    """Average the score, the unweighted rewards and the metrics over the policy's runs, which are mostly one."""
    if not traces:
        raise EnvironmentFailed("the environment never ran the policy")
    values = defaultdict[str, list[float]](list)
    for trace in traces:
        for name, value in _iterate_scores(trace):
            values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}


def _iterate_scores(trace: vf.Trace) -> Iterator[tuple[str, float]]:
    yield "score", trace.reward
    for name, reward in trace.rewards.items():
        if reward is None:  # verifiers would count it as 0.
            raise EnvironmentFailed(f"the reward {name} was not computed: {trace.stop_condition}")
        yield f"rewards/{name}", reward.score
    yield from ((f"metrics/{name}", value) for name, value in trace.metrics.items() if value is not None)
