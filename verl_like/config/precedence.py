"""Which of a config's sources wins: the later one, also where two different keys decide one thing."""

import logging
from dataclasses import dataclass
from typing import Any

from verl_like.config import verl_keys
from verl_like.config.defaults import DEFAULTS
from verl_like.config.derived import TRAINED_ROLES
from verl_like.config.presets import DATAFLOW, ESTIMATOR, LOSS, PRESETS, algorithm_label, defining_keys
from verl_like.config.provenance import Source
from verl_like.errors import ConfigError, did_you_mean
from verl_like.plugins import is_import_path

logger = logging.getLogger(__name__)

Setting = tuple[str, Any]

_CLIP, _SIDES = "actor.clip_ratio", ("actor.clip_ratio_low", "actor.clip_ratio_high")
_DIRECTORY, _NAMES = "trainer.default_local_dir", ("trainer.project_name", "trainer.experiment_name")


@dataclass(frozen=True)
class Layer:
    """The settings of one source, under the names that were written."""

    source: Source
    settings: list[Setting]
    saved_values: dict[str, Any] | None = None  # All of them, if it is a saved config.

    @property
    def values(self) -> dict[str, Any]:
        return {verl_keys.native_name(name): value for name, value in self.settings}


def in_order(layers: list[Layer]) -> list[tuple[Source, str, Any]]:
    """Assignments, of which the last to a key wins."""
    for at, layer in enumerate(layers):
        _check_directory(layer, layers[at + 1 :])
    naming = next((layer for layer in reversed(layers) if "algorithm.name" in layer.values), None)
    preset = naming.values["algorithm.name"] if naming else None
    if preset is not None and str(preset) not in PRESETS:
        raise ConfigError(f"algorithm={preset} is not one of {', '.join(PRESETS)}.{did_you_mean(str(preset), PRESETS)}")
    defaults = dict(PRESETS.get(str(preset), {}))
    for name, value in (setting for layer in layers for setting in layer.settings):
        defaults |= verl_keys.implied_by(name) if value else ()

    ordered: list[tuple[Source, str, Any]] = [("preset", name, value) for name, value in defaults.items()]
    earlier: dict[str, Any] = {}
    is_after_preset = False
    for layer in layers:
        if layer is naming and preset:
            ordered += [("preset", *each) for each in _displaced_by(preset, earlier, layer.values).items()]
            is_after_preset = True
        masking = {*earlier, *(defaults if is_after_preset else ())}
        resets = [] if layer.saved_values else _unmasked(layer.values, earlier, masking)  # Those were saved too.
        ordered += [(layer.source, *each) for each in (*resets, *layer.settings)]
        earlier |= layer.values
    return ordered


def _displaced_by(preset: str, earlier: dict[str, Any], beside: dict[str, Any]) -> dict[str, Any]:
    """The preset's values for the keys by which an earlier source made another algorithm."""
    wanted, displaced = defining_keys(preset), {}
    other = algorithm_label(DEFAULTS | earlier | {"algorithm.name": None})
    if other in PRESETS:  # Its switches go, as they would if the earlier source had only named it.
        switches = defining_keys(other).keys() - {DATAFLOW, ESTIMATOR, LOSS}
        wanted = {name: DEFAULTS[name] for name in sorted(switches)} | wanted
    for name, value in wanted.items():
        # A function of the user's own builds on a preset, unless that is all about this key.
        builds_on_it = is_import_path(str(earlier.get(name))) and (name == DATAFLOW or name not in PRESETS[preset])
        if earlier.get(name, value) != value and name not in beside and not builds_on_it:
            logger.info("algorithm=%s replaces the file's %s=%s with %s.", preset, name, earlier[name], value)
            displaced[name] = value
    return displaced


def _unmasked(later: dict[str, Any], written: dict[str, Any], masking: set[str]) -> list[Setting]:
    """Resets for the earlier keys that would leave one of a later source with no effect."""
    resets: list[Setting] = []
    if _CLIP in later:
        sides = [side for side in _SIDES if side in masking]
        if sum(side in written for side in _SIDES) == 1:  # That one stays, and leaves it the other.
            sides = [side for side in sides if side not in written]
        resets += [(side, "${.clip_ratio}") for side in sides]
    for role in TRAINED_ROLES:
        if later.get(f"{role}.optim.lr_warmup_steps_ratio") and f"{role}.optim.lr_warmup_steps" in written:
            resets.append((f"{role}.optim.lr_warmup_steps", -1))
    return resets


def _check_directory(first: Layer, others: list[Layer]) -> None:
    """A saved config that names its directory outright would take a new experiment into the old one's."""
    later = {name: value for layer in others for name, value in layer.values.items()}
    if first.saved_values is None or _DIRECTORY in later or "${" in str(first.values.get(_DIRECTORY, "${")):
        return
    for name in _NAMES:
        if name in later and str(later[name]) != str(first.saved_values.get(name)):
            raise ConfigError(
                f"{name}={later[name]} names a new run, but the saved config has the old one's "
                f"{_DIRECTORY}={first.values[_DIRECTORY]}. Give {_DIRECTORY} too."
            )
