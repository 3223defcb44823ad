"""An environment as the config names it, and the calls that its process makes on one."""

import math
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from verl_like.agents.calling import call
from verl_like.agents.replies import Reply, as_reply
from verl_like.config.files.documents import Strict
from verl_like.data.place import Place
from verl_like.errors import ConfigError, DataError, blame_user_code, cause_of
from verl_like.plugins import accepted_by, check_arguments, load_callable
from verl_like.tracking.metrics import plain

Step = tuple[Reply, bool]
"""The reply with its reward and metrics, and whether the episode is over."""


class Interaction(Strict):
    """An entry of verl's file."""

    class_name: str
    name: str | None = None
    config: dict[str, Any] | None = None


class InteractionFile(Strict):
    interaction: list[Interaction]


class EnvironmentSpec(Strict):
    class_name: str
    config: dict[str, Any] = Field(default_factory=dict)
    weight: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    num_workers: int = Field(default=1, ge=1)

    def load(self, key: str) -> Any:
        kind = load_callable(self.class_name, key)
        if not hasattr(kind, "generate_response"):
            if not hasattr(kind, "step"):
                raise ConfigError(f"{key}: {self.class_name} has no step method.")
            check_arguments(kind, 0, self.config, f"{key}.config")
        return kind

    def tasks(self, name: str, split: str) -> Iterator[tuple[Place, dict[str, Any]]]:
        """The rows that the class brings, if it does."""
        if not hasattr(kind := self.load(name), "tasks"):
            return
        try:
            records = list(kind(**self.config).tasks(split))
        except Exception as error:
            raise DataError(
                f"{blame_user_code(error) or cause_of(error)}\nThe environment {name} gives no tasks."
            ) from None
        for number, record in enumerate(records):
            record = record if isinstance(record, dict) else {"prompt": record}
            yield Place(f"the {split} tasks of {name}", number), {"data_source": name, **record, "agent_name": name}


class Running:
    """One episode's object of the user's class."""

    async def start(self, kind: Any, config: dict[str, Any], task: dict[str, Any]) -> None:
        self._environment = await call(kind, **config)
        if reset := getattr(self._environment, "reset", None):
            await call(reset, **accepted_by(reset, task))

    async def step(self, answer: str) -> Step:
        result = await call(self._environment.step, answer)
        if not (isinstance(result, tuple) and len(result) in (3, 4)):
            raise TypeError(f"step must return (reply, reward, done) and perhaps metrics, not {result!r:.60}")
        return _step(*result)

    async def close(self) -> None:
        if hasattr(self._environment, "close"):
            await call(self._environment.close)


class RunningInteraction(Running):
    """verl's kind, which takes the whole conversation and an episode's id."""

    async def start(self, kind: Any, config: dict[str, Any], task: dict[str, Any]) -> None:
        self._environment, self._id, self._messages = await call(kind, config), str(task["seed"]), task["messages"]
        self._options = task["extra_info"].get("interaction_kwargs") or {}
        await call(self._environment.start_interaction, self._id, **self._options)

    async def step(self, answer: str) -> Step:
        self._messages.append({"role": "assistant", "content": answer})
        respond = self._environment.generate_response
        done, reply, reward, metrics = await call(respond, self._id, list(self._messages), **self._options)
        self._messages.append({"role": "user", "content": reply})
        return _step(reply, reward, done, metrics)

    async def close(self) -> None:
        if hasattr(self._environment, "finalize_interaction"):
            await call(self._environment.finalize_interaction, self._id)


def _step(said: Any, reward: Any, done: Any, metrics: Any = None) -> Step:
    if not math.isfinite(reward := float(reward or 0)):
        raise ValueError(f"the reward is {reward}")
    reply = as_reply(said)
    return Reply(reply.text, reply.images, reward, plain(dict(metrics or {}))), bool(done)
