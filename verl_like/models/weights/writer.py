"""Writes a stream of weights as a Hugging Face model directory, with bounded memory.

`save_pretrained` and huggingface_hub's `save_torch_state_dict` need the whole state dict at once. Here weights are
gathered from the ranks one by one, and only one file's worth is held at a time.
"""

import copy
import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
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
from verl_like.models.weights.unloaded import UnloadedWeights

MAX_EXPORT_FILE_BYTES = 2**32


def _copy_to_host(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to("cpu", dtype, memory_format=torch.contiguous_format, copy=True)


def copy_for_export(
    skeleton: Any,
    weights: Iterable[tuple[str, Tensor]],
    dtype: torch.dtype,
    copy_to_host: Callable[[Tensor, torch.dtype], Tensor] = _copy_to_host,
) -> Iterator[tuple[str, Tensor]]:
    """Yield a contiguous CPU copy of each weight, under the name that the model's files on the Hub use."""
    for name, tensor in HubNameConverter(skeleton)(weights):
        yield name, copy_to_host(tensor, transfer_dtype(tensor, dtype))


def write_hf_model(
    skeleton: Any,
    weights: Iterable[tuple[str, Tensor]],
    dtype: torch.dtype,
    directory: Path,
    unloaded: UnloadedWeights | None = None,
) -> None:
    """Write the weights from `copy_for_export`, any unloaded ones and the configs, for `from_pretrained` to load."""
    directory.mkdir(parents=True, exist_ok=True)
    _write_safetensors(chain(weights, unloaded.read() if unloaded else ()), directory)
    config = copy.deepcopy(skeleton.config)
    config.dtype = dtype
    config.architectures = [get_architecture(skeleton)]
    save_remote_code(skeleton, config, directory)
    save_score_head_code(skeleton, config, directory)
    config.save_pretrained(directory)
    if skeleton.can_generate():
        skeleton.generation_config.to_json_file(directory / "generation_config.json")


def _write_safetensors(weights: Iterable[tuple[str, Tensor]], directory: Path) -> None:
    """Write one file, or several and their index. Files are named last, since a name includes how many there are."""
    names_per_file: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    pending_bytes = total_bytes = 0

    def flush() -> None:
        safetensors.torch.save_file(pending, directory / str(len(names_per_file)), {"format": "pt"})
        names_per_file.append(list(pending))
        pending.clear()

    for name, tensor in weights:
        if pending and pending_bytes + tensor.nbytes > MAX_EXPORT_FILE_BYTES:
            flush()
            pending_bytes = 0
        pending[name] = tensor
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()

    num_files = len(names_per_file)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(names_per_file):
        file = f"model-{number + 1:05}-of-{num_files:05}.safetensors" if num_files > 1 else SAFE_WEIGHTS_NAME
        (directory / str(number)).rename(directory / file)
        weight_map |= dict.fromkeys(names, file)
    if num_files > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (directory / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index))
