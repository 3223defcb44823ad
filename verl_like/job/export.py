"""From a checkpoint to a directory that stands alone: the model or its adapter, the tokenizer, and a model card."""

import json
import shutil
from pathlib import Path

import safetensors.torch
import torch

from verl_like.config.stages import ExportConfig
from verl_like.errors import ConfigError, UserError
from verl_like.job.checkpoint_state import find_checkpoint
from verl_like.job.history import Period
from verl_like.job.model_card import model_card
from verl_like.models.adapters import CONFIG_FILE, WEIGHTS_FILE
from verl_like.models.dtypes import travelling_dtype
from verl_like.output import disk_fault, never, writing

MODEL, ADAPTER = "huggingface", "lora_adapter"
_OF_THE_WEIGHTS = ("*.safetensors", "*.safetensors.index.json", "config.json")


def export(settings: ExportConfig) -> Path:
    if not settings.checkpoint or not settings.output:
        raise ConfigError("Give export.checkpoint=RUN_DIRECTORY and export.output=NEW_DIRECTORY.")
    checkpoint, state = find_checkpoint(Path(settings.checkpoint).expanduser().absolute(), "export.checkpoint")
    roles = [name for name, model in state["models"].items() if model["has_weights"]]
    if settings.role not in roles:
        raise UserError(f"export.role={settings.role}: {checkpoint} holds only {', '.join(roles)}.")
    if settings.adapter and not (checkpoint / settings.role / ADAPTER).is_dir():
        raise UserError(f"The {settings.role} in {checkpoint} has no adapter. Remove export.adapter.")
    output = Path(settings.output).expanduser().absolute()
    try:
        with writing(output, never, "export.output") as new:
            assemble(checkpoint / settings.role, new, settings.adapter)
            if settings.dtype:
                _cast(new, getattr(torch, settings.dtype))
            write_card(new, state["history"], state["progress"]["step"], checkpoint.parent, settings.adapter)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"export.output={output} cannot be written: {disk_fault(output, error)}.") from None
    return output


def assemble(role: Path, target: Path, adapter_only: bool = False, moves: bool = False) -> None:
    """Its files are its own, and have the mode of the user's umask. With `moves`, `role` gives them up."""
    for source, place in ((role / MODEL, target), (role / ADAPTER, target if adapter_only else target / ADAPTER)):
        for file in filter(Path.is_file, sorted(source.rglob("*"))):
            if adapter_only and source.name == MODEL and any(map(file.match, _OF_THE_WEIGHTS)):
                continue
            (copy := place / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            copy.touch()
            _replace(copy, file) if moves else shutil.copyfile(file, copy)


def _replace(old: Path, new: Path) -> None:
    """Safetensors writes files that only their owner may read."""
    shutil.copymode(old, new)
    new.replace(old)


def write_card(model: Path, history: list[Period], step: int, run: Path, is_adapter: bool = False) -> None:
    file = model / (CONFIG_FILE if is_adapter else "config.json")
    (model / "README.md").write_text(model_card(json.loads(file.read_text()), history, step, run), encoding="utf-8")


def _cast(model: Path, dtype: torch.dtype) -> None:
    size = 0
    for file in model.glob("*.safetensors"):
        tensors = safetensors.torch.load_file(file)
        tensors = {name: tensor.to(travelling_dtype(tensor, dtype)) for name, tensor in tensors.items()}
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
