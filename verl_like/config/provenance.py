"""Records where each value of a config came from."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from verl_like.config.files.trees import KeyPath, iter_leaves
from verl_like.config.keys import iter_keys
from verl_like.config.schema import Config

Source = Literal["default", "preset", "file", "command line"]


@dataclass(frozen=True)
class LoadedKey:
    """One key's source and value, at the time that the config was loaded."""

    source: Source
    written: Any  # With its interpolations, and before `auto` was resolved.
    value: Any


class PrivateValue(NamedTuple):
    """A value that is saved as it was written: one made from the environment or a secret, or a model's name."""

    interpolation: str
    value: Any


@dataclass(frozen=True)
class Provenance:
    """How a config was loaded: each key by its dotted name, and the values that must never be saved."""

    keys: Mapping[str, LoadedKey] = field(default_factory=dict)
    private: Mapping[KeyPath, PrivateValue] = field(default_factory=dict)
    command_line: frozenset[KeyPath] = frozenset()  # The values that it sets.
    saved_run: Path | None = None  # The run directory whose config.yaml was loaded, if one was.
    relocated: frozenset[KeyPath] = frozenset()  # The paths that were rewritten, so that they name the same files.
    # The names of the functions that a program passed beside the config, by their use, and the files that define them.
    objects: Mapping[str, str] = field(default_factory=dict)
    object_files: tuple[Path, ...] = ()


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


def iter_settings(config: Config) -> Iterator[tuple[KeyPath, Any]]:
    """Yield every single value of a config with its path, which goes on into lists and open dictionaries."""
    for name, value, _ in iter_keys(config):
        yield from iter_leaves(value, tuple(name.split(".")))


def is_from_file(config: Config, path: KeyPath) -> bool:
    """Whether a config file set the value at this path. A file and the command line may each fill part of a dict."""
    provenance = provenance_of(config)
    names = (".".join(map(str, path[:depth])) for depth in range(1, len(path) + 1))
    loaded = next((provenance.keys[name] for name in names if name in provenance.keys), None)
    if loaded and loaded.source == "command line" and isinstance(loaded.value, dict):
        return not any(path[:depth] in provenance.command_line for depth in range(len(path) + 1))
    return bool(loaded and loaded.source == "file")


def with_provenance(config: Config, **changes: Any) -> Config:
    """Return a config with the same sections, and these fields of its provenance changed."""
    return replace(config, provenance=replace(provenance_of(config), **changes))


def with_value(config: Config, path: KeyPath, value: Any, *, saved_as: str | None = None) -> Config:
    """Return a config with another value at `path`. Only the sections that lead there are copied.

    With `saved_as`, files and loggers get that text in place of the value, or else the interpolation that they got.
    """

    def assign(node: Any, rest: KeyPath) -> Any:
        if not rest:
            return value
        node = copy.copy(node)
        children = node if isinstance(node, dict | list) else vars(node)
        children[rest[0]] = assign(children[rest[0]], rest[1:])
        return node

    if saved_as is not None:
        private = dict(provenance_of(config).private)
        earlier = private.get(path)
        is_private = earlier and earlier.value == saved_as
        private[path] = PrivateValue(earlier.interpolation if earlier and is_private else saved_as, value)
        config = with_provenance(config, private=private)
    return assign(config, path)
