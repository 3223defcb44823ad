"""Finds and opens the files of a model's weights, choosing among them as `from_pretrained` does."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from verl_like.compat.transformers import find_optional_file
from verl_like.models.loading import ModelSource


def find_weight_files(source: ModelSource, *, is_wanted: Callable[[str], bool] = bool) -> list[str]:
    """Return the local paths of a model's weight files, downloading them if need be. A later file's tensor wins.

    Of a sharded model, only the shards that hold a key that `is_wanted` are returned.
    """
    named = getattr(source.config(), "transformers_weights", None)
    for name in [named] if named else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME]:
        if not (file := find_optional_file(source.path, name, source.revision)):
            continue
        if not name.endswith(".index.json"):
            return [file]
        weight_map = json.loads(Path(file).read_text())["weight_map"]
        shards = {shard for key, shard in weight_map.items() if is_wanted(key)}
        return [source.resolve_file(shard) for shard in sorted(shards)]
    return []


def map_wanted_tensors(source: ModelSource, is_wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    """Memory-map those of a model's tensors whose key `is_wanted`. No other shard is downloaded."""
    files = find_weight_files(source, is_wanted=is_wanted)
    return {key: tensor for file in files for key, tensor in map_tensors(file).items() if is_wanted(key)}


def map_tensors(file: str | Path) -> dict[str, Tensor]:
    """Memory-map the tensors of a safetensors or pickled file. No code in a pickle is run."""
    if str(file).endswith(".safetensors"):
        return safetensors.torch.load_file(file)
    return dict(torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file)))
