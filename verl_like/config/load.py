"""Loads a config: the defaults, then the preset, the config file and the command-line overrides."""

import copy
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_like.config import verl_keys
from verl_like.config.defaults import DEFAULTS, default_tree
from verl_like.config.derived import finalize
from verl_like.config.files import saved
from verl_like.config.files.limits import MAX_DEPTH, check_interpolations
from verl_like.config.files.reading import find_config, read_config
from verl_like.config.files.relocation import read_origin, relocate_saved_config
from verl_like.config.files.trees import KeyPath, iter_leaves
from verl_like.config.keys import iter_keys
from verl_like.config.overrides.parsing import parse_override, parse_setting
from verl_like.config.precedence import Layer, Setting, order_assignments
from verl_like.config.presets import PRESETS
from verl_like.config.provenance import LoadedKey, Provenance, Source, with_provenance
from verl_like.config.schema import Config
from verl_like.config.secrets import sanitize_text
from verl_like.config.settings import (
    check_nothing_redacted,
    escape_interpolations,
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
    settings: Mapping[str, Any] = field(default_factory=dict)  # A program's values by key. They count as overrides.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # A program's own. They count as the file's.

    def load(self, *files: Path) -> Config:
        """Load and validate the config. Each of `files` overrides all before it, the command line included."""
        settings = [setting for name, value in self.settings.items() for setting in _flatten(name, value)]
        command_line = Layer("command line", [*_parse_overrides(self.overrides), *settings])
        base = list(_read_layers(self.config_name))
        origin = read_origin(find_config(self.config_name), [layer.origin for layer in base])
        layers = [*base, Layer("file", list(self.defaults.items())), command_line]
        for file in files:
            layers += _read_layers(str(file))
        for layer in layers:
            for name, value in layer.settings:
                _register_secrets(verl_keys.native_name(name), value)
        try:
            config, ignored = _build_config(layers)
            if origin and (run := origin.find_moved_run(config)):
                moved = Layer("file", [("trainer.default_local_dir", escape_interpolations(str(run)))])
                config, ignored = _build_config([*base, moved, *layers[len(base) :]])
        except ConfigError as error:  # The message may quote a secret.
            raise ConfigError(sanitize_text(str(error))) from None
        config = with_provenance(config, command_line=frozenset(_list_places(command_line)))
        if origin:
            config = relocate_saved_config(config, origin)
        if self.trains:
            ignored += find_unused_keys(config, self.has_custom_dataflow)
        if ignored:
            logger.info("No effect here: %s", ", ".join(ignored))
        return config


def peek_override(overrides: Iterable[str], name: str) -> Any:
    """Return the value that the overrides give a key, or None, without loading a config. Sweeps are left out."""
    single = [text for text in overrides if not parse_override(text).is_sweep_override()]
    return {verl_keys.native_name(written): value for written, value in _parse_overrides(single)}.get(name)


def _list_places(layer: Layer) -> Iterator[KeyPath]:
    for name, value in layer.values.items():
        yield from (place for place, _ in iter_leaves(value, tuple(name.split("."))))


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
    finalize(config, merged.sources)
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
        sources, origin = tree.pop(saved.SOURCES, None), tree.pop(saved.ORIGIN, None)
        settings = [setting for name, value in tree.items() for setting in _flatten(str(name), value)]
        values = dict(settings)
        if saved.is_saved_config(values, sources):
            written, edited = saved.recover_user_settings(values, sources)
            yield Layer("file", list(written.items()), saved_values=values, origin=origin)
            settings = list(edited.items())
        yield Layer("file", settings)


def _parse_overrides(overrides: Iterable[str]) -> Iterator[Setting]:
    """Parse `key=value` arguments by Hydra's override grammar."""
    for text in overrides:
        yield from _flatten(*parse_setting(text))


def _flatten(name: str, value: Any) -> Iterator[Setting]:
    """Yield the dotted settings of a nested value. An open dictionary stays whole, unless it is screened."""
    if name.endswith(("val_kwargs.json_schema", "eval.json_schema")) and isinstance(value, dict):
        yield name, json.dumps(value, default=str)  # As text, one layer's schema is never merged into another's.
    elif name == "algorithm" and not isinstance(value, dict):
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
        OmegaConf.update(tree, name, value, merge=isinstance(value, dict))
    except (OmegaConfBaseException, ValueError, TypeError, RecursionError) as error:
        remedy = f" Its entries have names: write +{written}.NAME=VALUE." if DEFAULTS.get(name) == {} else ""
        raise ConfigError(f"{written}={value!s:.200} has the wrong type: {_first_line(error)}.{remedy}") from None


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
