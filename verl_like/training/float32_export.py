"""Float32 exports of a saved role, for when the Hugging Face export in its checkpoint was rounded to bfloat16."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from verl_like.config.roles import HeadType
from verl_like.config.sections.model import LoraSettings
from verl_like.models.loading import ModelSource
from verl_like.models.lora.adapter import peft_file_key
from verl_like.models.lora.peft import resolve_lora_adapter
from verl_like.models.lora.stored import find_adapter_weights
from verl_like.models.weights.dtypes import cast_to_float32
from verl_like.models.weights.files import WeightFiles
from verl_like.models.weights.names import (
    HubNameConverter,
    stacked_expert_names,
    unique_state_dict,
    unstack_experts,
    weight_shapes,
)
from verl_like.models.weights.shares import Share, plan_shares
from verl_like.models.weights.stored import map_tensors
from verl_like.models.weights.unloaded import UnloadedWeights
from verl_like.models.weights.writer import (
    WeightFile,
    copy_for_export,
    rename_weight_files,
    write_index_and_configs,
    write_weight_files,
)
from verl_like.training.dcp_reader import DcpReader
from verl_like.training.digests import fsync
from verl_like.training.file_workers import FileWorkers
from verl_like.training.megatron.checkpoint_reader import MegatronCheckpointReader


def export_master_weights(rounded: ModelSource, state_directory: Path, target: Path, workers: FileWorkers) -> None:
    """Export the float32 master weights of a sharded checkpoint to `target`. Each worker reads and writes a share.

    `rounded` is the role's own Hugging Face export, which supplies the architecture.
    """
    head = _infer_head(rounded, has_score="model.score.weight" in DcpReader(state_directory).shapes)
    skeleton = rounded.build_skeleton(head)
    shares = plan_shares(weight_shapes(skeleton), HubNameConverter(skeleton), torch.float32, workers.count)
    write = partial(_write_master_weights, rounded, head, state_directory, target)
    _finish(skeleton, list(chain(*workers.map(write, list(enumerate(shares))))), target)


def _write_master_weights(
    rounded: ModelSource, head: HeadType, state_directory: Path, target: Path, numbered_share: tuple[int, Share]
) -> list[WeightFile]:
    """Write one share, reading one tensor at a time."""
    number, share = numbered_share
    skeleton, names = rounded.build_skeleton(head), list(chain(*share))
    if (state_directory / "metadata.json").exists():  # Only Megatron writes this file.
        weights = MegatronCheckpointReader(state_directory, skeleton, master_weights=True).read(names)
    else:
        weights = _read_fsdp_weights(DcpReader(state_directory), skeleton, set(names))
    return _write_float32(rounded, skeleton, weights, target, number)


def export_merged_lora(
    rounded: ModelSource, base: ModelSource, adapter_directory: Path, target: Path, head: HeadType | None = None
) -> None:
    """Merge a saved LoRA adapter into its base model, and export the result to `target` in float32."""
    stored = map_tensors(find_adapter_weights(str(adapter_directory)))
    head = head or _infer_head(rounded, has_score=peft_file_key("score.weight") in stored)
    skeleton = rounded.build_skeleton(head)
    adapter = resolve_lora_adapter(
        rounded, head, LoraSettings(lora_adapter_path=str(adapter_directory)), "actor", seed=0
    )
    assert adapter
    trained = {name: stored[peft_file_key(name)] for name in adapter.shapes if peft_file_key(name) in stored}
    weights = WeightFiles(base, head, skeleton).read(weight_shapes(skeleton))
    _finish(skeleton, _write_float32(rounded, skeleton, adapter.merge_into(weights, trained), target), target)


def _infer_head(source: ModelSource, has_score: bool) -> HeadType:
    [architecture] = source.config().architectures
    if architecture.endswith("ForSequenceClassification"):
        return "reward"
    return "value" if has_score or architecture.endswith("ForTokenClassification") else "lm"


def _read_fsdp_weights(reader: DcpReader, skeleton: Any, wanted: set[str]) -> Iterator[tuple[str, Tensor]]:
    stacked = stacked_expert_names(skeleton)
    for name, meta in unique_state_dict(skeleton).items():
        if name in wanted:
            yield name, reader.read(f"model.{name}")
        elif name in stacked and wanted.intersection(dict(unstack_experts(name, meta))):
            experts = unstack_experts(name, reader.read(f"model.{name}"))
            yield from ((each, weight) for each, weight in experts if each in wanted)


def _write_float32(
    rounded: ModelSource, skeleton: Any, weights: Iterator[tuple[str, Tensor]], target: Path, share_number: int = 0
) -> list[WeightFile]:
    copies = copy_for_export(HubNameConverter(skeleton), cast_to_float32(weights), torch.float32)
    unloaded = UnloadedWeights(rounded).read() if share_number == 0 and skeleton.can_generate() else ()
    files = write_weight_files(chain(copies, unloaded), target, share_number)
    for file in files:
        fsync(file.path)
    return files


def _finish(skeleton: Any, files: list[WeightFile], target: Path) -> None:
    write_index_and_configs(skeleton, rename_weight_files(files, num_before=0, total=len(files)), torch.float32, target)
