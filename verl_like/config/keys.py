"""How a key is declared: its default, its meaning and its range, in one place."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from verl_like.errors import ConfigError, did_you_mean
from verl_like.plugins import is_import_path

AUTO = "auto"
MOST_SAMPLES, MOST_TOKENS = 2**16, 2**24  # Of one prompt, and in one sequence.


@dataclass(frozen=True)
class Rule:
    help: str
    choices: tuple[Any, ...] = ()
    importable: bool = False
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None

    def check(self, name: str, value: Any) -> None:
        if value is None or value in self.choices:
            return
        numeric = self.at_least is not None or self.above is not None
        if self.choices and not (numeric and not isinstance(value, str)):
            if self.importable and is_import_path(value):
                return
            options = [str(choice) for choice in self.choices]
            options += ["a number"] * numeric + ["path/file.py:name"] * self.importable
            nearest = did_you_mean(str(value), map(str, self.choices))
            raise ConfigError(f"{name}={value} is not one of {', '.join(options)}.{nearest}")
        if isinstance(value, float) and math.isnan(value):
            raise ConfigError(f"{name}={value} must be a number.")
        if self.at_least is not None and value < self.at_least:
            raise ConfigError(f"{name}={value} must be at least {self.at_least}.")
        if self.above is not None and value <= self.above:
            raise ConfigError(f"{name}={value} must be above {self.above}.")
        if self.at_most is not None and value > self.at_most:
            raise ConfigError(f"{name}={value} must be at most {self.at_most}.")


def key(default: Any, help: str, **limits: Any) -> Any:
    metadata = {"rule": Rule(help, **limits)}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def section(kind: type, **defaults: Any) -> Any:
    return field(default_factory=lambda: kind(**defaults))


def leaves(node: Any, prefix: str = "") -> Iterator[tuple[str, Any, Rule]]:
    """The dotted name, value and rule of every key under a config object."""
    for entry in fields(node):
        value = getattr(node, entry.name)
        if is_dataclass(value):
            yield from leaves(value, f"{prefix}{entry.name}.")
        else:
            yield prefix + entry.name, value, entry.metadata["rule"]
