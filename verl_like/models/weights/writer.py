"""Writes a stream of weights as a Hugging Face model directory, with bounded memory.

`save_pretrained` and huggingface_hub's `save_torch_state_dict` need the whole state dict at once. Here each of any
number of writers holds one file's worth at a time. Files are named last, since a name includes how many there are.
"""

import copy
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from verl_like.compat.transformers import save_remote_code
from verl_like.models.weights.dtypes import transfer_dtype
from verl_like.models.weights.names import HubNameConverter
from verl_like.models.weights.score_head_code import get_architecture, save_score_head_code

MAX_EXPORT_FILE_BYTES = 2**32


@dataclass(frozen=True)
class WeightFile:
    """A safetensors file of an export."""

    path: Path
    names: list[str]
    weight_bytes: int


def copy_for_export(
    converter: HubNameConverter, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Yield a contiguous CPU copy of each weight, under the name that the model's files on the Hub use."""
    for name, tensor in converter(weights):
        yield name, tensor.to("cpu", transfer_dtype(tensor, dtype), memory_format=torch.contiguous_format, copy=True)


def write_weight_files(weights: Iterable[tuple[str, Tensor]], directory: Path, writer_id: int) -> list[WeightFile]:
    """Write the weights from `copy_for_export` to files with temporary names, which no other writer uses."""
    directory.mkdir(parents=True, exist_ok=True)
    files: list[WeightFile] = []
    pending: dict[str, Tensor] = {}
    pending_bytes = 0

    def flush() -> None:
        files.append(WeightFile(directory / f"{writer_id}_{len(files)}", list(pending), pending_bytes))
        safetensors.torch.save_file(pending, files[-1].path, {"format": "pt"})
        pending.clear()

    for name, tensor in weights:
        if pending and pending_bytes + tensor.nbytes > MAX_EXPORT_FILE_BYTES:
            flush()
            pending_bytes = 0
        pending[name] = tensor
        pending_bytes += tensor.nbytes
    flush()
    return files


def rename_weight_files(files: list[WeightFile], *, num_before: int, total: int) -> list[WeightFile]:
    """Give files their final names, as those that follow the first `num_before` of the model's `total`."""
    renamed = []
    for number, file in enumerate(files, num_before + 1):
        name = f"model-{number:05}-of-{total:05}.safetensors" if total > 1 else SAFE_WEIGHTS_NAME
        renamed.append(replace(file, path=file.path.rename(file.path.with_name(name))))
    return renamed


def write_index_and_configs(skeleton: Any, files: list[WeightFile], dtype: torch.dtype, directory: Path) -> None:
    """Add all that `from_pretrained` needs beside a model's renamed weight files. A single file has no index."""
    if len(files) > 1:
        index = {
            "metadata": {"total_size": sum(file.weight_bytes for file in files)},
            "weight_map": {name: file.path.name for file in files for name in file.names},
        }
        (directory / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index))
    config = copy.deepcopy(skeleton.config)
    config.dtype = dtype
    config.architectures = [get_architecture(skeleton)]
    save_remote_code(skeleton, config, directory)
    save_score_head_code(skeleton, config, directory)
    config.save_pretrained(directory)
    if skeleton.can_generate():
        skeleton.generation_config.to_json_file(directory / "generation_config.json")
