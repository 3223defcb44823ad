"""Saves a config as a file that can start another run, and reads such a file back.

The file holds every resolved value, and under `sources` where each came from. Reading it recovers only what the user
wrote or has edited since, so that derived values are derived again.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from verl_like.config import settings
from verl_like.config.defaults import DEFAULTS, resolved_defaults
from verl_like.config.derived import DERIVED_DEFAULTS
from verl_like.config.keys import iter_keys, set_key
from verl_like.config.presets import PRESETS
from verl_like.config.provenance import is_set_by_user, provenance_of
from verl_like.config.schema import Config
from verl_like.errors import ConfigError

SOURCES = "sources"
ORIGIN = "origin"

_VAL_TEMPERATURE = "rollout.val_kwargs.temperature"
# A config.yaml of run format 1 has no `sources`, and a few more keys than this. No user writes so many.
_MIN_KEYS_IN_FORMAT_1 = 340
# These override other keys, so `sources` always keeps their values, to tell when one has been edited.
_OVERRIDING_KEYS = ("algorithm.name", "actor.clip_ratio")
_INTERPOLATION = re.compile(r"\$\{(\.?)([\w.]+)\}")


def as_yaml(config: Config, working_directory: Path | None = None) -> str:
    """Serialize a config, with its `sources` and with no secret, as a file that `--config-name` can load.

    A run gives its `working_directory`, from which the file's relative paths then start.
    """
    tree = settings.as_tree(config)
    saved_values = settings.flatten_tree(tree)
    loaded = provenance_of(config).keys
    sources: dict[str, Any] = {}
    for name, value, _ in iter_keys(config):
        if name not in loaded or loaded[name].value != value:  # A program has set it, which reads back as an edit.
            continue
        source = loaded[name].source
        written = settings.redact_written_value(name, loaded[name].written)
        if not is_set_by_user(config, name):
            if saved_values[name] != resolved_defaults()[name]:
                sources[name] = {"from": source, "value": saved_values[name]}
        elif written == saved_values[name] and name not in _OVERRIDING_KEYS:
            sources[name] = source
        else:
            sources[name] = {"from": source, "written": written, "value": saved_values[name]}
    tree[SOURCES] = sources
    if working_directory:
        directory = settings.escape_interpolations(str(working_directory))
        tree[ORIGIN] = {"working_directory": directory, "run_directory": saved_values["trainer.default_local_dir"]}
    return _dump(tree)


def _dump(tree: dict[str, Any]) -> str:
    """Write YAML for OmegaConf to read, with libyaml where it can: OmegaConf's own writer is ten times slower."""
    try:
        return yaml.dump(tree, Dumper=_Dumper, allow_unicode=True, sort_keys=False)
    except (yaml.YAMLError, UnicodeEncodeError):  # A program has set a Path, or a name is not valid Unicode.
        return OmegaConf.to_yaml(tree)


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """A dumper with no anchors, which quotes the text that only OmegaConf would read as a number, such as 1e-3."""

    def ignore_aliases(self, _: Any) -> bool:
        return True


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d._]+[eE][-+]?\d+$"), "-+.0123456789")


def is_saved_config(values: dict[str, Any], sources: Any) -> bool:
    """Whether a run saved this file, given its values by dotted key and its `sources` entry, if any."""
    return sources is not None or len(values.keys() & DEFAULTS.keys()) >= _MIN_KEYS_IN_FORMAT_1


def recover_user_settings(values: dict[str, Any], sources: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """From a saved config's values by dotted key, return what the user first wrote, and what they have edited since."""
    if sources is None:
        sources = _infer_format_1_sources(values)
    if not isinstance(sources, dict):
        raise ConfigError(f"`{SOURCES}` in a saved config says where its values came from. Restore it, or remove it.")
    written: dict[str, Any] = {}
    edited: dict[str, Any] = {}
    for name, value in values.items():
        entry = sources.get(name)
        if isinstance(entry, str):
            written[name] = value
        elif isinstance(entry, dict) and entry.get("value") == value:
            if "written" in entry:
                written[name] = entry["written"]
        elif entry or name not in DEFAULTS or value != resolved_defaults()[name]:
            edited[name] = value
    return written, edited


def _infer_format_1_sources(values: dict[str, Any]) -> dict[str, Any]:
    """Infer the `sources` that format 1 lacks. A value counts as derived if the file's other values would give it."""
    preset = PRESETS.get(str(values.get("algorithm.name")), {})
    sources: dict[str, Any] = {}
    for name, value in values.items():
        default = preset.get(name, DEFAULTS.get(name))
        derivable = [_resolve_default(default, name, values)]
        if name in DERIVED_DEFAULTS and name not in preset:
            rule_inputs = values
            # Format 1's default validation temperature was 0, so a 0 does not show that greedy decoding was asked for.
            if name.endswith(".do_sample") and not values.get(_VAL_TEMPERATURE):
                rule_inputs = values | {_VAL_TEMPERATURE: None}
            derivable.append(_apply_rule(DERIVED_DEFAULTS[name], rule_inputs))
        # Format 1's defaults for these two keys meant "off", though it gave the model the tools that were listed.
        if (name, value) == ("trainer.test_freq", -1) and name not in preset:
            derivable.append(value)
        if name == "rollout.multi_turn.enable" and values.get("rollout.multi_turn.tools"):
            derivable.append(value)
        is_derived = value in derivable or (value == [] and default is None)
        sources[name] = {"value": value} if is_derived else "file"
    return sources


def _resolve_default(default: Any, name: str, values: dict[str, Any]) -> Any:
    """Resolve the interpolations in the default of the key `name` against `values`."""

    def look_up(match: re.Match[str]) -> Any:
        is_relative, target = match.groups()
        return values.get(f"{name.rpartition('.')[0]}.{target}" if is_relative else target)

    if not isinstance(default, str):
        return default
    whole = _INTERPOLATION.fullmatch(default)
    return look_up(whole) if whole else _INTERPOLATION.sub(lambda match: str(look_up(match)), default)


def _apply_rule(rule: Callable[[Config], Any], values: dict[str, Any]) -> Any:
    """Compute a derived default for the config that has these values."""
    config = Config()
    for name in values.keys() & DEFAULTS.keys():
        set_key(config, name, values[name])
    try:
        return rule(config)
    except TypeError:  # A value of the wrong type, which loading is about to name.
        return None
