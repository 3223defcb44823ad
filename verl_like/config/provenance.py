"""Where each value of a config came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from verl_like.config.schema import Config

Source = Literal["default", "preset", "file", "command line"]
KeyPath = tuple[Any, ...]


@dataclass(frozen=True)
class Given:
    """One key, as it was loaded."""

    source: Source
    written: Any  # With its interpolations, and before `auto` was decided.
    value: Any


@dataclass(frozen=True)
class Provenance:
    keys: Mapping[str, Given] = field(default_factory=dict)
    # For each value that is not to be written down: the interpolation that gave it, and the value.
    private: Mapping[KeyPath, tuple[str, Any]] = field(default_factory=dict)


def provenance_of(config: Config) -> Provenance:
    return vars(config)["provenance"] or Provenance()


def source_of(config: Config, name: str) -> Source:
    given = provenance_of(config).keys.get(name)
    return given.source if given else "default"


def is_written(config: Config, name: str) -> bool:
    """Whether the user set this key, in a file or on the command line."""
    return source_of(config, name) in ("file", "command line")
