"""`fit`'s arguments as config keys, and the keys that `fit` chooses where the caller has not."""

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from operator import attrgetter
from typing import Any

import torch.distributed as dist
from omegaconf import OmegaConf

from verl_like.config import Config
from verl_like.config.checks import check_consistency, check_values
from verl_like.config.provenance import source_of
from verl_like.config.sections.data import is_supervised
from verl_like.config.settings import escape_interpolations
from verl_like.data.sources import open_sources
from verl_like.errors import ConfigError
from verl_like.job.placement import world_size
from verl_like.platforms import get_platform

Settings = dict[str, Any]
"""Values by dotted key, as a config file holds them."""

BATCH_SIZE_KEY = "data.train_batch_size"
ROWS_PER_WORKER = 8
_MIN_RL_STEPS = 30


def read_config_argument(config: Any) -> Settings:
    """Turn `fit`'s `config` into settings. Its text stays text: `${...}` is not interpolated."""
    if OmegaConf.is_dict(config):
        config = OmegaConf.to_container(config, resolve=True)
    if config is None:
        return {}
    if not isinstance(config, Mapping):
        raise ConfigError(
            f'config must be a dict of keys, such as {{"actor.optim.lr": 1e-5}}, not {type(config).__name__}. '
            "For overrides, a file or a Config, call verl_like.train(verl_like.load_config(...))."
        )
    return {str(name).lstrip("+"): to_setting(value, str(name)) for name, value in config.items()}


def to_setting(value: Any, name: str) -> Any:
    """Convert a value to the types of a config file. `name` is its key, for errors."""
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | os.PathLike):
        return escape_interpolations(str.__str__(os.fspath(value)))
    if isinstance(value, Mapping):
        return {key: to_setting(entry, f"{name}.{key}") for key, entry in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_setting(entry, name) for entry in value]
    if value is None or isinstance(value, int | float):
        return value
    remedy = (
        "Name it as path/file.py:name, or use it inside a function that you pass as reward or dataflow."
        if callable(value)
        else "To give an object to a reward or a dataflow, use a closure or functools.partial."
    )
    raise ConfigError(
        f"config has an object of type {type(value).__name__} for {name}. The run saves its config, so a value must "
        f"be text, a number, None, or a list or dict of those. {remedy}"
    )


def is_given(config: Config, name: str) -> bool:
    """Whether the key is in `fit`'s `config`, in any spelling. Those count as the command line."""
    return source_of(config, name) == "command line"


def check_given_once(config: Config, name: str, argument: str, value: Any) -> None:
    """Refuse a key in `config` that would override the value of one of `fit`'s arguments."""
    if is_given(config, name) and attrgetter(name)(config) != value:
        raise ConfigError(f"config sets {name}, and so does the argument {argument}. Remove one of them.")


def choose_launcher(config: Config) -> Settings:
    """Choose the local launcher, which starts sooner, for a run that has one worker on this machine."""
    if is_given(config, "trainer.launcher") or _has_ray_cluster() or dist.is_initialized():
        return {}
    if _count_workers(config) > 1:
        return {}
    local = replace(config, trainer=replace(config.trainer, launcher="local"))
    try:
        check_values(local)
        check_consistency(local)
    except ConfigError:  # A role has a pool of its own.
        return {}
    return {"trainer.launcher": "local"}


def choose_batch_size_and_length(config: Config, train_files: list[str]) -> Settings:
    """Choose a batch size that suits the workers and the data, and for RL a length of the run to go with it.

    With a batch size in `config` nothing is chosen, so that those keys train as they do on the command line.
    """
    if is_given(config, BATCH_SIZE_KEY):
        return {}
    batch_size = ROWS_PER_WORKER * _count_workers(config)
    records = _read_records(config, train_files)
    num_rows = sum(1 for _ in islice(records, batch_size * _MIN_RL_STEPS))  # More would change no choice.
    chosen = {BATCH_SIZE_KEY: min(batch_size, num_rows or batch_size)}
    if is_supervised(config.data) or config.trainer.total_epochs or config.trainer.total_training_steps:
        return chosen
    if num_rows == batch_size * _MIN_RL_STEPS:
        return chosen | {"trainer.total_epochs": 1}
    return chosen | {"trainer.total_training_steps": _MIN_RL_STEPS} if num_rows else chosen


def choose_answer_column(config: Config, train_files: list[str]) -> Settings:
    """Have the built-in scorer read the column `answer`, if nothing else could score the rows."""
    reward = config.reward
    has_other_reward = reward.custom_reward_function.path or reward.reward_model.enable or reward.judge.rubric
    if has_other_reward or not reward.required or is_supervised(config.data) or is_given(config, "data.answer_key"):
        return {}
    first = next(_read_records(config, train_files), {})
    return {"data.answer_key": "answer"} if "answer" in first and "reward_model" not in first else {}


def _read_records(config: Config, train_files: list[str]) -> Iterator[dict[str, Any]]:
    sources = open_sources([(name, "train") for name in train_files], config.data)
    return (record for source in sources for _, record in source)


def _count_workers(config: Config) -> int:
    return world_size(config, "trainer", get_platform(config.trainer.device))


def _has_ray_cluster() -> bool:
    ray = sys.modules.get("ray")
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local") or bool(ray and ray.is_initialized())
