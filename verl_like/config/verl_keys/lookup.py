"""Looks a key up in the tables, and refuses the settings that ask for an unsupported feature."""

from functools import cache
from typing import Any, NamedTuple

from verl_like.config.keys import format_value
from verl_like.config.verl_keys.no_effect import NO_EFFECT
from verl_like.config.verl_keys.patterns import expand, iter_sections, table_name
from verl_like.config.verl_keys.renamed import DUPLICATES, renamed_names
from verl_like.config.verl_keys.translation import TRANSLATED
from verl_like.config.verl_keys.unsupported import UNSUPPORTED, Unsupported
from verl_like.errors import ConfigError

_VERL_PACKAGES = ("verl.", "recipe.")


class _Switch(NamedTuple):
    """What a key turns on, and the values that leave it off."""

    unsupported: Unsupported
    off_values: tuple[Any, ...]


@cache
def _fates() -> dict[str, _Switch | None]:
    """Map each key of the tables to its switch, or to None if it is ignored at any value."""
    ignored = (*NO_EFFECT.values(), *(unsupported.details for unsupported in UNSUPPORTED))
    fates: dict[str, _Switch | None] = {name: None for patterns in ignored for name in expand(*patterns)}
    for unsupported in UNSUPPORTED:
        for pattern, off_values in unsupported.switches.items():
            fates |= dict.fromkeys(expand(pattern), _Switch(unsupported, off_values))
    return fates


def known_names() -> list[str]:
    """List verl's keys, without its prefix, as suggestions for a mistyped one."""
    names = [*renamed_names(), *DUPLICATES, *expand(*TRANSLATED), *_fates()]
    return [name.removesuffix(".*").replace(".NAME.", ".teacher_model.") for name in names]


def is_listed(name: str) -> bool:
    """Whether the tables list this very key, and not merely a dictionary that holds it."""
    return table_name(name) in _fates()


def has_no_effect(written: str, name: str, value: Any, open_dict: str = "") -> bool:
    """Whether a key that is not in the schema can be ignored. Raise ConfigError if it turns on an unsupported feature.

    `written` is the user's spelling of the key, and `name` the native one. `open_dict` is the prefix of the open
    dictionary that holds the key, if any.
    """
    if name.endswith("._target_") and not open_dict:
        if not str(value).startswith(_VERL_PACKAGES):
            raise ConfigError(f"{written}={value} names a class of your own for verl to build. That is not supported.")
        return True
    name, fates = table_name(name), _fates()
    entry = next((each for each in (name, *(f"{part}.*" for part in iter_sections(name))) if each in fates), None)
    if entry is None:
        return False
    switch = fates[entry]
    if switch and _unordered(value) not in map(_unordered, switch.off_values):
        raise ConfigError(
            f"{written}={format_value(value)} is not supported, since this is missing: {switch.unsupported.feature}. "
            f"Remove it, or set it to {format_value(switch.off_values[0])}.{switch.unsupported.advice}"
        )
    return True


def _unordered(value: Any) -> Any:
    return sorted(map(str, value)) if isinstance(value, list) else value
