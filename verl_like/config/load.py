"""From a config name and overrides to a checked Config: defaults, then the preset, the file and the overrides."""

import copy
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_like.config import verl_keys
from verl_like.config.checks import finish
from verl_like.config.defaults import DEFAULTS, default_tree
from verl_like.config.files import saved
from verl_like.config.files.limits import MOST_DEPTH, check_interpolations, check_size
from verl_like.config.files.reading import read_config
from verl_like.config.keys import leaves
from verl_like.config.precedence import Layer, Setting, in_order
from verl_like.config.presets import PRESETS
from verl_like.config.provenance import Given, Provenance, Source
from verl_like.config.schema import Config
from verl_like.config.secrets import names_a_secret, safe_text
from verl_like.config.settings import by_dotted_name, check_none_is_redacted, note_secrets, private_values
from verl_like.config.unused import unused_keys
from verl_like.errors import ConfigError, did_you_mean

logger = logging.getLogger(__name__)

_CHOICES = {name: rule.choices for name, _, rule in leaves(Config())} | {"algorithm.name": tuple(PRESETS)}
_OPEN = tuple(f"{name}." for name, value in DEFAULTS.items() if isinstance(value, dict))
# Open dictionaries in which verl's table has keys.
_SCREENED = ("override_transformer_config", "engine_kwargs.vllm")


def load_config(overrides: Iterable[str] = (), config_name: str = "ppo_trainer") -> Config:
    """Return the checked config, or raise ConfigError. `config_name` is a built-in name or a YAML file's path."""
    return Origin(tuple(overrides), config_name).load()


@dataclass(frozen=True)
class Origin:
    """What a config is made from."""

    overrides: tuple[str, ...] = ()
    config_name: str = "ppo_trainer"
    trains: bool = True  # Or else the command reads the keys for purposes of its own.
    has_own_dataflow: bool = False  # A script's, which the config does not name.

    def load(self, *files: Path) -> Config:
        """Each of `files` wins over all before it."""
        typed = Layer("command line", list(_parse(self.overrides)))
        layers = [*_read_file(self.config_name), typed, *(layer for file in files for layer in _read_file(str(file)))]
        for name, value in (setting for layer in layers for setting in layer.settings):
            note_secrets(_nested(verl_keys.native_name(name), value))
        try:
            config, ignored = _config_of(layers)
        except ConfigError as error:  # It may quote a value.
            raise ConfigError(safe_text(str(error))) from None
        ignored += unused_keys(config, self.has_own_dataflow) if self.trains else []
        if ignored:
            logger.info("No effect here: %s", ", ".join(ignored))
        return config


def _nested(name: str, value: Any) -> Any:
    for part in reversed(name.split(".")):
        value = {part: value}
    return value


def _config_of(layers: list[Layer]) -> tuple[Config, list[str]]:
    """With those of verl's keys that have no effect."""
    layers = [replace(each, settings=[(k, _as_listed(k, v)) for k, v in each.settings]) for each in layers]
    tree, sources = default_tree(), dict[str, Source]()
    ignored, echoes = [], []
    for source, written, value in in_order(layers):
        name = verl_keys.native_name(written)
        # Under an open dictionary lie the user's own arguments, whatever their names.
        inside = next((prefix for prefix in _OPEN if name.startswith(prefix)), "")
        if name in DEFAULTS:
            if value is None and written.removeprefix(verl_keys.PREFIX) != name and DEFAULTS[name] is not None:
                continue  # verl leaves an old spelling null when it is not used.
            _assign(tree, written, name, verl_keys.native_value(name, value))
            sources[name] = source
        elif name in verl_keys.ECHOES:
            echoes.append((written, value, verl_keys.ECHOES[name]))
        elif verl_keys.has_no_effect(written, name, value, inside):
            ignored.append(written)
        elif inside:
            _assign(tree, written, name, value)
            sources[inside.removesuffix(".")] = source
        elif value is not None or not _keys_in(name):  # A section left empty in a file is no mistake.
            raise ConfigError(_unknown(written, name))
    check_none_is_redacted(given := cast(dict[str, Any], OmegaConf.to_container(tree)))
    try:
        check_interpolations(given)
        config = cast(Config, OmegaConf.to_object(tree))
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {_first_line(error)}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot resolve the config: {_first_line(error)}.") from None

    for written, value, original in echoes:
        if value not in (None, attrgetter(original)(config)) and original not in str(value):
            raise ConfigError(f"{written}={value} differs from {original}. Remove it, or make them equal.")
    finish(config)
    raw = by_dotted_name(given)
    keys = {
        name: Given(sources.get(name, "default"), raw[name], copy.deepcopy(value)) for name, value, _ in leaves(config)
    }
    return replace(config, provenance=Provenance(keys, private_values(given, config))), ignored


def _as_listed(name: str, value: Any) -> Any:
    """A choice may be written in any letter case: GRPO, vLLM."""
    choices = _CHOICES.get(verl_keys.native_name(name), ()) if isinstance(value, str) else ()
    return next((choice for choice in choices if isinstance(choice, str) and choice.lower() == value.lower()), value)


def overridden(overrides: Iterable[str], name: str) -> Any:
    """The value that the overrides give a key, before any config is chosen."""
    return {verl_keys.native_name(written): value for written, value in _parse(overrides)}.get(name)


def _read_file(config_name: str) -> Iterator[Layer]:
    for tree in read_config(config_name):
        tree.pop("hydra", None)
        sources = tree.pop(saved.SOURCES, None)
        settings = [setting for name, value in tree.items() for setting in _flatten(str(name), value)]
        if saved.is_saved(values := dict(settings), sources):
            written, edited = saved.as_written(values, sources)
            yield Layer("file", list(written.items()), saved_values=values)
            settings = list(edited.items())
        yield Layer("file", settings)


def _parse(overrides: Iterable[str]) -> Iterator[Setting]:
    parser = OverridesParser.create()
    for text in overrides:
        try:
            if _depth(text) > MOST_DEPTH:
                raise ValueError(f"it is nested more than {MOST_DEPTH} deep")
            override = parser.parse_overrides([_quoted(text)])[0]
            check_size(None if override.is_sweep_override() else override.value())
        except (HydraException, ValueError) as error:
            cause = "" if _has_secret(text) else f": {_first_line(error)}"  # It quotes the text.
            raise ConfigError(
                f"Cannot read {_shown(text)}{cause}. Write key=value, or key=\"'value'\" for odd characters."
            ) from None
        if override.is_sweep_override():
            raise ConfigError(f"{_shown(text)} gives several values. Write a list as key=[a,b].")
        if override.is_delete():
            raise ConfigError(f"{text}: a key cannot be deleted. Set it to the value that you want.")
        name, value = override.key_or_group, override.value()
        if isinstance(value, int | float) and "_" in (typed := text.partition("=")[2]):
            # Hydra drops the underscore of what looks like a number, which would turn the range 0.5_5 into 0.55.
            value = typed if isinstance(DEFAULTS.get(verl_keys.native_name(name)), str) else value
        yield from _flatten(name, value)


def _depth(override: str) -> int:
    """Of its key's dots and its value's brackets, outside quotes."""
    name, _, value = override.partition("=")
    brackets = re.findall(r"[\[\]{}]", re.sub(r"""'[^']*'|"[^"]*\"""", "", value))
    return name.count(".") + max(accumulate(1 if each in "[{" else -1 for each in brackets), default=0)


def _has_secret(override: str) -> bool:
    return any(map(names_a_secret, re.findall(r"([\w-]+)\s*[=:]", override[:2000])))


def _shown(override: str) -> str:
    return override.partition("=")[0][:200] if _has_secret(override) else override[:200]


def _quoted(text: str) -> str:
    """Hydra refuses a bare value with ~, brackets or non-ASCII letters, which ordinary paths have."""
    name, _, value = text.partition("=")
    if re.search(r"[~()&#=]|[^\x00-\x7f]", value) and not re.search(r"""^[\[{]|['"\\]""", value):
        return f"{name}='{value}'"
    return text


def _flatten(name: str, value: Any) -> Iterator[Setting]:
    if name == "algorithm" and not isinstance(value, dict):
        yield "algorithm.name", value
    elif isinstance(value, dict) and (
        name.endswith(_SCREENED) or not f"{verl_keys.native_name(name)}.".startswith(_OPEN)
    ):
        for child, entry in value.items():
            yield from _flatten(f"{name}.{child}", entry)
    else:
        yield name, value


def _assign(tree: DictConfig, written: str, name: str, value: Any) -> None:
    if name.count(".") > MOST_DEPTH:
        raise ConfigError(f"{written:.100} is nested more than {MOST_DEPTH} deep.")
    if isinstance(value, str):
        value = re.sub(r"(?<=\$\{)[\w.]+(?=\})", lambda match: verl_keys.native_name(match[0]), value)
    try:
        OmegaConf.update(tree, name, value)
    except (OmegaConfBaseException, ValueError, TypeError, RecursionError) as error:
        raise ConfigError(f"{written}={value!s:.200} has the wrong type: {_first_line(error)}.") from None


def _keys_in(section: str) -> list[str]:
    return [name for name in DEFAULTS if name.startswith(f"{section}.")]


def _unknown(written: str, name: str) -> str:
    if inside := _keys_in(name):
        return f"{written} is a section. Set a key in it, such as {inside[0]}."
    # Answer in the spelling that the user wrote; a right leaf in the wrong section is the likeliest slip.
    prefix = verl_keys.PREFIX if written.startswith("actor_") else ""
    roles = ("model.", "actor.", "ref.", "rollout.")
    known = [prefix + other if other.startswith(roles) else other for other in [*DEFAULTS, "algorithm"]]
    known += [f"custom_reward_function.{leaf}" for leaf in ("path", "name")]
    same_leaf = [other for other in known if other.rpartition(".")[2] == name.rpartition(".")[2]]
    return (
        f"Unknown key {written}.{did_you_mean(written, same_leaf) or did_you_mean(written, known)} --help lists them."
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().splitlines()[0].rstrip(".")
