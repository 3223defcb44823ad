"""The one place where settings become text. No secret passes it.

A value that came from the environment is written as it was given, `${oc.env:NAME}`. A literal under a key that is named
like a secret is written as `<redacted>`, and a config that holds that asks for the value.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import reduce
from operator import getitem
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_like.config.defaults import DEFAULTS
from verl_like.config.provenance import KeyPath, provenance_of
from verl_like.config.schema import Config
from verl_like.config.secrets import REDACTED, is_secret, names_a_secret, remember
from verl_like.errors import ConfigError

_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?(\w+)")
# Its default may be the secret itself.
_WITH_DEFAULT = re.compile(r"""(\$\{\s*oc\.env\s*:\s*\w+)\s*,(?!\s*(null|''|"")?\s*\})[^${}]*\}""")
_MARK = "\0"


def as_tree(config: Config) -> dict[str, Any]:
    """For a file that OmegaConf is to read."""
    return _written(config, escape=True)


def as_dict(config: Config) -> dict[str, Any]:
    return by_dotted_name(_written(config, escape=False))


def by_dotted_name(tree: Mapping[str, Any]) -> dict[str, Any]:
    return {name: reduce(getitem, name.split("."), tree) for name in DEFAULTS}


def without_secrets(name: str, written: Any) -> Any:
    """Of a key's value as it was written, with its interpolations."""

    def leaf(path: KeyPath, value: Any) -> Any:
        if not _is_secret(path, value):
            return value
        return _WITH_DEFAULT.sub(r"\1}", value) if _VARIABLE.search(str(value)) else REDACTED

    return _mapped(leaf, written, tuple(name.split(".")))


def redacted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Of settings by dotted name that were stored with their secrets."""

    def leaf(path: KeyPath, value: Any) -> Any:
        return REDACTED if _is_secret(path, value) and not _VARIABLE.search(str(value)) else value

    return {name: _mapped(leaf, value, tuple(name.split("."))) for name, value in settings.items()}


def _written(config: Config, escape: bool) -> dict[str, Any]:
    sources = provenance_of(config).private

    def visit(node: Any, path: KeyPath) -> Any:
        if path in sources and sources[path][1] == node:
            return _WITH_DEFAULT.sub(r"\1}", sources[path][0]) if _is_secret(path, node) else sources[path][0]
        if isinstance(node, dict):
            return {name: visit(child, (*path, name)) for name, child in node.items()}
        if isinstance(node, list | tuple):
            return [visit(child, (*path, number)) for number, child in enumerate(node)]
        if _is_secret(path, node):
            remember(node)
            return REDACTED
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", node) if escape and isinstance(node, str) else node

    return visit(asdict(config), ())


def note_secrets(given: Any) -> None:
    """Have messages hide the secrets of a tree whose interpolations are not resolved yet."""
    for path, value in _walk(given):
        for variable in _VARIABLE.findall(str(value)):
            if variable in os.environ and (names_a_secret(variable) or _is_secret(path, os.environ[variable])):
                remember(os.environ[variable])
        if _is_secret(path, value) and "${" not in str(value):
            remember(value)


def check_none_is_redacted(given: Any) -> None:
    for path, value in _walk(given):
        if value == REDACTED:
            name = ".".join(map(str, path))
            raise ConfigError(
                f"{name} is a secret, so it was left out of the saved config. Give it again, as in "
                f"'++{name}=${{oc.env:NAME}}'."
            )


def private_values(given: dict[str, Any], config: Config) -> dict[KeyPath, tuple[str, Any]]:
    """Those that come from the environment or a secret, each with its interpolation.

    `given` is the tree that `config` was resolved from.
    """

    def is_private(path: KeyPath, value: Any) -> bool:
        return "oc.env" in value if isinstance(value, str) and "${" in value else _is_secret(path, value)

    if not any(is_private(*each) for each in _walk(given)):
        return {}
    # With marks in their places, it shows which other values are made from them.
    marked = OmegaConf.create(_mapped(lambda path, value: _MARK if is_private(path, value) else value, given, ()))
    final, found = asdict(config), dict[KeyPath, tuple[str, Any]]()
    for path, value in _walk(given):
        if isinstance(value, str) and "${" in value:
            is_made_of_one = True
            with suppress(OmegaConfBaseException):
                is_made_of_one = repr(_MARK)[1:-1] in repr(reduce(getitem, path, marked))
            with suppress(LookupError, TypeError):
                found |= {path: (value, reduce(getitem, path, final))} if is_made_of_one else {}
    return found


def _is_secret(path: KeyPath, value: Any) -> bool:
    """No key of the schema's own holds one: data.prompt_key names a column."""
    names = [str(name) for name in path]
    own = next((count for count in range(len(names), 0, -1) if ".".join(names[:count]) in DEFAULTS), 0)
    return is_secret(names[own:], value)


def _walk(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _walk(child, (*path, name))
    else:
        yield path, node


def _mapped(function: Callable[[KeyPath, Any], Any], node: Any, path: KeyPath) -> Any:
    if isinstance(node, dict):
        return {name: _mapped(function, child, (*path, name)) for name, child in node.items()}
    if isinstance(node, list):
        return [_mapped(function, child, (*path, number)) for number, child in enumerate(node)]
    return function(path, node)
