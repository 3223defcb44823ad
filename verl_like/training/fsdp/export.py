"""An FSDP model's shards for an export, and putting them together again."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from verl_like.models.weights.names import is_lora_weight, unique_state_dict
from verl_like.parallel.dims import ParallelDims
from verl_like.training.fsdp.sharding import find_local_shards
from verl_like.training.weight_shards import ShardedWeights, WeightShard


def collect_export_shards(model: Any, dtype: torch.dtype, parallel: ParallelDims) -> ShardedWeights:
    """Return this rank's shards of all but a LoRA adapter's weights. The ranks that hold the same one take turns."""
    unsharded = {name for name, tensor in unique_state_dict(model).items() if not isinstance(tensor, DTensor)}
    rank, shards = dist.get_rank(), []
    for name, (tensor, rows) in find_local_shards(model).items():
        if is_lora_weight(name):
            continue
        if name in unsharded:  # A buffer, which keeps its own dtype.
            is_sender, sent_dtype = rank == 0, tensor.dtype
        else:
            is_sender, sent_dtype = _pick_replica(name, parallel) == rank // parallel.dp_shard, dtype
        if is_sender:
            shards.append(WeightShard((name,), rows if isinstance(rows, tuple) else (rows,), tensor, sent_dtype))
    return ShardedWeights(shards, _assemble)


def _pick_replica(name: str, parallel: ParallelDims) -> int:
    """Choose the HSDP replica that sends a weight. By its name, since ranks hold different experts."""
    return zlib.crc32(name.encode()) % parallel.dp_replicate


def _assemble(names: list[str], shards: list[WeightShard]) -> Iterator[tuple[str, Tensor]]:
    by_name = defaultdict[str, list[WeightShard]](list)
    for shard in shards:
        by_name[shard.names[0]].append(shard)
    return ((name, _join(by_name[name])) for name in names if name in by_name)


def _join(shards: list[WeightShard]) -> Tensor:
    """Join the shards of one weight. A shard's place is a slice for each of its leading dimensions."""
    first = shards[0].tensor
    if len(shards) == 1:
        return first
    leading = [max(each.stop for each in slices) for slices in zip(*(shard.place for shard in shards), strict=True)]
    full = first.new_empty(*leading, *first.shape[len(leading) :])
    for shard in shards:
        full[shard.place] = shard.tensor
    return full
