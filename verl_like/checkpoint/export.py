"""Exporting a checkpoint as a standalone Hugging Face directory: the model or its adapter, tokenizer and model card."""

import json
import os
import shutil
from collections.abc import Collection
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
import torch

from verl_like.checkpoint.history import WEIGHT_FILE_PATTERNS, History, get_latest_setup
from verl_like.checkpoint.manifest import digest_contents
from verl_like.checkpoint.model_card import render_model_card
from verl_like.checkpoint.state import CorruptCheckpoint, find_checkpoint, verify_checkpoint
from verl_like.config import Config
from verl_like.errors import ConfigError, UserError
from verl_like.models.loading import ModelSource
from verl_like.models.lora.adapter import CONFIG_FILE, WEIGHTS_FILE
from verl_like.models.weights.dtypes import transfer_dtype
from verl_like.output import atomic_write, describe_disk_error, never_replace
from verl_like.platforms.precision import dtype_name
from verl_like.training.digests import fsync
from verl_like.training.engine import HF_MODEL_DIR, LORA_ADAPTER_DIR, TRAINING_STATE_DIR
from verl_like.training.file_workers import THIS_PROCESS, FileWorkers
from verl_like.training.float32_export import export_master_weights, export_merged_lora

_WEIGHTS_AND_CONFIG = ("*.safetensors", "*.safetensors.index.json", "config.json")
# The keys by which a role may name another base model than `model.path`.
_BASE_MODEL_KEYS = {"critic": "critic.model.path", "reward_model": "algorithm.prime.model.path"}


def export(config: Config) -> Path:
    """Run `verl-like export`: write one role of `export.checkpoint` to `export.output`, and return that path."""
    settings = config.export
    if not settings.checkpoint or not settings.output:
        raise ConfigError("Give export.checkpoint=RUN_DIRECTORY and export.output=NEW_DIRECTORY.")
    checkpoint, state = find_checkpoint(Path(settings.checkpoint).expanduser().absolute(), "export.checkpoint")
    roles = [name for name, model in state["models"].items() if model["has_weights"]]
    if settings.role not in roles:
        raise UserError(f"export.role={settings.role}: {checkpoint} holds only {', '.join(roles)}. Name one.")
    role_dir = checkpoint / settings.role
    if settings.adapter and not _has_adapter(role_dir):
        raise UserError(f"The {settings.role} in {checkpoint} has no adapter. Remove export.adapter.")
    output = Path(settings.output).expanduser().absolute()
    try:
        with atomic_write(output, never_replace, "export.output") as staged:
            if settings.adapter:
                _export_adapter(role_dir, staged, settings.dtype)
            else:
                if _needs_float32_rebuild(role_dir, settings.dtype) and not _has_adapter(role_dir):
                    verify_checkpoint(checkpoint)  # `find_checkpoint` skipped the files with the master weights.
                export_role(role_dir, staged, config, state["history"], THIS_PROCESS)
            history, step = state["history"], state["progress"]["step"]
            write_model_card(staged, history, step, checkpoint.parent, role=settings.role, is_adapter=settings.adapter)
    except CorruptCheckpoint as error:
        raise UserError(f"The float32 weights in {checkpoint} are damaged: {error}. Remove export.dtype.") from None
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"export.output={output} cannot be written: {describe_disk_error(output, error)}.") from None
    return output


def export_role(
    role_dir: Path, target: Path, config: Config, history: History, workers: FileWorkers, *, move_files: bool = False
) -> None:
    """Write a saved role as a full model in `export.dtype`, with its adapter, if it has one, in a subdirectory.

    A model in another dtype than it was trained in is built from the master weights, and never from rounded ones. With
    `move_files`, the files of `role_dir` are moved instead of copied.
    """
    dtype = config.export.dtype
    model_dir = role_dir / HF_MODEL_DIR
    if _needs_float32_rebuild(role_dir, dtype):
        rounded = ModelSource(str(model_dir), "export.checkpoint", config.model.trust_remote_code)
        with TemporaryDirectory(dir=target.parent) as scratch:
            float32_dir = Path(scratch)
            if _has_adapter(role_dir):  # Format 1 merged it in the compute dtype.
                base = _find_base_model(role_dir, config, history)
                export_merged_lora(rounded, base, role_dir / LORA_ADAPTER_DIR, float32_dir)
            else:
                export_master_weights(rounded, role_dir / TRAINING_STATE_DIR, float32_dir, workers)
            _copy_files(model_dir, target, workers, move=move_files, exclude=_WEIGHTS_AND_CONFIG)
            _copy_files(float32_dir, target, workers, move=True)
    else:
        _copy_files(model_dir, target, workers, move=move_files)
    if dtype and dtype != read_model_dtype(target):
        _cast_weights(target, getattr(torch, dtype), workers)
    _copy_files(role_dir / LORA_ADAPTER_DIR, target / LORA_ADAPTER_DIR, workers, move=move_files)


def _export_adapter(role_dir: Path, target: Path, dtype: str | None) -> None:
    """Write a saved role's LoRA adapter and tokenizer, without the model."""
    _copy_files(role_dir / HF_MODEL_DIR, target, THIS_PROCESS, exclude=_WEIGHTS_AND_CONFIG)
    _copy_files(role_dir / LORA_ADAPTER_DIR, target, THIS_PROCESS)
    if dtype:
        _cast_weights(target, getattr(torch, dtype), THIS_PROCESS)


def write_model_card(
    model_dir: Path, history: History, step: int, run: Path, *, role: str, is_adapter: bool = False
) -> None:
    """Write the README.md of an exported role, with its validation scores for `step` in the directory `run`."""
    config_file = model_dir / (CONFIG_FILE if is_adapter else "config.json")
    card = render_model_card(json.loads(config_file.read_text()), history, step, run, role)
    (model_dir / "README.md").write_text(card, encoding="utf-8")


def add_stop_tokens(model_dir: Path, stop_ids: Collection[int]) -> None:
    """Add the chat template's stop tokens to a saved model's generation config, where `generate` reads them."""
    file = model_dir / "generation_config.json"
    if not file.exists():  # A critic or a reward model.
        return
    eos = json.loads(file.read_text()).get("eos_token_id")
    listed = [] if eos is None else eos if isinstance(eos, list) else [eos]
    if missing := sorted(set(stop_ids) - set(listed)):
        _update_json(file, {"eos_token_id": [*listed, *missing], "_from_model_config": False})


def read_model_dtype(model_dir: Path) -> str:
    """Return the name of the dtype in a Hugging Face model's config.json."""
    return str(json.loads((model_dir / "config.json").read_text())["dtype"])


def _has_adapter(role_dir: Path) -> bool:
    return (role_dir / LORA_ADAPTER_DIR).is_dir()


def _needs_float32_rebuild(role_dir: Path, dtype: str | None) -> bool:
    """Whether the saved model was rounded to another dtype than the export's, which is float32 for a merged adapter."""
    wanted = dtype or ("float32" if _has_adapter(role_dir) else None)
    return bool(wanted) and read_model_dtype(role_dir / HF_MODEL_DIR) not in ("float32", wanted)


def _find_base_model(role_dir: Path, config: Config, history: History) -> ModelSource:
    """Return the model on which a role's adapter was trained. `model.path` may say where it has moved."""
    saved = get_latest_setup(history)
    trust_remote_code = config.model.trust_remote_code
    if own_base := saved["settings"].get(_BASE_MODEL_KEYS.get(role_dir.name)):
        return ModelSource(os.path.expanduser(own_base), "model.path", trust_remote_code)
    path = os.path.expanduser(config.model.path or saved["settings"]["model.path"])
    if digest_contents(path, *WEIGHT_FILE_PATTERNS) != saved["inputs"]["model"]:
        raise UserError(
            f"{role_dir} has its adapter merged in bfloat16, which rounds much of it away, and {path} is not its base. "
            "Name that with model.path, or set export.dtype=bfloat16 or export.adapter=true."
        )
    return ModelSource(
        path,
        "model.path",
        trust_remote_code,
        overrides=saved["settings"]["model.override_config"],
        revision=saved["inputs"].get("model_commit"),
    )


def _copy_files(
    source: Path, target: Path, workers: FileWorkers, *, move: bool = False, exclude: tuple[str, ...] = ()
) -> None:
    """Copy or move a directory's files. The results are never links, and have the mode of the user's umask."""
    copies = []
    for file in filter(Path.is_file, sorted(source.rglob("*"))):
        if any(map(file.match, exclude)):
            continue
        destination = target / file.relative_to(source)
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.touch()
        if move:
            _replace_keeping_mode(destination, file)
        else:
            copies.append((file, destination))
    if copies:
        workers.map(_copy_file, copies)


def _copy_file(source_and_destination: tuple[Path, Path]) -> None:
    fsync(shutil.copyfile(*source_and_destination))


def _replace_keeping_mode(old: Path, new: Path) -> None:
    """Rename `new` over `old`, with the mode of `old`: safetensors writes files that only their owner may read."""
    shutil.copymode(old, new)
    new.replace(old)


def _cast_weights(model_dir: Path, dtype: torch.dtype, workers: FileWorkers) -> None:
    """Cast the weights of a model or an adapter in place. Each worker holds one file at a time."""
    total_bytes = sum(workers.map(partial(_cast_file, dtype=dtype), list(model_dir.glob("*.safetensors"))))
    is_adapter = (model_dir / WEIGHTS_FILE).exists()
    if not is_adapter:
        _update_json(model_dir / "config.json", {"dtype": dtype_name(dtype)})
        _update_json(model_dir / "model.safetensors.index.json", {"metadata": {"total_size": total_bytes}})


def _cast_file(file: Path, dtype: torch.dtype) -> int:
    """Cast a safetensors file in place, and return the bytes of its tensors."""
    tensors = safetensors.torch.load_file(file)
    tensors = {name: tensor.to(transfer_dtype(tensor, dtype)) for name, tensor in tensors.items()}
    cast_file = file.with_suffix(".cast")
    safetensors.torch.save_file(tensors, cast_file, {"format": "pt"})
    fsync(cast_file)
    _replace_keeping_mode(file, cast_file)
    return sum(tensor.nbytes for tensor in tensors.values())


def _update_json(file: Path, changes: dict[str, Any]) -> None:
    """Set top-level keys of a JSON file, if it exists."""
    if file.exists():
        file.write_text(json.dumps(json.loads(file.read_text()) | changes, indent=2))
