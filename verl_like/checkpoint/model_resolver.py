"""Resolves every model that a command names, and pins those whose weights may change, so that a resume keeps them."""

import json
import logging
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from verl_like.checkpoint.history import START_OVER, WEIGHT_FILE_PATTERNS, get_latest_setup
from verl_like.checkpoint.manifest import digest_contents
from verl_like.checkpoint.merged_adapter import CHAT_TEMPLATE_FILE, MERGED_DIR, merge_adapter
from verl_like.checkpoint.model_names import (
    ResolvedModel,
    check_is_not_merged,
    find_adapter_base,
    is_run,
    may_be_hub_name,
    resolve_adapter,
    resolve_model,
)
from verl_like.checkpoint.run_directory import read_latest_setup
from verl_like.checkpoint.state import CorruptCheckpoint, list_checkpoints, read_state
from verl_like.compat.transformers import find_optional_file
from verl_like.config import Config
from verl_like.config.provenance import iter_settings, provenance_of, source_of, with_value
from verl_like.config.roles import Role
from verl_like.errors import UserError
from verl_like.models.lora.stored import locate_adapter
from verl_like.roles.specs import lora_settings, model_source

logger = logging.getLogger(__name__)

PINS_KEY = "model_pins"  # Among a setup's `inputs`.
Pins = dict[str, dict[str, Any]]
"""By config key: checksums of its `name` and `spelling`, the `folder` that it stood for, and that one's `weights`."""

_MODEL_PATH, _REWARD_MODEL_PATH = ("model", "path"), ("reward", "reward_model", "model_path")
_FOLDERS_OF_RUN = ("final_*", "best_model", "global_step_*/*/huggingface")
_ADAPTER_FOLDERS_OF_RUN = ("*/lora_adapter", "global_step_*/*/lora_adapter")


class ModelResolver:
    """Turns the names of a command's models into what `from_pretrained` loads.

    An adapter that is given as a model is merged into `directory`. Unless this `merges`, its base stands in for it,
    which has the same shapes. `earlier` is what an earlier command of the same run has pinned. Errors call
    `model.path` by `model_key`.
    """

    def __init__(
        self,
        config: Config,
        directory: Path,
        earlier: Pins | None = None,
        *,
        merges: bool = True,
        model_key: str = "model.path",
        is_resuming: bool = False,
    ) -> None:
        self._is_resuming = is_resuming
        self._named, self._earlier, self._merges, self._model_key = config, earlier or {}, merges, model_key
        self._merge_directory = directory / MERGED_DIR
        self._resolved: dict[tuple[str, str], str] = {}
        self.pins: Pins = {}
        self._has_stand_in = False
        self.config = self._resolve_config(config)  # Saving it still writes the names that the user gave.

    @classmethod
    def for_preflight(cls, config: Config, is_restart: bool = False) -> Self:
        """Resolve a training command's models, with the pins of the run that it resumes or repeats. Merge none."""
        run = Path(config.trainer.default_local_dir).expanduser().absolute()
        checkpoints = _list_resumable(config, run, is_restart)
        return cls(config, run, _read_pins(config, checkpoints), merges=False, is_resuming=bool(checkpoints))

    @classmethod
    def for_run(cls, config: Config, check: Callable[[Config], object], is_restart: bool) -> Self:
        """Resolve a training command's models. A merge is slow, so `check` first gets the config with the bases."""
        resolver = cls.for_preflight(config, is_restart)
        resolver.start_merging(check)
        return resolver

    @classmethod
    def for_evaluation(cls, config: Config, directory: Path, model_key: str) -> Self:
        """Resolve the models of a job that trains nothing, with the pins of its saved config's run. Merge none yet."""
        return cls(config, directory, _read_saved_pins(config), merges=False, model_key=model_key)

    def start_merging(self, check: Callable[[Config], object]) -> None:
        """Merge adapters from now on, those of `config` included, once `check` has passed it with their bases."""
        self._merges = True
        if self._has_stand_in:
            check(self.config)
            self.config = self._resolve_config(self._named)

    def resolve_role(self, role: Role) -> Role:
        """Return a role with its own path resolved. Of a run's roles, that of the same name is taken if it has one."""
        if not role.path:
            return role
        in_run = "actor" if role.section == "teacher" else (role.initial_of or role).name
        if (entry := (role.path_key, role.path)) not in self._resolved:
            adapter = lora_settings(self.config, role).lora_adapter_path
            model = self._resolve(role.path, role.path_key, in_run, adapter=adapter)
            self._resolved[entry] = model.path if model else role.path
        return replace(role, path=self._resolved[entry])

    def _resolve_config(self, config: Config) -> Config:
        """Resolve the models that are read before any role is asked for, and every adapter to train."""
        for place, name in list(iter_settings(config)):
            if name and str(place[-1]).endswith("lora_adapter_path") and not str(place[-2]).endswith("kwargs"):
                key = ".".join(map(str, place))
                role = {"critic": "critic", "algorithm": "reward_model", "roles": place[1]}.get(place[0], "actor")
                if (adapter := self._resolve_adapter(str(name), key, role)) != name:
                    config = with_value(config, place, adapter, saved_as=name)
        settings = config.model
        if settings.lora_adapter_path and not settings.path:
            base = find_adapter_base(settings.lora_adapter_path, "model.lora_adapter_path")
            config = with_value(config, _MODEL_PATH, base.path)
            config = with_value(config, ("model", "revision"), settings.revision or base.revision)
        elif settings.path and (
            model := self._resolve(
                settings.path, self._model_key, "actor", settings.revision, settings.lora_adapter_path
            )
        ):
            config = with_value(config, _MODEL_PATH, model.path, saved_as=settings.path)
            if model.adapter:
                config = _use_base_as_stand_in(config, model)
        scorer = config.reward.reward_model
        if scorer.enable and scorer.model_path:
            model = self._resolve(scorer.model_path, ".".join(_REWARD_MODEL_PATH), "actor")
            config = with_value(config, _REWARD_MODEL_PATH, model.path, saved_as=scorer.model_path) if model else config
        return config

    def _resolve(
        self, name: str, key: str, role: str, revision: str | None = None, adapter: str | None = None
    ) -> ResolvedModel | None:
        """Resolve a name, or return None for one that `from_pretrained` takes as it is, or is left to refuse.

        `adapter` is the one that will be applied to the result.
        """
        if folder := self._find_pinned(name, key, _FOLDERS_OF_RUN):
            return ResolvedModel(label=folder.name, path=str(folder))
        local = Path(name).expanduser().absolute()
        if not (os.path.exists(local) or may_be_hub_name(name)):
            return None
        model = resolve_model(name, key, role=role, revision=revision)
        if adapter and not self._is_resuming:  # A run keeps the model that it began with.
            check_is_not_merged(model, adapter, key)
        if model.adapter and self._merges:
            trusts = self._named.model.trust_remote_code
            merged = merge_adapter(model, key, self._merge_directory, trust_remote_code=trusts)
            self._pin(name, key, merged, self._merge_directory)
            return ResolvedModel(label=model.label, path=str(merged))
        self._has_stand_in |= bool(model.adapter)
        if model.rounded:
            return ResolvedModel(label=model.label, path=model.rounded)
        if is_run(local):
            self._pin(name, key, Path(model.path), local)
            logger.info("%s=%s stands for its %s", key, name, Path(model.path).relative_to(local))
        return model if model.adapter or model.path not in (name, str(local)) else None

    def _resolve_adapter(self, name: str, key: str, role: str) -> str:
        if folder := self._find_pinned(name, key, _ADAPTER_FOLDERS_OF_RUN):
            return str(folder)
        adapter, local = resolve_adapter(name, key, role=role), Path(name).expanduser().absolute()
        if is_run(local):
            self._pin(name, key, Path(adapter), local)
        return adapter

    def _pin(self, name: str, key: str, folder: Path, parent: Path) -> None:
        self.pins[key] = {
            **_identify_name(name),
            "folder": str(folder.relative_to(parent)),
            "weights": digest_contents(str(folder), *WEIGHT_FILE_PATTERNS),
            "is_merged": parent == self._merge_directory,
        }

    def _find_pinned(self, name: str, key: str, patterns: tuple[str, ...]) -> Path | None:
        """Find the weights that this key stood for when the run began, or return None if it names another model."""
        if not (pin := self._earlier.get(key)):
            return None
        local, is_same_name = Path(name).expanduser().absolute(), _is_pinned_name(name, pin)
        if pin["is_merged"]:
            candidates = [self._merge_directory / pin["folder"]] if is_same_name else []
        else:  # The run may have moved, and may still hold a pruned checkpoint's weights as its final or best model.
            candidates = [local / pin["folder"], *(folder for each in patterns for folder in sorted(local.glob(each)))]
        for folder in candidates:
            if digest_contents(str(folder), *WEIGHT_FILE_PATTERNS) == pin["weights"]:
                self.pins[key] = pin | _identify_name(name)
                return folder
        if is_same_name and not pin["is_merged"]:
            raise UserError(
                f"The run began from {pin['folder']} of {key}={name}, and those weights are gone: that run has since "
                f"pruned or replaced them, or has moved. Restore them, or give their new place as {key}. To begin "
                f"from other weights, give {key} on the command line, and {START_OVER}."
            )
        return None


def resolve_whole_model(config: Config, directory: Path) -> Config:
    """Return a config whose `model.path` is one model with no adapter. Any adapter is merged into `directory`."""
    config = ModelResolver(config, directory).config
    if not (adapter := config.model.lora_adapter_path):
        return config
    base = model_source(config)
    model = ResolvedModel(label="model", path=base.path, revision=base.revision, adapter=locate_adapter(adapter))
    merged = merge_adapter(model, "model.lora_adapter_path", directory, trust_remote_code=base.trust_remote_code)
    return with_value(with_value(config, _MODEL_PATH, str(merged)), ("model", "lora_adapter_path"), None)


def _use_base_as_stand_in(config: Config, model: ResolvedModel) -> Config:
    config = with_value(config, ("model", "revision"), model.revision)
    template = find_optional_file(str(model.adapter), CHAT_TEMPLATE_FILE, model.adapter_revision)
    return with_value(config, ("model", "custom_chat_template"), config.model.custom_chat_template or template)


def _identify_name(name: str) -> dict[str, int]:
    """Identify a name without storing it, since it may come from the environment."""
    local = Path(name).expanduser()
    is_path = os.path.exists(local) or name.startswith(("/", ".", "~"))
    return {"name": _checksum(os.path.abspath(local) if is_path else name), "spelling": _checksum(name)}


def _is_pinned_name(name: str, pin: dict[str, Any]) -> bool:
    """A folder that is gone looks like a name on the Hub, and the run may have been copied to another place since."""
    local = Path(name).expanduser()
    is_same_place = pin["name"] == _checksum(os.path.abspath(local))
    return is_same_place or (not os.path.exists(local) and _checksum(name) in (pin["name"], pin.get("spelling")))


def _checksum(text: str) -> int:
    return zlib.crc32(json.dumps(text).encode())


def _list_resumable(config: Config, run: Path, is_restart: bool) -> list[Path]:
    """List the checkpoints that a command may resume, the likeliest first."""
    trainer, checkpoints = config.trainer, []
    if trainer.resume_mode == "resume_path":
        checkpoints.append(Path(str(trainer.resume_from_path)).expanduser())
    if (trainer.resume_mode != "disable" or is_restart) and os.path.isdir(run):
        checkpoints += reversed(list_checkpoints(run).values())
    return checkpoints


def _read_pins(config: Config, checkpoints: list[Path]) -> Pins:
    """Read the pins of the checkpoint that a command resumes, or else of the run whose saved config it was given."""
    for checkpoint in checkpoints:
        with suppress(CorruptCheckpoint):
            return dict(get_latest_setup(read_state(checkpoint)["history"])["inputs"].get(PINS_KEY, {}))
    return _read_saved_pins(config)


def _read_saved_pins(config: Config) -> Pins:
    saved_run = provenance_of(config).saved_run
    pins = read_latest_setup(saved_run)["inputs"].get(PINS_KEY, {}) if saved_run else {}
    return {
        key: pin
        for key, pin in pins.items()
        if source_of(config, "roles" if key.startswith("roles.") else key) != "command line"
    }
