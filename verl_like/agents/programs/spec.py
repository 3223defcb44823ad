"""A program as the config names it: a function or a command, and how many of its episodes run at once."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import Field

from verl_like.agents.programs.command import run_command
from verl_like.config.files.documents import StrictModel, validate_document
from verl_like.errors import ConfigError
from verl_like.plugins import check_arguments, load_callable
from verl_like.rewards.callables import Parameters

ARGUMENTS = ("base_url", "api_key", "messages", "ground_truth", "extra_info", "seed")

_MAX_AUTO_WORKERS = 8
_CONCURRENT_FUNCTIONS = 512
_MIN_CONCURRENT_COMMANDS, _COMMANDS_PER_CORE = 16, 4  # Each is a process, with its own memory.


class ProgramSpec(StrictModel):
    """One entry of rollout.agent.programs."""

    function: str | None = None
    command: list[str] | None = Field(default=None, min_length=1)
    config: dict[str, Any] = Field(default_factory=dict)  # Further keyword arguments of the function.
    num_workers: int | None = Field(default=None, ge=1)
    max_concurrent: int | None = Field(default=None, ge=1)

    @classmethod
    def from_entry(cls, entry: Any, key: str) -> "ProgramSpec":
        """Read and check an entry, which may be just a function's path or a command's list of arguments."""
        if isinstance(entry, str | list):
            entry = {"function" if isinstance(entry, str) else "command": entry}
        if isinstance(entry, dict) and isinstance(arguments := entry.get("command"), list):
            entry = entry | {"command": [str(each) if type(each) in (int, float) else each for each in arguments]}
        spec = validate_document(entry, key, cls)
        if (spec.function is None) == (spec.command is None):
            raise ConfigError(f"{key} needs either a function, as path/file.py:name, or a command, as a list.")
        spec.load(key)
        return spec

    def load(self, key: str) -> Callable[..., Any]:
        """Return the function that runs an episode, after a check that it can be called. Errors name `key`."""
        if self.command:
            if self.config:
                raise ConfigError(f"{key}.config is for a function. Put a command's settings among its arguments.")
            if not shutil.which(self.command[0]):
                raise ConfigError(
                    f"{key}.command: there is no program {self.command[0]!r} on the PATH. "
                    "Write each argument as an entry of its own, as in [python,agent.py]."
                )
            return partial(run_command, self.command)
        if " " in str(self.function) and ":" not in str(self.function):
            raise ConfigError(f"{key}={self.function} names no function. Write a command as a list: [python,agent.py].")
        function = load_callable(str(self.function), key)
        parameters = Parameters.of(function)
        if unknown := parameters.required.difference(ARGUMENTS, self.config):
            raise ConfigError(
                f"{key}: {self.function} needs {', '.join(sorted(unknown))}, but it is called by keyword with "
                f"{', '.join(ARGUMENTS)}. Rename the argument, or give it in {key}.config."
            )
        if taken := self.config.keys() & set(ARGUMENTS):
            raise ConfigError(f"{key}.config cannot set {min(taken)}, which each episode has of its own.")
        arguments = dict.fromkeys(filter(parameters.accepts, ARGUMENTS))
        check_arguments(function, 0, arguments | self.config, f"{key}.config")
        return function

    def count_workers(self) -> int:
        """The number of worker processes. One is enough to start commands."""
        automatic = 1 if self.command else min(max(_count_cores() // 2, 1), _MAX_AUTO_WORKERS)
        return self.num_workers or automatic

    def count_concurrent_episodes(self) -> int:
        """The most episodes that run at once."""
        commands = max(_MIN_CONCURRENT_COMMANDS, _COMMANDS_PER_CORE * _count_cores())
        return self.max_concurrent or (commands if self.command else _CONCURRENT_FUNCTIONS)


def _count_cores() -> int:
    return os.cpu_count() or 1
