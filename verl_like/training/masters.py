"""A saved role's float32 weights, for an export that is wider than the one in its checkpoint."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from verl_like.config.schema import LoraKeys
from verl_like.models.loading import Head, ModelSource
from verl_like.models.lora.adapter import WEIGHTS_FILE, stored_name
from verl_like.models.lora.peft import describe
from verl_like.models.weights.dtypes import in_float32
from verl_like.models.weights.files import WeightFiles, export, for_export
from verl_like.models.weights.names import expert_pieces, saved_tensors, stacked_experts, weight_shapes
from verl_like.training.megatron.stored import StoredWeights
from verl_like.training.state_files import StateFiles


def export_masters(rounded: ModelSource, state: Path, target: Path) -> None:
    """`rounded` is the role's own export, which says what the model is. One tensor is read at a time."""
    files = StateFiles(state)
    skeleton = rounded.skeleton(_head_of(rounded, "model.score.weight" in files.shapes))
    if (state / "metadata.json").exists():  # Megatron's.
        weights = StoredWeights(state, skeleton, masters=True).read(weight_shapes(skeleton))
    else:
        weights = _of_fsdp(files, skeleton)
    _write(skeleton, weights, target)


def export_merged(rounded: ModelSource, base: ModelSource, adapter_directory: Path, target: Path) -> None:
    """The adapter, merged into its base anew."""
    stored = safetensors.torch.load_file(adapter_directory / WEIGHTS_FILE)
    skeleton = rounded.skeleton(head := _head_of(rounded, stored_name("score.weight") in stored))
    adapter = describe(rounded, head, LoraKeys(lora_adapter_path=str(adapter_directory)), "actor", seed=0)
    assert adapter
    trained = {name: stored[stored_name(name)] for name in adapter.shapes}
    weights = WeightFiles(base, head, skeleton).read(weight_shapes(skeleton))
    _write(skeleton, adapter.merged(weights, trained), target)


def _head_of(model: ModelSource, has_a_score: bool) -> Head:
    [architecture] = model.config().architectures
    if architecture.endswith("ForSequenceClassification"):
        return "reward"
    return "value" if has_a_score or architecture.endswith("ForTokenClassification") else "lm"


def _of_fsdp(files: StateFiles, skeleton: Any) -> Iterator[tuple[str, Tensor]]:
    stacked = stacked_experts(skeleton)
    for name in saved_tensors(skeleton):
        tensor = files.read(f"model.{name}")
        yield from expert_pieces(name, tensor) if name in stacked else [(name, tensor)]


def _write(skeleton: Any, weights: Iterator[tuple[str, Tensor]], target: Path) -> None:
    export(skeleton, for_export(skeleton, in_float32(weights), torch.float32), torch.float32, target)
