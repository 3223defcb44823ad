"""Copying, casting and editing the files of a Hugging Face model directory."""

import json
import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from verl_like.models.lora.adapter import WEIGHTS_FILE
from verl_like.models.weights.dtypes import transfer_dtype
from verl_like.platforms.precision import dtype_name
from verl_like.training.digests import fsync
from verl_like.training.file_workers import FileWorkers


def list_files(directory: Path, exclude: tuple[str, ...] = ()) -> list[str]:
    """Return the relative paths of the files under a directory, without those that match a pattern of `exclude`."""
    files = filter(Path.is_file, sorted(directory.rglob("*")))
    return [file.relative_to(directory).as_posix() for file in files if not any(map(file.match, exclude))]


def copy_files(source: Path, names: Iterable[str], target: Path, workers: FileWorkers, *, move: bool = False) -> None:
    """Copy or move files of a directory. The results are never links, and have the mode of the user's umask."""
    copies = []
    for name in names:
        destination = target / name
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.touch()
        if move:
            _replace_keeping_mode(destination, source / name)
        else:
            copies.append((source / name, destination))
    if copies:
        workers.map(_copy_file, copies)


def _copy_file(source_and_destination: tuple[Path, Path]) -> None:
    fsync(shutil.copyfile(*source_and_destination))


def _replace_keeping_mode(old: Path, new: Path) -> None:
    """Rename `new` over `old`, with the mode of `old`: safetensors writes files that only their owner may read."""
    shutil.copymode(old, new)
    new.replace(old)


def cast_weights(model_dir: Path, dtype: torch.dtype, workers: FileWorkers) -> None:
    """Cast the weights of a model or an adapter in place. Each worker holds one file at a time."""
    total_bytes = sum(workers.map(partial(_cast_file, dtype=dtype), list(model_dir.glob("*.safetensors"))))
    is_adapter = (model_dir / WEIGHTS_FILE).exists()
    if not is_adapter:
        update_json(model_dir / "config.json", {"dtype": dtype_name(dtype)})
        update_json(model_dir / "model.safetensors.index.json", {"metadata": {"total_size": total_bytes}})


def _cast_file(file: Path, dtype: torch.dtype) -> int:
    """Cast a safetensors file in place, and return the bytes of its tensors."""
    tensors = safetensors.torch.load_file(file)
    tensors = {name: tensor.to(transfer_dtype(tensor, dtype)) for name, tensor in tensors.items()}
    cast_file = file.with_suffix(".cast")
    safetensors.torch.save_file(tensors, cast_file, {"format": "pt"})
    fsync(cast_file)
    _replace_keeping_mode(file, cast_file)
    return sum(tensor.nbytes for tensor in tensors.values())


def update_json(file: Path, changes: dict[str, Any]) -> None:
    """Set top-level keys of a JSON file, if it exists."""
    if file.exists():
        file.write_text(json.dumps(read_json(file) | changes, indent=2))


def read_json(file: Path) -> dict[str, Any]:
    """Read one of a model's JSON files. The result is empty if the model has no such file."""
    return dict(json.loads(file.read_text(encoding="utf-8-sig"))) if file.exists() else {}
