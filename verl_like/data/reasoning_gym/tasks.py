"""Building a reasoning-gym dataset from a task's name and settings."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from datetime import date
from enum import Enum
from typing import Any


def list_tasks() -> list[str]:
    """List the names of the installed tasks. `composite` is none: it mixes others."""
    from reasoning_gym.factory import DATASETS

    return sorted(DATASETS.keys() - {"composite"})


def get_default_settings(task: str) -> dict[str, Any]:
    """Return a task's own settings, with their defaults."""
    from reasoning_gym.factory import DATASETS

    config = DATASETS[task][1]()
    return {field.name: getattr(config, field.name) for field in fields(config) if field.name not in ("seed", "size")}


def create_dataset(task: str, settings: Mapping[str, Any], seed: int = 0, size: int = 1) -> Any:
    """Build a task's dataset, which generates its items and scores answers to them."""
    import reasoning_gym

    defaults = get_default_settings(task)
    converted = {name: _convert(value, defaults[name]) for name, value in settings.items()}
    return reasoning_gym.create_dataset(task, seed=seed, size=size, **converted)


def _convert(value: Any, default: Any) -> Any:
    """Give a value from YAML the type of the setting's default, where YAML has no such type."""
    if isinstance(default, Enum) or (isinstance(default, tuple) and isinstance(value, list)):
        return type(default)(value)
    if isinstance(default, date):
        return date.fromisoformat(value)
    if is_dataclass(default) and not isinstance(default, type) and isinstance(value, dict):
        return replace(default, **value)
    return value
