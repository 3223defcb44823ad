"""What the controller and a library's adapter say to each other. Both sides import this, so it needs no library."""

from dataclasses import dataclass
from typing import Any, Protocol

from verl_like.errors import CONTEXT_LENGTH_EXCEEDED, TURN_LIMIT_EXCEEDED
from verl_like.rpc.children import ChildFailed

MIN_VERSIONS = {"verifiers": "0.4", "openenv": "0.10"}
# How many tasks are taken from an environment that can make any number.
NUM_GENERATED_TASKS = 10_000
NUM_GENERATED_VAL_TASKS = 64


class EnvironmentFailed(ChildFailed):
    """An episode cannot be scored. The message is the whole cause."""


class EnvironmentHung(EnvironmentFailed):
    """A call of the environment timed out, and may still be running."""


def is_limit_refusal(body: str) -> bool:
    """Tell from the body of an error whether the gateway has no turns or tokens left for the episode."""
    return CONTEXT_LENGTH_EXCEEDED in body or TURN_LIMIT_EXCEEDED in body


@dataclass(frozen=True, kw_only=True)
class Settings:
    """An entry of rollout.agent.environments, as its process gets it."""

    library: str
    source: str  # The environment's id, path, class or URL.
    config: dict[str, Any]
    val_config: dict[str, Any] | None
    env: dict[str, Any]
    system_prompt: str | None
    num_tasks: int | None
    num_val_tasks: int | None
    step_timeout: float


@dataclass(frozen=True)
class Task:
    """One task. `data` is what the adapter needs to run it, in JSON's types."""

    prompt: list[dict[str, Any]]  # It describes the task in the run's logs. The model sees what the environment sends.
    data: dict[str, Any]


@dataclass(frozen=True)
class TaskSets:
    """An environment's tasks."""

    train: list[Task]
    validation: list[Task]
    is_serial: bool = False  # A process can run only one episode at a time.


class Adapter(Protocol):
    """One loaded environment. Each library's module has `async def load(settings)`, which returns it."""

    async def list_tasks(self) -> TaskSets:
        """List the tasks, which are the same on every call."""

    async def run_episode(self, task: dict[str, Any], base_url: str, api_key: str) -> dict[str, float]:
        """Run one episode against an endpoint of the gateway. Returns its `score` and its metrics."""
