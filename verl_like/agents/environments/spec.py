"""An environment as the config names it, and the adapters through which its process calls the user's class."""

import math
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from verl_like.agents.replies import Reply, as_reply
from verl_like.agents.user_code import call_user_code
from verl_like.config.files.documents import StrictModel
from verl_like.data.location import RowLocation
from verl_like.errors import ConfigError, DataError, describe_error, describe_user_code_error
from verl_like.plugins import check_arguments, filter_kwargs, load_callable
from verl_like.tracking.metrics import to_jsonable

StepResult = tuple[Reply, bool]
"""The reply, with its reward and metrics, and whether the episode is done."""


class InteractionEntry(StrictModel):
    """One entry of verl's interaction config file."""

    class_name: str
    name: str | None = None
    config: dict[str, Any] | None = None


class InteractionFile(StrictModel):
    """verl's interaction config file."""

    interaction: list[InteractionEntry]


class EnvironmentSpec(StrictModel):
    """One entry of rollout.agent.environments: the user's class, its keyword arguments and its processes."""

    class_name: str
    config: dict[str, Any] = Field(default_factory=dict)
    weight: float | None = Field(default=None, ge=0, allow_inf_nan=False)  # Its share of each batch.
    num_workers: int = Field(default=1, ge=1)

    def load(self, key: str) -> Any:
        """Import the class, and check that it can be built and stepped. Errors name the config key `key`."""
        environment_class = load_callable(self.class_name, key)
        if not hasattr(environment_class, "generate_response"):
            if not hasattr(environment_class, "step"):
                raise ConfigError(f"{key}: {self.class_name} has no step method.")
            check_arguments(environment_class, 0, self.config, f"{key}.config")
        return environment_class

    def load_tasks(self, name: str, split: str) -> Iterator[tuple[RowLocation, dict[str, Any]]]:
        """Yield the records that the class's `tasks` method supplies, with their locations."""
        environment_class = self.load(name)
        try:
            records = list(environment_class(**self.config).tasks(split))
        except Exception as error:
            raise DataError(
                f"{describe_user_code_error(error) or describe_error(error)}\nThe environment {name} gives no tasks."
            ) from None
        for index, record in enumerate(records):
            record = record if isinstance(record, dict) else {"prompt": record}
            yield (
                RowLocation(f"the {split} tasks of {name}", index),
                {"data_source": name, **record, "agent_name": name},
            )


class EnvironmentAdapter:
    """Calls one episode's instance of a class with `step`, and optionally `reset` and `close`."""

    async def start(self, environment_class: Any, config: dict[str, Any], task: dict[str, Any]) -> None:
        """Create the instance, and reset it with those entries of `task` that it accepts."""
        self._environment = await call_user_code(environment_class, **config)
        if reset := getattr(self._environment, "reset", None):
            await call_user_code(reset, **filter_kwargs(reset, task))

    async def step(self, response: str) -> StepResult:
        """Pass the policy's turn to the instance, and validate what it returns."""
        result = await call_user_code(self._environment.step, response)
        if not (isinstance(result, tuple) and len(result) in (3, 4)):
            raise TypeError(f"step must return (reply, reward, done) and perhaps metrics, not {result!r:.60}")
        return _build_step_result(*result)

    async def close(self) -> None:
        """Let the instance release what it holds."""
        if hasattr(self._environment, "close"):
            await call_user_code(self._environment.close)


class InteractionAdapter(EnvironmentAdapter):
    """Calls a class with the interface of verl's BaseInteraction, which takes an id and the whole conversation."""

    async def start(self, environment_class: Any, config: dict[str, Any], task: dict[str, Any]) -> None:
        self._environment = await call_user_code(environment_class, config)
        self._instance_id = str(task["seed"])
        self._messages = task["messages"]
        self._kwargs = task["extra_info"].get("interaction_kwargs") or {}
        await call_user_code(self._environment.start_interaction, self._instance_id, **self._kwargs)

    async def step(self, response: str) -> StepResult:
        self._messages.append({"role": "assistant", "content": response})
        respond = self._environment.generate_response
        done, reply, reward, metrics = await call_user_code(
            respond, self._instance_id, list(self._messages), **self._kwargs
        )
        self._messages.append({"role": "user", "content": reply})
        return _build_step_result(reply, reward, done, metrics)

    async def close(self) -> None:
        if hasattr(self._environment, "finalize_interaction"):
            await call_user_code(self._environment.finalize_interaction, self._instance_id)


def _build_step_result(observation: Any, reward: Any, done: Any, metrics: Any = None) -> StepResult:
    if not math.isfinite(reward := float(reward or 0)):
        raise ValueError(f"the reward is {reward}")
    reply = as_reply(observation)
    return Reply(reply.text, reply.images, reward, to_jsonable(dict(metrics or {}))), bool(done)
