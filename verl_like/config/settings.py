"""Serializes a config for files, loggers and reports. All of them go through here, so that none holds a secret.

A value that came from the environment is written as it was given, `${oc.env:NAME}`. A literal under a key that is named
like a secret is written as `<redacted>`, and loading that config asks for the value again.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import reduce
from operator import getitem
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_like.config.defaults import DEFAULTS
from verl_like.config.files.trees import KeyPath, iter_leaves, map_leaves
from verl_like.config.provenance import PrivateValue, provenance_of
from verl_like.config.schema import Config
from verl_like.config.secrets import REDACTED, is_secret, is_secret_name, register_secret
from verl_like.errors import ConfigError

_ENV_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?(\w+)")
# `${oc.env:NAME,DEFAULT}`, whose default may be the secret itself.
_ENV_WITH_DEFAULT = re.compile(r"""(\$\{\s*oc\.env\s*:\s*\w+)\s*,(?!\s*(null|''|"")?\s*\})[^${}]*\}""")
_TAINT = "\0"


def as_tree(config: Config) -> dict[str, Any]:
    """Serialize a config as nested dicts, with no secret, and with literal `${` escaped for OmegaConf to read back."""
    return _serialize(config, escape=True)


def as_dict(config: Config) -> dict[str, Any]:
    """Serialize a config as a flat dict by dotted key, with no secret."""
    return flatten_tree(_serialize(config, escape=False))


def escape_interpolations(text: str) -> str:
    """Escape each `${` in a text, so that OmegaConf reads the text back as it is."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def flatten_tree(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a whole config's nested dicts into a flat dict by dotted key. Open dictionaries stay nested."""
    return {name: reduce(getitem, name.split("."), tree) for name in DEFAULTS}


def redact_written_value(name: str, written: Any) -> Any:
    """Redact the secrets in one key's value as the user wrote it. An `oc.env` interpolation only loses its default."""

    def redact(path: KeyPath, value: Any) -> Any:
        if not _is_secret(path, value):
            return value
        return _drop_env_default(value) if _ENV_VARIABLE.search(str(value)) else REDACTED

    return map_leaves(redact, written, tuple(name.split(".")))


def redact_document(document: Any) -> Any:
    """Redact the secrets of a parsed tool, MCP or interaction config, and those among a command's arguments."""
    leaves = dict(iter_leaves(document))

    def redact(path: KeyPath, value: Any) -> Any:
        if "tool_schema" in path:  # Its names are those of a tool's parameters.
            return value
        names = list(path[2:])  # A server's own name says nothing of its keys.
        if path[-2:-1] == ("args",) and isinstance(path[-1], int):
            option, has_value, _ = str(value).partition("=") if "=" in str(value) else str(value).partition(": ")
            before = str(leaves.get((*path[:-1], path[-1] - 1), ""))
            follows_option = before.startswith("-") and "=" not in before and not str(value).startswith("-")
            names += [option] * bool(has_value) + [before] * follows_option
        if not is_secret(names, value):
            return value
        return _drop_env_default(value) if _ENV_VARIABLE.search(str(value)) else REDACTED

    return map_leaves(redact, document)


def redact_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Redact settings by dotted key that were stored with their secrets."""

    def redact(path: KeyPath, value: Any) -> Any:
        return REDACTED if _is_secret(path, value) and not _ENV_VARIABLE.search(str(value)) else value

    return {name: map_leaves(redact, value, tuple(name.split("."))) for name, value in settings.items()}


def register_unresolved_secrets(unresolved: Any) -> None:
    """Register the secrets of a tree with unresolved interpolations, and those of the variables that it reads."""
    for path, value in iter_leaves(unresolved):
        for variable in _ENV_VARIABLE.findall(str(value)):
            if variable in os.environ and (is_secret_name(variable) or _is_secret(path, os.environ[variable])):
                register_secret(os.environ[variable])
        if _is_secret(path, value) and "${" not in str(value):
            register_secret(value)


def check_nothing_redacted(unresolved: Any) -> None:
    """Refuse a tree that still holds a saved config's placeholder for a secret."""
    for path, value in iter_leaves(unresolved):
        if value == REDACTED:
            name = ".".join(map(str, path))
            raise ConfigError(
                f"{name} is a secret, so it was left out of the saved config. Give it again, as in "
                f"'++{name}=${{oc.env:NAME}}'."
            )


def find_private_values(unresolved: dict[str, Any], config: Config) -> dict[KeyPath, PrivateValue]:
    """Find the interpolated values that depend on the environment or on a secret.

    `unresolved` is the tree that `config` was resolved from.
    """

    def is_private(path: KeyPath, value: Any) -> bool:
        return "oc.env" in value if _is_interpolation(value) else _is_secret(path, value)

    if not any(is_private(path, value) for path, value in iter_leaves(unresolved)):
        return {}
    # Taint tracking: with a marker in place of each private value, resolving shows which others are made from one.
    tainted = OmegaConf.create(map_leaves(lambda path, value: _TAINT if is_private(path, value) else value, unresolved))
    resolved = asdict(config)
    private: dict[KeyPath, PrivateValue] = {}
    for path, value in iter_leaves(unresolved):
        if _is_interpolation(value) and _is_tainted(tainted, path):
            with suppress(LookupError, TypeError):
                private[path] = PrivateValue(value, reduce(getitem, path, resolved))
    return private


def _serialize(config: Config, escape: bool) -> dict[str, Any]:
    private = provenance_of(config).private

    def visit(node: Any, path: KeyPath) -> Any:
        if path in private and private[path].value == node:
            interpolation = private[path].interpolation
            return _drop_env_default(interpolation) if _is_secret(path, node) else interpolation
        if isinstance(node, dict):
            return {name: visit(child, (*path, name)) for name, child in node.items()}
        if isinstance(node, list | tuple):
            return [visit(child, (*path, index)) for index, child in enumerate(node)]
        if _is_secret(path, node):
            register_secret(node)
            return REDACTED
        return escape_interpolations(node) if escape and isinstance(node, str) else node

    return visit(asdict(config), ())


def _is_interpolation(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def _is_tainted(tainted: Any, path: KeyPath) -> bool:
    try:
        return repr(_TAINT)[1:-1] in repr(reduce(getitem, path, tainted))
    except OmegaConfBaseException:  # It needed a private value to resolve at all.
        return True


def _drop_env_default(interpolation: str) -> str:
    return _ENV_WITH_DEFAULT.sub(r"\1}", interpolation)


def _is_secret(path: KeyPath, value: Any) -> bool:
    """`is_secret` by the user-defined end of the path. No schema key holds a secret: data.prompt_key names a column."""
    names = [str(name) for name in path]
    if names[:2] == ["data", "answer_types"]:  # Its keys are columns, such as "Issue key".
        return False
    schema_depth = next((depth for depth in range(len(names), 0, -1) if ".".join(names[:depth]) in DEFAULTS), 0)
    if names[:1] == ["roles"]:  # A role's name, which may be `secret_keeper`, says nothing of its keys.
        schema_depth = 2
    return is_secret(names[schema_depth:], value)
