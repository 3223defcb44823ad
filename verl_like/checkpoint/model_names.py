"""What a model's name stands for: a name on the Hub, a model's folder, a run, a checkpoint or a LoRA adapter.

A name gives weights and a tokenizer only. No config or code of a run is read here.
"""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from verl_like.checkpoint.adapter_base import find_base_of_rounded_merge, has_rounded_merge, is_other_base
from verl_like.checkpoint.manifest import digest_contents
from verl_like.checkpoint.run_directory import read_latest_setup
from verl_like.checkpoint.state import STATE_FILE, find_checkpoint, list_checkpoints
from verl_like.compat.transformers import find_optional_file
from verl_like.config.files.run_config import FINAL_MODEL_DIR, find_run_directory
from verl_like.errors import ConfigError
from verl_like.models.lora.adapter import CONFIG_FILE as ADAPTER_CONFIG_FILE
from verl_like.training.engine import HF_MODEL_DIR, LORA_ADAPTER_DIR

logger = logging.getLogger(__name__)

_MODEL_CONFIG_FILE = "config.json"
_MODEL_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_ADAPTER_WEIGHTS = "adapter_model.*"


@dataclass(frozen=True, kw_only=True)
class ResolvedModel:
    """The weights that a name stands for."""

    label: str  # Short, and fit for a file's name: SmolLM2-135M, global_step_8 or final_model.
    path: str  # What `from_pretrained` loads: an absolute folder, or a name on the Hub. For an adapter, its base.
    revision: str | None = None  # Of `path`, on the Hub.
    adapter: str | None = None  # A LoRA adapter to apply: an absolute folder, or a name on the Hub.
    adapter_revision: str | None = None
    run: Path | None = None  # The local run directory that holds the weights, if one does.
    rounded: str | None = None  # A folder with the same merge in 16 bits. It has the model's config and tokenizer.
    overrides: dict[str, Any] = field(default_factory=dict)  # What that merge's run changed in the base's config.


def resolve_model(name: str, key: str, *, role: str = "actor", revision: str | None = None) -> ResolvedModel:
    """Resolve the value of the config's `key`, or raise a UserError that names the key.

    A run stands for its last checkpoint, or else its final model. Of a checkpoint's roles, `role` is taken if it is
    there, and otherwise the actor. `revision` is that of a name on the Hub.
    """
    path = Path(name).expanduser().absolute()
    if not path.exists():
        if not may_be_hub_name(name):
            raise ConfigError(f"{key}={name} does not exist. Give a folder, a run, or a model's name on the Hub.")
        return _resolve_hub_name(name, key, revision)
    folder = _find_weights_folder(path, key, role)
    run = find_run_directory(folder)
    if _is_adapter(folder):
        return replace(_resolve_adapter(str(folder), folder / ADAPTER_CONFIG_FILE, key), run=run)
    is_in_checkpoint = folder.name == HF_MODEL_DIR and (folder.parents[1] / STATE_FILE).exists()
    model = ResolvedModel(label=folder.parents[1].name if is_in_checkpoint else folder.name, path=str(folder), run=run)
    # Named directly, the folder stays what it holds: a run may have begun from it, and its base may be gone.
    if is_in_checkpoint and folder != path and has_rounded_merge(folder.parent):
        if base := find_base_of_rounded_merge(folder.parent, key):
            adapter = folder.with_name(LORA_ADAPTER_DIR)
            return replace(model, path=base.path, overrides=base.overrides, adapter=str(adapter), rounded=str(folder))
        logger.warning(
            "%s stands for %s, a merge in 16 bits that rounds much of its adapter away, since the base is gone or is "
            "not known to be the same. For a float32 merge, name the base as model.path to `verl-like export`.",
            *(key, folder),
        )
    return model


def resolve_adapter(name: str, key: str, *, role: str = "actor") -> str:
    """Resolve a `lora_adapter_path`. A LoRA run, its checkpoint or its exported model stands for its adapter."""
    path = Path(name).expanduser().absolute()
    if not path.is_dir() or (path / ADAPTER_CONFIG_FILE).exists():
        return name
    folder = _find_weights_folder(path, key, role)
    adapter = _locate_own_adapter(folder)
    if adapter.is_dir():
        return str(adapter)
    if folder == path and not find_run_directory(path):
        return name  # Loading it says what it lacks.
    raise ConfigError(f"{key}={name} was trained without LoRA, so it has no adapter. Give it as the model's path.")


def find_adapter_base(adapter: str, key: str) -> ResolvedModel:
    """Resolve an adapter, which is a folder or a name on the Hub, to the base that it names and itself."""
    local = Path(adapter).expanduser().absolute()
    location = str(local) if local.exists() else adapter
    if not (config_file := _find_file(location, ADAPTER_CONFIG_FILE, None)):
        raise ConfigError(f"{key}={adapter} has no {ADAPTER_CONFIG_FILE}. Give an adapter that PEFT saved.")
    return _resolve_adapter(location, config_file, key)


def check_is_not_merged(model: ResolvedModel, adapter: str, key: str) -> None:
    """Refuse to apply an adapter to a model that has it, or an earlier or later state of it, merged in."""
    own = model.adapter or str(_locate_own_adapter(Path(model.path)))
    if not (model.adapter or Path(own).is_dir()):
        return
    run = find_run_directory(Path(adapter).expanduser().absolute())
    is_same_run = bool(run and model.run and run.samefile(model.run))
    is_same = digest_contents(own, _ADAPTER_WEIGHTS) == digest_contents(adapter, _ADAPTER_WEIGHTS)
    initial = read_latest_setup(model.run)["inputs"].get("model.lora_adapter_path") if model.run else None
    if is_same or is_same_run or initial == digest_contents(adapter, "adapter_*"):
        raise ConfigError(
            f"{key} already has the adapter {adapter} merged in, so that would be applied twice. Remove {key} to use "
            "the adapter on its own base, or remove lora_adapter_path to use the merged model."
        )


def may_be_hub_name(name: str) -> bool:
    """Whether a name has the form of one on the Hub, and is not plainly a path."""
    return not name.startswith(("/", ".", "~")) and name.count("/") <= 1


def is_run(path: Path) -> bool:
    """Whether a folder names its weights only as a run does, so that they change as it trains."""
    is_model = (path / _MODEL_CONFIG_FILE).exists() or (path / ADAPTER_CONFIG_FILE).exists()
    has_weights = bool(list_checkpoints(path)) or (path / FINAL_MODEL_DIR).is_dir()
    return not is_model and (has_weights or find_run_directory(path) == path)


def _find_weights_folder(path: Path, key: str, role: str) -> Path:
    """Return the folder of a model or an adapter. What is none of the known kinds is left for loading to refuse."""
    if path.name == LORA_ADAPTER_DIR and find_run_directory(path):
        # The run has merged it with the very base that it trained on, which may have been quantized, or have moved.
        merged = (folder for folder in (path.with_name(HF_MODEL_DIR), path.parent) if folder.is_dir())
        return next((folder for folder in merged if (folder / _MODEL_CONFIG_FILE).is_file()), path)
    if (path / _MODEL_CONFIG_FILE).is_file():
        return path
    if (path / HF_MODEL_DIR / _MODEL_CONFIG_FILE).is_file():  # One role of a checkpoint.
        return path / HF_MODEL_DIR
    if is_run(path) and not list_checkpoints(path):
        for final in (path / f"final_{role}", path / FINAL_MODEL_DIR):
            if final.is_dir():
                return final
    elif not (is_run(path) or (path / STATE_FILE).exists()):
        return path
    checkpoint, state = find_checkpoint(path, key)
    for name in (role, "actor"):
        if name in state["models"] and (checkpoint / name / HF_MODEL_DIR).is_dir():
            return checkpoint / name / HF_MODEL_DIR
    raise ConfigError(
        f"{key}={path} is a run with no actor. Name one of its final_ROLE directories, or global_step_N/ROLE."
    )


def _locate_own_adapter(model_dir: Path) -> Path:
    """Return where a LoRA run keeps a merged model's adapter: beside it in a checkpoint, and else inside it."""
    return (model_dir.parent if model_dir.name == HF_MODEL_DIR else model_dir) / LORA_ADAPTER_DIR


def _is_adapter(folder: Path) -> bool:
    has_model = any(any(folder.glob(pattern)) for pattern in _MODEL_WEIGHTS)
    return (folder / ADAPTER_CONFIG_FILE).is_file() and not has_model


def _resolve_hub_name(name: str, key: str, revision: str | None) -> ResolvedModel:
    if not _find_file(name, _MODEL_CONFIG_FILE, revision) and (file := _find_file(name, ADAPTER_CONFIG_FILE, revision)):
        return replace(_resolve_adapter(name, file, key), adapter_revision=file.parent.name)
    return ResolvedModel(label=name.rpartition("/")[2], path=name, revision=revision)


def _find_file(location: str, name: str, revision: str | None) -> Path | None:
    with suppress(OSError, ValueError):  # Loading the model reports a name that is wrong, or a Hub that is down.
        if file := find_optional_file(location, name, revision):
            return Path(file)
    return None


def _resolve_adapter(adapter: str, config_file: Path, key: str) -> ResolvedModel:
    try:
        stored = json.loads(config_file.read_text(encoding="utf-8-sig"))
        base, revision = str(stored.get("base_model_name_or_path") or ""), stored.get("revision")
    except (OSError, ValueError, AttributeError) as error:
        raise ConfigError(f"{key}={adapter}: its {ADAPTER_CONFIG_FILE} cannot be read ({error}).") from None
    local = Path(base).expanduser()
    is_local = bool(base) and local.is_dir()
    if not (is_local or (base and _find_file(base, _MODEL_CONFIG_FILE, revision))):
        problem = f"whose base, {base}, is not found" if base else "that names no base"
        raise ConfigError(
            f"{key}={adapter} is an adapter {problem}. Correct base_model_name_or_path in its {ADAPTER_CONFIG_FILE}, "
            "or give the base as model.path and this as model.lora_adapter_path."
        )
    if is_local and is_other_base(local, config_file.parent):
        raise ConfigError(
            f"{key}={adapter} is an adapter whose base, {base}, now holds other weights than it was trained on. "
            f"Restore those, or correct base_model_name_or_path in its {ADAPTER_CONFIG_FILE}. To apply it to any "
            "model, give that as model.path and this as model.lora_adapter_path."
        )
    return ResolvedModel(
        label=Path(adapter).name,
        path=str(local.absolute()) if is_local else base,
        revision=None if is_local else revision,
        adapter=adapter,
    )
