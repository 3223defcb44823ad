"""The settings of all of a config's sources, while verl's keys among them are translated."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from verl_like.config.defaults import DEFAULTS
from verl_like.config.keys import format_value
from verl_like.config.presets import PRESETS
from verl_like.config.verl_keys.renamed import PREFIX, native_name
from verl_like.errors import ConfigError


@dataclass(eq=False)
class Entry:
    """One setting of one layer."""

    layer: int
    written: str  # The key as the user spelled it.
    name: str  # The key once it is renamed.
    value: Any
    is_users: bool = True  # False for one that a translation has added.

    @property
    def spelling(self) -> str:
        """The key as the user spelled it, without verl's prefix."""
        return self.written.removeprefix(PREFIX)

    def __str__(self) -> str:
        return f"{self.written}={format_value(self.value)}"


class Script:
    """Settings in order of precedence, the last of a key winning. A key is named as it is once renamed."""

    def __init__(self, layers: list[list[tuple[str, Any]]]) -> None:
        self.entries = [
            Entry(index, written, native_name(written), value)
            for index, settings in enumerate(layers)
            for written, value in settings
        ]
        self.ignored: list[str] = []  # The keys that were removed for having no effect, as they were spelled.

    def find(self, name: str) -> Entry | None:
        """Return the setting of a key that wins, if the user has set it."""
        return next((entry for entry in reversed(self.entries) if entry.name == name), None)

    def get(self, name: str, default: Any = None) -> Any:
        """Return the user's value of a key, or else the preset's, the schema's default, or `default`."""
        if entry := self.find(name):
            return entry.value
        preset = self.find("algorithm.name")
        return PRESETS.get(str(preset.value) if preset else "", {}).get(name, DEFAULTS.get(name, default))

    def get_flag(self, name: str, default: bool) -> bool:
        """Return the value of a key of verl's that must be true or false. Null is `default`."""
        value = self.get(name)
        if value not in (True, False, None):
            raise ConfigError(f"{self.find(name)} must be true or false.")
        return default if value is None else bool(value)

    def get_number(self, name: str, default: Any = None) -> Any:
        """Return the value of a key that another is computed from, and so must be a number. Null is `default`."""
        value = self.get(name)
        if value is not None and (not isinstance(value, int | float) or not abs(value) < float("inf")):
            raise ConfigError(f"{self.find(name)} must be a plain number, since another key is computed from it.")
        return default if value is None else value

    def remove(self, *names: str) -> None:
        """Remove every setting of these keys."""
        self.entries = [entry for entry in self.entries if entry.name not in names]

    def remove_through(self, last: Entry) -> None:
        """Remove a setting and the earlier ones of its key, which then has its default."""
        index = self.entries.index(last) + 1
        self.entries[:index] = [entry for entry in self.entries[:index] if entry.name != last.name]

    def ignore(self, *names: str) -> None:
        """Remove every setting of these keys, and report them as having no effect."""
        self.ignored += [entry.written for entry in self.entries if entry.name in names]
        self.remove(*names)

    def add(self, cause: Entry, settings: Mapping[str, Any]) -> None:
        """Add native settings with the precedence of the setting that they translate."""
        index = self.entries.index(cause)
        self.entries[index:index] = [
            Entry(cause.layer, name, name, value, is_users=False) for name, value in settings.items()
        ]

    def imply(self, cause: Entry, settings: Mapping[str, Any]) -> None:
        """Add those of the native settings whose keys the user has not set."""
        self.add(cause, {name: value for name, value in settings.items() if not self.find(name)})

    def rename(self, name: str, native: str) -> None:
        """Give the value of verl's key `name`, if it is set, to a native key."""
        if entry := self.find(name):
            self.add(entry, {native: entry.value})
            self.remove(name)
