"""Loads a config: the defaults, then the preset, the config file and the command-line overrides."""

import copy
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_like.config import verl_keys
from verl_like.config.defaults import DEFAULTS, default_tree
from verl_like.config.derived import finalize
from verl_like.config.files import saved
from verl_like.config.files.limits import MAX_DEPTH, check_interpolations, check_size
from verl_like.config.files.reading import read_config
from verl_like.config.keys import iter_keys
from verl_like.config.precedence import Layer, Setting, order_assignments
from verl_like.config.presets import PRESETS
from verl_like.config.provenance import LoadedKey, Provenance, Source
from verl_like.config.schema import Config
from verl_like.config.secrets import is_secret_name, sanitize_text
from verl_like.config.settings import (
    check_nothing_redacted,
    find_private_values,
    flatten_tree,
    register_unresolved_secrets,
)
from verl_like.config.unused import find_unused_keys
from verl_like.errors import ConfigError, did_you_mean

logger = logging.getLogger(__name__)

_CHOICES = {name: spec.choices for name, _, spec in iter_keys(Config())} | {"algorithm.name": tuple(PRESETS)}
# An open dictionary is a key whose value is a dict of the user's own arguments, whatever their names.
_OPEN_DICT_PREFIXES = tuple(f"{name}." for name, value in DEFAULTS.items() if isinstance(value, dict))
# The open dictionaries that `verl_keys` lists entries of, which must therefore be looked up one by one.
_SCREENED_DICTS = ("override_transformer_config", "engine_kwargs.vllm", "model.override_config")
# A sentence has commas, braces and backslashes, which Hydra's grammar would take for its own.
_UNQUOTED_PROSE = re.compile(r"""\+*(?P<name>data\.instruction)=(?!(?i:null)$|'.*'$|".*"$)(?P<value>.+)""", re.DOTALL)


def load_config(overrides: Iterable[str] = (), config_name: str = "ppo_trainer") -> Config:
    """Load and validate a config, or raise ConfigError. `config_name` is a built-in name or a YAML file's path."""
    return ConfigLoader(tuple(overrides), config_name).load()


@dataclass(frozen=True)
class ConfigLoader:
    """The overrides and the config name of a command, from which its config can be loaded any number of times."""

    overrides: tuple[str, ...] = ()
    config_name: str = "ppo_trainer"
    trains: bool = True  # Other commands read keys in their own ways, so no unused key is reported to them.
    has_custom_dataflow: bool = False  # Whether a script passes a dataflow that the config does not name.

    def load(self, *files: Path) -> Config:
        """Load and validate the config. Each of `files` overrides all before it, the command line included."""
        command_line = Layer("command line", list(_parse_overrides(self.overrides)))
        layers = [*_read_layers(self.config_name), command_line]
        for file in files:
            layers += _read_layers(str(file))
        for layer in layers:
            for name, value in layer.settings:
                _register_secrets(verl_keys.native_name(name), value)
        try:
            config, ignored = _build_config(layers)
        except ConfigError as error:  # The message may quote a secret.
            raise ConfigError(sanitize_text(str(error))) from None
        if self.trains:
            ignored += find_unused_keys(config, self.has_custom_dataflow)
        if ignored:
            logger.info("No effect here: %s", ", ".join(ignored))
        return config


def peek_override(overrides: Iterable[str], name: str) -> Any:
    """Return the value that the overrides give a key, or None, without loading a config."""
    return {verl_keys.native_name(written): value for written, value in _parse_overrides(overrides)}.get(name)


def _register_secrets(name: str, value: Any) -> None:
    # A key of verl's may be named like a secret, as distillation.teacher_key is. Only its value can show one.
    is_verls = name not in DEFAULTS and verl_keys.is_listed(name)
    register_unresolved_secrets({"value": value} if is_verls else _nest(name, value))


def _nest(name: str, value: Any) -> Any:
    """Turn `a.b` and a value into `{"a": {"b": value}}`."""
    for part in reversed(name.split(".")):
        value = {part: value}
    return value


def _build_config(layers: list[Layer]) -> tuple[Config, list[str]]:
    """Merge the layers into a validated config. Return it, and the keys of verl's that have no effect here."""
    merged = _merge_layers(layers)
    unresolved = cast(dict[str, Any], OmegaConf.to_container(merged.tree))
    check_nothing_redacted(unresolved)
    try:
        check_interpolations(unresolved)
        config = cast(Config, OmegaConf.to_object(merged.tree))
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {_first_line(error)}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot resolve the config: {_first_line(error)}.") from None

    for written, value, original in merged.duplicates:
        if value not in (None, attrgetter(original)(config)) and original not in str(value):
            raise ConfigError(f"{written}={value} differs from {original}. Remove it, or make them equal.")
    finalize(config)
    written_values = flatten_tree(unresolved)
    keys = {
        name: LoadedKey(merged.sources.get(name, "default"), written_values[name], copy.deepcopy(value))
        for name, value, _ in iter_keys(config)
    }
    return replace(config, provenance=Provenance(keys, find_private_values(unresolved, config))), merged.ignored


@dataclass
class _MergedLayers:
    """The defaults with every layer assigned over them, before interpolations are resolved."""

    tree: DictConfig = field(default_factory=default_tree)
    sources: dict[str, Source] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)  # verl's keys that have no effect here.
    # verl's keys that repeat another: each as written, its value, and the key that it must equal.
    duplicates: list[tuple[str, Any, str]] = field(default_factory=list)


def _merge_layers(layers: list[Layer]) -> _MergedLayers:
    translated, ignored = verl_keys.translate(
        [[(name, _normalize_case(name, value)) for name, value in layer.settings] for layer in layers],
        files={index for index, layer in enumerate(layers) if layer.source == "file"},
    )
    layers = [replace(layer, settings=settings) for layer, settings in zip(layers, translated, strict=True)]
    merged = _MergedLayers(ignored=ignored)
    for source, written, value in order_assignments(layers):
        name = verl_keys.native_name(written)
        open_dict = next((prefix for prefix in _OPEN_DICT_PREFIXES if name.startswith(prefix)), "")
        if name in DEFAULTS:
            is_renamed = written.removeprefix(verl_keys.PREFIX) != name
            if is_renamed and value is None and DEFAULTS[name] is not None:
                continue  # verl leaves an old spelling null when it is not used.
            _assign(merged.tree, written, name, verl_keys.native_value(name, value))
            merged.sources[name] = source
        elif name in verl_keys.DUPLICATES:
            merged.duplicates.append((written, value, verl_keys.DUPLICATES[name]))
        elif verl_keys.has_no_effect(written, name, value, open_dict):
            merged.ignored.append(written)
        elif open_dict:
            _assign(merged.tree, written, name, value)
            merged.sources[open_dict.removesuffix(".")] = source
        elif value is not None or not _keys_in(name):  # A section left empty in a file is no mistake.
            raise ConfigError(_describe_unknown_key(written, name))
    return merged


def _normalize_case(name: str, value: Any) -> Any:
    """Return the schema's spelling of a choice that is written in another letter case: GRPO, vLLM."""
    choices = _CHOICES.get(verl_keys.native_name(name), ()) if isinstance(value, str) else ()
    return next((choice for choice in choices if isinstance(choice, str) and choice.lower() == value.lower()), value)


def _read_layers(config_name: str) -> Iterator[Layer]:
    """Yield a layer for each file of a config. A saved config gives two: what the user wrote, and their later edits."""
    for tree in read_config(config_name):
        tree.pop("hydra", None)
        sources = tree.pop(saved.SOURCES, None)
        settings = [setting for name, value in tree.items() for setting in _flatten(str(name), value)]
        values = dict(settings)
        if saved.is_saved_config(values, sources):
            written, edited = saved.recover_user_settings(values, sources)
            yield Layer("file", list(written.items()), saved_values=values)
            settings = list(edited.items())
        yield Layer("file", settings)


def _parse_overrides(overrides: Iterable[str]) -> Iterator[Setting]:
    """Parse `key=value` arguments by Hydra's override grammar."""
    parser = OverridesParser.create()
    for text in overrides:
        if prose := _UNQUOTED_PROSE.fullmatch(text):
            yield prose["name"], prose["value"]
            continue
        try:
            if _nesting_depth(text) > MAX_DEPTH:
                raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
            override = parser.parse_overrides([_quote_if_needed(text)])[0]
            check_size(None if override.is_sweep_override() else override.value())
        except (HydraException, ValueError) as error:
            cause = "" if _has_secret(text) else f": {_first_line(error)}"  # Hydra's message quotes the override.
            raise ConfigError(
                f"Cannot read {_redact(text)}{cause}. Write key=value, or key=\"'value'\" for odd characters."
            ) from None
        if override.is_sweep_override():
            raise ConfigError(f"{_redact(text)} gives several values. Write a list as key=[a,b].")
        if override.is_delete():
            raise ConfigError(f"{text}: a key cannot be deleted. Set it to the value that you want.")
        name, value = override.key_or_group, override.value()
        raw_value = text.partition("=")[2]
        is_string_key = isinstance(DEFAULTS.get(verl_keys.native_name(name)), str)
        if is_string_key and isinstance(value, int | float) and "_" in raw_value:
            # Hydra drops the underscore of what looks like a number, which would turn the range 0.5_5 into 0.55.
            value = raw_value
        yield from _flatten(name, value)


def _nesting_depth(override: str) -> int:
    """Count the dots of an override's key, plus the deepest nesting of its value's brackets outside quotes."""
    name, _, value = override.partition("=")
    brackets = re.findall(r"[\[\]{}]", re.sub(r"""'[^']*'|"[^"]*\"""", "", value))
    return name.count(".") + max(accumulate(1 if bracket in "[{" else -1 for bracket in brackets), default=0)


def _has_secret(override: str) -> bool:
    return any(map(is_secret_name, re.findall(r"([\w-]+)\s*[=:]", override[:2000])))


def _redact(override: str) -> str:
    """Shorten an override for an error message, to its key alone if it may hold a secret."""
    return override.partition("=")[0][:200] if _has_secret(override) else override[:200]


def _quote_if_needed(text: str) -> str:
    """Quote a bare value with ~, parentheses or non-ASCII letters, which Hydra refuses and ordinary paths have."""
    name, _, value = text.partition("=")
    if re.search(r"[~()&#=]|[^\x00-\x7f]", value) and not re.search(r"""^[\[{]|['"\\]""", value):
        return f"{name}='{value}'"
    return text


def _flatten(name: str, value: Any) -> Iterator[Setting]:
    """Yield the dotted settings of a nested value. An open dictionary stays whole, unless it is screened."""
    if name == "algorithm" and not isinstance(value, dict):
        yield "algorithm.name", value
    elif isinstance(value, dict) and (name.endswith(_SCREENED_DICTS) or not _is_in_open_dict(name)):
        for child, entry in value.items():
            yield from _flatten(f"{name}.{child}", entry)
    else:
        yield name, value


def _is_in_open_dict(name: str) -> bool:
    return f"{verl_keys.native_name(name)}.".startswith(_OPEN_DICT_PREFIXES)


def _assign(tree: DictConfig, written: str, name: str, value: Any) -> None:
    """Set the key `name`, which the user spelled `written`."""
    if name.count(".") > MAX_DEPTH:
        raise ConfigError(f"{written:.100} is nested more than {MAX_DEPTH} deep.")
    try:
        OmegaConf.update(tree, name, value)
    except (OmegaConfBaseException, ValueError, TypeError, RecursionError) as error:
        raise ConfigError(f"{written}={value!s:.200} has the wrong type: {_first_line(error)}.") from None


def _keys_in(section: str) -> list[str]:
    return [name for name in DEFAULTS if name.startswith(f"{section}.")]


def _describe_unknown_key(written: str, name: str) -> str:
    if section_keys := _keys_in(name):
        return f"{written} is a section. Set a key in it, such as {section_keys[0]}."
    # Suggest a key in the spelling that the user wrote. The likeliest slip is the right name in the wrong section.
    prefix = verl_keys.PREFIX if written.startswith("actor_") else ""

    def spell(names: Iterable[str]) -> list[str]:
        return [prefix + other if other.startswith(verl_keys.PREFIXED) else other for other in names]

    known = spell([*DEFAULTS, "algorithm", "custom_reward_function.path", "custom_reward_function.name"])
    same_leaf = [other for other in known if other.rpartition(".")[2] == name.rpartition(".")[2]]
    suggestion = did_you_mean(written, same_leaf) or did_you_mean(written, known + spell(verl_keys.known_names()))
    return f"Unknown key {written}.{suggestion} --help lists them."


def _first_line(error: Exception) -> str:
    return str(error).strip().splitlines()[0].rstrip(".")
