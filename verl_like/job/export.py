"""From a checkpoint to a directory that stands alone: the model or its adapter, the tokenizer, and a model card."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from verl_like.config.stages import ExportConfig
from verl_like.errors import ConfigError, UserError
from verl_like.job.model_card import model_card
from verl_like.job.run_directory import find_checkpoint
from verl_like.models.adapters import CONFIG_FILE, WEIGHTS_FILE
from verl_like.models.dtypes import travelling_dtype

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
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise UserError(f"export.output={output} exists already. Name a new directory, or remove it.")
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f"{output.name}.", output.parent) as scratch:
            assemble(checkpoint / settings.role, made := Path(scratch, "model"), settings.adapter)
            if settings.dtype:
                _cast(made, getattr(torch, settings.dtype))
            write_card(made, state, checkpoint.parent, settings.adapter)
            made.replace(output)
    except OSError as error:
        raise UserError(f"export.output={output} cannot be written: {error}.") from None
    return output


def assemble(role: Path, target: Path, adapter_only: bool = False) -> None:
    """Weights are linked where the file system can. The small files, which people edit, are copies."""

    def place(source: str, destination: str) -> None:
        try:
            (os.link if source.endswith(".safetensors") else shutil.copy)(source, destination)
        except OSError:
            shutil.copy(source, destination)

    ignored = shutil.ignore_patterns(*_OF_THE_WEIGHTS) if adapter_only else None
    shutil.copytree(role / MODEL, target, ignore=ignored, copy_function=place)
    if (role / ADAPTER).is_dir():
        beside = target if adapter_only else target / ADAPTER
        shutil.copytree(role / ADAPTER, beside, copy_function=place, dirs_exist_ok=True)


def write_card(model: Path, state: dict[str, Any], run: Path, is_adapter: bool = False) -> None:
    file = model / (CONFIG_FILE if is_adapter else "config.json")
    (model / "README.md").write_text(model_card(json.loads(file.read_text()), state, run), encoding="utf-8")


def _cast(model: Path, dtype: torch.dtype) -> None:
    size = 0
    for file in model.glob("*.safetensors"):
        tensors = safetensors.torch.load_file(file)
        tensors = {name: tensor.to(travelling_dtype(tensor, dtype)) for name, tensor in tensors.items()}
        size += sum(tensor.nbytes for tensor in tensors.values())
        safetensors.torch.save_file(tensors, cast := file.with_suffix(".cast"), {"format": "pt"})
        cast.replace(file)  # Never in place: it may be a link to the checkpoint's.
    if (model / WEIGHTS_FILE).exists():
        return
    changes = {"config.json": {"dtype": str(dtype).removeprefix("torch.")}}
    changes["model.safetensors.index.json"] = {"metadata": {"total_size": size}}  # type: ignore[dict-item]
    for name, change in changes.items():
        if (file := model / name).exists():
            file.write_text(json.dumps(json.loads(file.read_text()) | change, indent=2))
