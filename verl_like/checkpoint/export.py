"""From a checkpoint to a directory that stands alone: the model or its adapter, the tokenizer, and a model card."""

import json
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import safetensors.torch
import torch

from verl_like.checkpoint.history import Period, latest
from verl_like.checkpoint.manifest import contents
from verl_like.checkpoint.model_card import model_card
from verl_like.checkpoint.state import Damaged, find_checkpoint, verified_state
from verl_like.config import Config
from verl_like.errors import ConfigError, UserError
from verl_like.models.loading import ModelSource
from verl_like.models.lora.adapter import CONFIG_FILE, WEIGHTS_FILE
from verl_like.models.weights.dtypes import transfer_dtype
from verl_like.output import atomic_write, describe_disk_error, never_replace
from verl_like.training.float32_export import export_master_weights, export_merged_lora

MODEL, ADAPTER = "huggingface", "lora_adapter"
_OF_THE_WEIGHTS = ("*.safetensors", "*.safetensors.index.json", "config.json")
_OWN_BASE = {"critic": "critic.model.path", "reward_model": "algorithm.prime.model.path"}


def export(config: Config) -> Path:
    settings = config.export
    if not settings.checkpoint or not settings.output:
        raise ConfigError("Give export.checkpoint=RUN_DIRECTORY and export.output=NEW_DIRECTORY.")
    checkpoint, state = find_checkpoint(Path(settings.checkpoint).expanduser().absolute(), "export.checkpoint")
    role, roles = checkpoint / settings.role, [name for name, model in state["models"].items() if model["has_weights"]]
    if settings.role not in roles:
        raise UserError(f"export.role={settings.role}: {checkpoint} holds only {', '.join(roles)}.")
    if settings.adapter and not (role / ADAPTER).is_dir():
        raise UserError(f"The {settings.role} in {checkpoint} has no adapter. Remove export.adapter.")
    output = Path(settings.output).expanduser().absolute()
    try:
        with atomic_write(output, never_replace, "export.output") as new:
            if settings.adapter:
                _assemble(role / MODEL, new, without=_OF_THE_WEIGHTS)
                _assemble(role / ADAPTER, new)
                if settings.dtype:
                    _cast(new, getattr(torch, settings.dtype))
            else:
                if _is_too_narrow(role, settings.dtype) and not (role / ADAPTER).is_dir():
                    verified_state(checkpoint)
                write_model(role, new, config, state["history"])
            # Held-out scores are the actor's.
            run = checkpoint.parent if settings.role == "actor" else None
            write_card(new, state["history"], state["progress"]["step"], run, settings.adapter)
    except Damaged as fault:
        raise UserError(f"The float32 weights in {checkpoint} are damaged: {fault}. Remove export.dtype.") from None
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"export.output={output} cannot be written: {describe_disk_error(output, error)}.") from None
    return output


def write_model(role: Path, target: Path, config: Config, history: list[Period], moves: bool = False) -> None:
    """A saved role as a model in `export.dtype`, cast from its float32 weights. With `moves`, `role` gives files up."""
    dtype, has_adapter = config.export.dtype, (role / ADAPTER).is_dir()
    if _is_too_narrow(role, dtype):
        rounded = ModelSource(str(role / MODEL), "export.checkpoint", config.model.trust_remote_code)
        with TemporaryDirectory(dir=target.parent) as wide:
            if has_adapter:  # Format 1 merged it in the compute dtype.
                export_merged_lora(rounded, _base_of(role, config, history), role / ADAPTER, Path(wide))
            else:
                export_master_weights(rounded, role / "state", Path(wide))
            _assemble(role / MODEL, target, moves, without=_OF_THE_WEIGHTS)
            _assemble(Path(wide), target, moves=True)
    else:
        is_too_wide = dtype not in (None, dtype_of(role / MODEL))
        _assemble(role / MODEL, target, moves)
        if dtype and is_too_wide:
            _cast(target, getattr(torch, dtype))
    _assemble(role / ADAPTER, target / ADAPTER, moves)


def dtype_of(model: Path) -> str:
    return str(json.loads((model / "config.json").read_text())["dtype"])


def _is_too_narrow(role: Path, dtype: str | None) -> bool:
    wants_float32 = dtype == "float32" or (dtype is None and (role / ADAPTER).is_dir())
    return wants_float32 and dtype_of(role / MODEL) != "float32"


def _base_of(role: Path, config: Config, history: list[Period]) -> ModelSource:
    then = latest(history)
    settings, own = then["settings"], then["settings"].get(_OWN_BASE.get(role.name))
    path = os.path.expanduser(own or config.model.path or settings["model.path"])
    if not own and contents(path, "*.safetensors", "*.bin") != then["inputs"]["model"]:
        raise UserError(
            f"{role} has its adapter merged in bfloat16, which rounds much of it away, and {path} is not its base. "
            "Name that with model.path, or set export.dtype=bfloat16 or export.adapter=true."
        )
    overrides, revision = ({}, None) if own else (settings["model.override_config"], then["inputs"].get("model_commit"))
    return ModelSource(path, "model.path", config.model.trust_remote_code, overrides, revision=revision)


def _assemble(source: Path, target: Path, moves: bool = False, without: tuple[str, ...] = ()) -> None:
    """The files are the target's own, and have the mode of the user's umask."""
    for file in filter(Path.is_file, sorted(source.rglob("*"))):
        if not any(map(file.match, without)):
            (copy := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            copy.touch()
            _replace(copy, file) if moves else shutil.copyfile(file, copy)


def _replace(old: Path, new: Path) -> None:
    """Safetensors writes files that only their owner may read."""
    shutil.copymode(old, new)
    new.replace(old)


def write_card(model: Path, history: list[Period], step: int, run: Path | None, is_adapter: bool = False) -> None:
    file = model / (CONFIG_FILE if is_adapter else "config.json")
    (model / "README.md").write_text(model_card(json.loads(file.read_text()), history, step, run), encoding="utf-8")


def _cast(model: Path, dtype: torch.dtype) -> None:
    size = 0
    for file in model.glob("*.safetensors"):
        tensors = safetensors.torch.load_file(file)
        tensors = {name: tensor.to(transfer_dtype(tensor, dtype)) for name, tensor in tensors.items()}
        size += sum(tensor.nbytes for tensor in tensors.values())
        safetensors.torch.save_file(tensors, cast := file.with_suffix(".cast"), {"format": "pt"})
        _replace(file, cast)
    if (model / WEIGHTS_FILE).exists():
        return
    changes = {"config.json": {"dtype": str(dtype).removeprefix("torch.")}}
    changes["model.safetensors.index.json"] = {"metadata": {"total_size": size}}  # type: ignore[dict-item]
    for name, change in changes.items():
        if (file := model / name).exists():
            file.write_text(json.dumps(json.loads(file.read_text()) | change, indent=2))
