"""A config as a file that can start another run: every resolved value, and under `sources` where each came from.

Reading it gives back only what the user wrote, and has edited since. So what was derived is derived again.
"""

import re
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from omegaconf import OmegaConf

from verl_like.config import settings
from verl_like.config.defaults import DEFAULTS, resolved_defaults
from verl_like.config.derived import RULES
from verl_like.config.keys import leaves
from verl_like.config.presets import PRESETS
from verl_like.config.provenance import is_written, provenance_of
from verl_like.config.schema import Config
from verl_like.errors import ConfigError

SOURCES = "sources"

_VALIDATION_TEMPERATURE = "rollout.val_kwargs.temperature"
_KEYS_IN_FORMAT_1 = 340  # Its config.yaml has a few more, and no `sources`. Nobody writes so many.
_OUTRANK_OTHERS = ("algorithm.name", "actor.clip_ratio")  # So an edit of theirs must be seen as one.
_REFERENCE = re.compile(r"\$\{(\.?)([\w.]+)\}")


def as_yaml(config: Config) -> str:
    """A file that `--config-name` reads."""
    tree, keys, sources = settings.as_tree(config), provenance_of(config).keys, dict[str, Any]()
    shown = settings.by_dotted_name(tree)
    for name, value, _ in leaves(config):
        if name not in keys or keys[name].value != value:  # A program has set it, which reads as an edit.
            continue
        source, written = keys[name].source, settings.without_secrets(name, keys[name].written)
        if not is_written(config, name):
            if shown[name] != resolved_defaults()[name]:
                sources[name] = {"from": source, "value": shown[name]}
        elif written == shown[name] and name not in _OUTRANK_OTHERS:
            sources[name] = source
        else:
            sources[name] = {"from": source, "written": written, "value": shown[name]}
    return OmegaConf.to_yaml(tree | {SOURCES: sources})


def is_saved(values: dict[str, Any], sources: Any) -> bool:
    """Of a file's values by dotted name, and its `sources`."""
    return sources is not None or len(values.keys() & DEFAULTS.keys()) >= _KEYS_IN_FORMAT_1


def as_written(values: dict[str, Any], sources: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Of a saved config's values by dotted name: what the user wrote, and what they are seen to have edited since."""
    if sources is None:
        sources = _sources_of_format_1(values)
    if not isinstance(sources, dict):
        raise ConfigError(f"`{SOURCES}` in a saved config says where its values came from. Restore it, or remove it.")
    written, edited = dict[str, Any](), dict[str, Any]()
    for name, value in values.items():
        entry = sources.get(name)
        if isinstance(entry, str):
            written[name] = value
        elif isinstance(entry, dict) and entry.get("value") == value:
            written |= {name: entry["written"]} if "written" in entry else {}
        elif entry or name not in DEFAULTS or value != resolved_defaults()[name]:
            edited[name] = value
    return written, edited


def _sources_of_format_1(values: dict[str, Any]) -> dict[str, Any]:
    """It has none, so a value counts as derived if the file's other values would give it."""
    preset, sources = PRESETS.get(str(values.get("algorithm.name")), {}), dict[str, Any]()
    for name, value in values.items():
        default = preset.get(name, DEFAULTS.get(name))
        candidates = [_interpolated(default, name, values)]
        if name in RULES and name not in preset:
            # Its default temperature for validation was 0, and so does not show that greedy answers were asked for.
            is_unset = name.endswith(".do_sample") and not values.get(_VALIDATION_TEMPERATURE)
            candidates.append(_derived(RULES[name], values | ({_VALIDATION_TEMPERATURE: None} if is_unset else {})))
        # Its defaults for these said "off", though it gave the model tools that were listed.
        if (name, value) == ("trainer.test_freq", -1) and name not in preset:
            candidates.append(value)
        if name == "rollout.multi_turn.enable" and values.get("rollout.multi_turn.tools"):
            candidates.append(value)
        is_derived = value in candidates or (value == [] and default is None)
        sources[name] = {"value": value} if is_derived else "file"
    return sources


def _interpolated(default: Any, name: str, values: dict[str, Any]) -> Any:
    def target(found: re.Match[str]) -> Any:
        return values.get(f"{name.rpartition('.')[0]}.{found[2]}" if found[1] else found[2])

    if not isinstance(default, str):
        return default
    whole = _REFERENCE.fullmatch(default)
    return target(whole) if whole else _REFERENCE.sub(lambda found: str(target(found)), default)


def _derived(rule: Callable[[Config], Any], values: dict[str, Any]) -> Any:
    config = Config()
    for name in values.keys() & DEFAULTS.keys():
        section, _, leaf = name.rpartition(".")
        setattr(attrgetter(section)(config), leaf, values[name])
    try:
        return rule(config)
    except TypeError:  # A value of the wrong type, which loading is about to name.
        return None
