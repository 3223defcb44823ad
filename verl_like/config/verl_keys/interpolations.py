"""Translates the interpolations that name verl's keys."""

import re
from typing import Any

import yaml

from verl_like.config.defaults import DEFAULTS
from verl_like.config.files.limits import MAX_DEPTH
from verl_like.config.verl_keys.renamed import native_name
from verl_like.config.verl_keys.script import Script

_KEY = re.compile(r"(\$\{(?:oc\.select:\s*)?)(\w[\w.]*)(?=\s*[,}])")
# A value that is all one `${key}` or `${oc.select:key,default}`.
_REFERENCE = re.compile(r"\$\{(?:oc\.select:\s*)?(\w[\w.]*)\s*(?:,\s*([\w.\- ]*|\[\]|\{\}|\$\{.*\}))?\}")
_MAX_COPIED_CHARACTERS = 4096  # Copies are made before the limits on a config's expanded size are checked.
_NATIVE_SECTIONS = {name.rpartition(".")[0] for name in DEFAULTS}


def translate_interpolations(script: Script) -> None:
    """Rename the keys in interpolations. One that names a key of verl's alone is resolved, as that key is dropped."""
    values = {entry.name: entry.value for entry in script.entries if len(str(entry.value)) <= _MAX_COPIED_CHARACTERS}
    for entry in list(script.entries):
        if not isinstance(entry.value, str) or "${" not in entry.value:
            continue
        entry.value = _resolve(entry.value, values)
        reference = _REFERENCE.fullmatch(str(entry.value))
        # verl's default of one key is another key, and both have one name here.
        if reference and native_name(reference[1]) == entry.name and reference[1] != entry.written:
            script.entries.remove(entry)
        elif isinstance(entry.value, str):
            entry.value = _KEY.sub(lambda match: match[1] + native_name(match[2]), entry.value)


def _resolve(value: Any, values: dict[str, Any]) -> Any:
    """Follow references for as long as they lead to keys that are not in the schema."""
    for _ in range(MAX_DEPTH):
        reference = _REFERENCE.fullmatch(value) if isinstance(value, str) else None
        if not reference:
            break
        name, default = native_name(reference[1]), reference[2]
        if name in DEFAULTS or name in _NATIVE_SECTIONS or (name not in values and default is None):
            break
        value = values[name] if name in values else _parse(default)
    return value


def _parse(text: str) -> Any:
    """Parse the default of an `oc.select`. YAML reads a further interpolation as the text that it is."""
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError):
        return text
