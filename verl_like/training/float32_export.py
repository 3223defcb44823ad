"""Float32 exports of a saved role, for when the Hugging Face export in its checkpoint was rounded to bfloat16."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from verl_like.config.roles import HeadType
from verl_like.config.sections.model import LoraSettings
from verl_like.models.loading import ModelSource
from verl_like.models.lora.adapter import WEIGHTS_FILE, peft_file_key
from verl_like.models.lora.peft import resolve_lora_adapter
from verl_like.models.weights.dtypes import cast_to_float32
from verl_like.models.weights.files import WeightFiles
from verl_like.models.weights.names import stacked_expert_names, unique_state_dict, unstack_experts, weight_shapes
from verl_like.models.weights.unloaded import UnloadedWeights
from verl_like.models.weights.writer import copy_for_export, write_hf_model
from verl_like.training.dcp_reader import DcpReader
from verl_like.training.megatron.checkpoint_reader import MegatronCheckpointReader


def export_master_weights(rounded: ModelSource, state_directory: Path, target: Path) -> None:
    """Export the float32 master weights of a sharded checkpoint to `target`, reading one tensor at a time.

    `rounded` is the role's own Hugging Face export, which supplies the architecture.
    """
    reader = DcpReader(state_directory)
    skeleton = rounded.build_skeleton(_infer_head(rounded, has_score="model.score.weight" in reader.shapes))
    if (state_directory / "metadata.json").exists():  # Only Megatron writes this file.
        megatron_reader = MegatronCheckpointReader(state_directory, skeleton, master_weights=True)
        weights = megatron_reader.read(weight_shapes(skeleton))
    else:
        weights = _read_fsdp_weights(reader, skeleton)
    _write_float32(rounded, skeleton, weights, target)


def export_merged_lora(rounded: ModelSource, base: ModelSource, adapter_directory: Path, target: Path) -> None:
    """Merge a saved LoRA adapter into its base model again, and export the result to `target` in float32."""
    stored = safetensors.torch.load_file(adapter_directory / WEIGHTS_FILE)
    head = _infer_head(rounded, has_score=peft_file_key("score.weight") in stored)
    skeleton = rounded.build_skeleton(head)
    adapter = resolve_lora_adapter(
        rounded, head, LoraSettings(lora_adapter_path=str(adapter_directory)), "actor", seed=0
    )
    assert adapter
    trained = {name: stored[peft_file_key(name)] for name in adapter.shapes}
    weights = WeightFiles(base, head, skeleton).read(weight_shapes(skeleton))
    _write_float32(rounded, skeleton, adapter.merge_into(weights, trained), target)


def _infer_head(source: ModelSource, has_score: bool) -> HeadType:
    [architecture] = source.config().architectures
    if architecture.endswith("ForSequenceClassification"):
        return "reward"
    return "value" if has_score or architecture.endswith("ForTokenClassification") else "lm"


def _read_fsdp_weights(reader: DcpReader, skeleton: Any) -> Iterator[tuple[str, Tensor]]:
    stacked = stacked_expert_names(skeleton)
    for name in unique_state_dict(skeleton):
        tensor = reader.read(f"model.{name}")
        yield from unstack_experts(name, tensor) if name in stacked else [(name, tensor)]


def _write_float32(rounded: ModelSource, skeleton: Any, weights: Iterator[tuple[str, Tensor]], target: Path) -> None:
    copies = copy_for_export(skeleton, cast_to_float32(weights), torch.float32)
    unloaded = UnloadedWeights(rounded) if skeleton.can_generate() else None
    write_hf_model(skeleton, copies, torch.float32, target, unloaded)
