"""A library's environment as the config names it, and the check at start-up, which also lists its tasks."""

import asyncio
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from verl_like.agents.environments.libraries.adapter import MIN_VERSIONS, Settings, TaskSets
from verl_like.config.files.documents import StrictModel, validate_document
from verl_like.config.secrets import sanitize_text
from verl_like.data.location import RowLocation
from verl_like.errors import ConfigError
from verl_like.rpc.children import ChildFailed, ChildLost, ChildProcess

logger = logging.getLogger(__name__)

TASK_KEY = "task"  # In a row's extra_info.

_KEYS_OF_ONE_LIBRARY = {"val_config": "verifiers", "env": "verifiers", "system_prompt": "openenv"}


class LibrarySpec(StrictModel):
    """An entry of rollout.agent.environments that names an environment of verifiers or of openenv."""

    verifiers: str | None = Field(default=None, min_length=1)
    openenv: str | None = Field(default=None, min_length=1)
    python: str | None = None
    config: dict[str, Any] = Field(default_factory=dict)
    val_config: dict[str, Any] | None = None
    env: dict[str, Any] = Field(default_factory=dict)
    system_prompt: str | None = None
    num_tasks: int | None = Field(default=None, ge=1, le=10**7)
    num_val_tasks: int | None = Field(default=None, ge=0, le=10**7)
    weight: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    num_workers: int = Field(default=1, ge=1)
    max_concurrent: int | None = Field(default=None, ge=1)

    @property
    def library(self) -> str:
        """The name of its library."""
        return "verifiers" if self.verifiers else "openenv"

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if bool(self.verifiers) == bool(self.openenv):
            raise ValueError("set exactly one of verifiers and openenv")
        for key, library in _KEYS_OF_ONE_LIBRARY.items():
            if key in self.model_fields_set and library != self.library:
                raise ValueError(f"{key} is only for an environment of {library}; remove it")
        return self


def names_library(entry: Any) -> bool:
    """Tell whether an entry of rollout.agent.environments is a library's."""
    return isinstance(entry, dict) and not entry.keys().isdisjoint(MIN_VERSIONS)


class LibraryEnvironment:
    """A library's environment that has loaded in its interpreter, with its tasks. Errors name the config key `key`."""

    def __init__(self, entry: dict[str, Any], key: str, step_timeout: float) -> None:
        self.spec = spec = validate_document(entry, key, LibrarySpec)
        self.settings = Settings(
            library=spec.library,
            source=getattr(spec, spec.library),
            config=spec.config,
            val_config=spec.val_config,
            env=spec.env,
            system_prompt=spec.system_prompt,
            num_tasks=spec.num_tasks,
            num_val_tasks=spec.num_val_tasks,
            step_timeout=step_timeout,
        )
        self._python = _find_interpreter(spec, key)
        with ThreadPoolExecutor(1) as thread:  # This one may have a running event loop, as in a notebook.
            self._tasks = thread.submit(asyncio.run, self._list_tasks(key)).result()
        self.max_concurrent = spec.max_concurrent
        if self._tasks.is_serial:
            self.max_concurrent = min(spec.num_workers, spec.max_concurrent or spec.num_workers)
            logger.warning(
                "%s does not set SUPPORTS_CONCURRENT_SESSIONS, so each of its %d process(es) runs one episode at a "
                "time. Set that in the class if its instances share nothing, or raise %s.num_workers.",
                *(spec.openenv, spec.num_workers, key),
            )

    @property
    def weight(self) -> float | None:
        """Its share of each batch."""
        return self.spec.weight

    def spawn(self, log: Path) -> ChildProcess:
        """Start a process in its interpreter, which prints to `log`."""
        return ChildProcess(f"{__package__}.process", log, python=self._python)

    def load_tasks(self, name: str, split: str) -> Iterator[tuple[RowLocation, dict[str, Any]]]:
        """Yield the records of `train` or of `validation`, with their locations."""
        for index, task in enumerate(getattr(self._tasks, split)):
            yield (
                RowLocation(f"the {split} tasks of {name}", index),
                {"prompt": task.prompt, "data_source": name, "agent_name": name, "extra_info": {TASK_KEY: task.data}},
            )

    async def _list_tasks(self, key: str) -> TaskSets:
        """Load the environment in a process that ends with this call, since no run has begun to own one."""
        with tempfile.NamedTemporaryFile() as log:
            try:
                child = self.spawn(Path(log.name))
            except OSError as error:
                raise ConfigError(f"{key}.python={self._python} cannot be run: {error.strerror}.") from None
            try:
                await child.start(self.settings)
                return await child.call("list_tasks")
            except ChildFailed as error:
                cause = str(error)
            except ChildLost:
                output = log.read()[-1000:].decode(errors="replace").strip()
                cause = f"{self._python} exited while it loaded the environment. {output}"
            except TimeoutError:
                cause = "it did not load within ten minutes."
            finally:
                child.stop()
        raise ConfigError(f"{key}: {sanitize_text(cause)}")


def _find_interpreter(spec: LibrarySpec, key: str) -> str:
    library = spec.library
    python = spec.python or f".venv-{library}/bin/python"
    if not (found := shutil.which(os.path.expanduser(python))):
        raise ConfigError(
            f"{key}.python: there is no interpreter {python}. {library} needs one of its own. Run `make "
            f"install-{library}`, or: python3 -m venv .venv-{library} && .venv-{library}/bin/pip install "
            f"'{library}>={MIN_VERSIONS[library]}'"
        )
    return os.path.abspath(found)  # Not resolved: a virtual environment's interpreter is a link.
