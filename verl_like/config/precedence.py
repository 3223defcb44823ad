"""Precedence among a config's sources: the later source wins, even where two different keys decide one thing."""

import logging
from dataclasses import dataclass
from typing import Any

from verl_like.config import verl_keys
from verl_like.config.defaults import DEFAULTS
from verl_like.config.derived import TRAINED_ROLE_SECTIONS
from verl_like.config.presets import DATAFLOW_KEY, ESTIMATOR_KEY, LOSS_KEY, PRESETS, algorithm_label, defining_keys
from verl_like.config.provenance import Source
from verl_like.errors import ConfigError, did_you_mean
from verl_like.plugins import is_import_path

logger = logging.getLogger(__name__)

Setting = tuple[str, Any]  # A dotted key and its value.

_CLIP_RATIO = "actor.clip_ratio"
_CLIP_BOUNDS = ("actor.clip_ratio_low", "actor.clip_ratio_high")
_RUN_DIRECTORY = "trainer.default_local_dir"
_RUN_NAMES = ("trainer.project_name", "trainer.experiment_name")


@dataclass(frozen=True)
class Layer:
    """The settings of one file or of the command line, with their keys as the user spelled them."""

    source: Source
    settings: list[Setting]
    saved_values: dict[str, Any] | None = None  # If the file is a saved config: all its values, derived ones too.
    origin: Any = None  # If a run saved it: its entry of that name.

    @property
    def values(self) -> dict[str, Any]:
        """The settings by native key."""
        return {verl_keys.native_name(name): value for name, value in self.settings}


def order_assignments(layers: list[Layer]) -> list[tuple[Source, str, Any]]:
    """Merge the preset and the layers into one list of `(source, key, value)`, in which the last for a key wins."""
    for index, layer in enumerate(layers):
        _check_run_directory(layer, layers[index + 1 :])
    preset_layer = next((layer for layer in reversed(layers) if "algorithm.name" in layer.values), None)
    preset = preset_layer.values["algorithm.name"] if preset_layer else None
    if preset is not None and str(preset) not in PRESETS:
        raise ConfigError(f"algorithm={preset} is not one of {', '.join(PRESETS)}.{did_you_mean(str(preset), PRESETS)}")
    defaults = PRESETS.get(str(preset), {})

    assignments: list[tuple[Source, str, Any]] = [("preset", name, value) for name, value in defaults.items()]
    earlier: dict[str, Any] = {}
    preset_keys: set[str] = set()  # Empty until the layer that names the preset.
    for layer in layers:
        if layer is preset_layer and preset:
            overrides = _preset_overrides(preset, earlier, layer.values)
            assignments += [("preset", name, value) for name, value in overrides.items()]
            preset_keys = set(defaults)
        # A saved config already holds the resets that were made when it was first loaded.
        resets = [] if layer.saved_values else _reset_masking_keys(layer.values, earlier, preset_keys)
        assignments += [(layer.source, name, value) for name, value in (*resets, *layer.settings)]
        earlier |= layer.values
    return assignments


def _preset_overrides(preset: str, earlier: dict[str, Any], same_layer: dict[str, Any]) -> dict[str, Any]:
    """Return the preset's values for the keys with which earlier layers had made another algorithm."""
    required = defining_keys(preset)
    earlier_algorithm = algorithm_label(DEFAULTS | earlier | {"algorithm.name": None})
    if earlier_algorithm in PRESETS:  # Reset its switches, as if the earlier layers had only named that preset.
        switches = defining_keys(earlier_algorithm).keys() - {DATAFLOW_KEY, ESTIMATOR_KEY, LOSS_KEY}
        required = {name: DEFAULTS[name] for name in sorted(switches)} | required
    overrides = {}
    for name, value in required.items():
        # A custom function builds on a preset, unless the preset itself chooses that estimator or loss.
        keeps_custom = is_import_path(str(earlier.get(name))) and (name == DATAFLOW_KEY or name not in PRESETS[preset])
        if earlier.get(name, value) != value and name not in same_layer and not keeps_custom:
            logger.info("algorithm=%s replaces the file's %s=%s with %s.", preset, name, earlier[name], value)
            overrides[name] = value
    return overrides


def _reset_masking_keys(later: dict[str, Any], earlier: dict[str, Any], preset_keys: set[str]) -> list[Setting]:
    """Return settings that reset the earlier keys which would leave a key of the later layer with no effect."""
    resets: list[Setting] = []
    if _CLIP_RATIO in later:
        bounds = [bound for bound in _CLIP_BOUNDS if bound in earlier or bound in preset_keys]
        set_by_user = [bound for bound in _CLIP_BOUNDS if bound in earlier]
        if len(set_by_user) == 1:  # That bound stays, since clip_ratio still decides the other.
            bounds.remove(set_by_user[0])
        resets += [(bound, "${.clip_ratio}") for bound in bounds]
    for role in TRAINED_ROLE_SECTIONS:
        if later.get(f"{role}.optim.lr_warmup_steps_ratio") and f"{role}.optim.lr_warmup_steps" in earlier:
            resets.append((f"{role}.optim.lr_warmup_steps", -1))
    return resets


def _check_run_directory(layer: Layer, later_layers: list[Layer]) -> None:
    """Refuse a new run name over a saved config with a literal run directory, which would put it in the old run's."""
    if layer.saved_values is None:
        return
    later = {name: value for other in later_layers for name, value in other.values.items()}
    is_literal = _RUN_DIRECTORY in layer.values and "${" not in str(layer.values[_RUN_DIRECTORY])
    if not is_literal or _RUN_DIRECTORY in later:
        return
    for name in _RUN_NAMES:
        if name in later and str(later[name]) != str(layer.saved_values.get(name)):
            raise ConfigError(
                f"{name}={later[name]} names a new run, but the saved config has the old one's "
                f"{_RUN_DIRECTORY}={layer.values[_RUN_DIRECTORY]}. Give {_RUN_DIRECTORY} too."
            )
