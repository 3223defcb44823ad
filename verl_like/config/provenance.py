"""Records where each value of a config came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from verl_like.config.files.trees import KeyPath
from verl_like.config.schema import Config

Source = Literal["default", "preset", "file", "command line"]


@dataclass(frozen=True)
class LoadedKey:
    """One key's source and value, at the time that the config was loaded."""

    source: Source
    written: Any  # With its interpolations, and before `auto` was resolved.
    value: Any


class PrivateValue(NamedTuple):
    """A value that is made from the environment or a secret, and so is saved as its interpolation."""

    interpolation: str
    value: Any


@dataclass(frozen=True)
class Provenance:
    """How a config was loaded: each key by its dotted name, and the values that must never be saved."""

    keys: Mapping[str, LoadedKey] = field(default_factory=dict)
    private: Mapping[KeyPath, PrivateValue] = field(default_factory=dict)


def provenance_of(config: Config) -> Provenance:
    """Return a config's provenance, which is empty if the config was constructed and not loaded."""
    return vars(config)["provenance"] or Provenance()


def source_of(config: Config, name: str) -> Source:
    """Return the source that set the key with this dotted name."""
    loaded = provenance_of(config).keys.get(name)
    return loaded.source if loaded else "default"


def is_set_by_user(config: Config, name: str) -> bool:
    """Whether the user set this key, in a file or on the command line."""
    return source_of(config, name) in ("file", "command line")
