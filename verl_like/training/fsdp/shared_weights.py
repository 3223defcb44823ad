"""Master weights in shared memory, for ranks that compute on the CPUs of one machine.

Each weight lies there whole, and a rank's shard is its own rows of it. So the optimizer updates the whole weight in
place, nothing has to be gathered, and a rollout engine in any process copies straight from it.
"""

import weakref
from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from verl_like.compat.torch import local_shard
from verl_like.models.weights.names import is_lora_weight, unique_state_dict
from verl_like.platforms.attention import round_up
from verl_like.platforms.shared_memory import SharedRegion, create_region, open_region
from verl_like.training.fsdp.row_gather import find_row_group

_ALIGNMENT_BYTES = 256

# For each model, its shared weights by name: the whole tensor, and this rank's rows of it.
_shared_weights = weakref.WeakKeyDictionary[nn.Module, dict[str, tuple[Tensor, Tensor]]]()


def allocate_shared_weights(model: nn.Module, dp_shard: int) -> dict[int, Tensor]:
    """Allocate a meta model's trained weights, and return this rank's shards by the `id` of each meta parameter.

    This is a collective. Each HSDP replica gets its own memory. It returns nothing unless every replica's ranks can
    share memory, and leaves out experts that are sharded in two dimensions.
    """
    tensors = unique_state_dict(model)
    if any(map(is_lora_weight, tensors)):  # An adapter is small, and each rank swaps its shards at its own time.
        return {}
    weights = {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.requires_grad and (dp_shard == 1 or find_row_group(tensor))
    }
    *offsets, total = accumulate((round_up(each.nbytes, _ALIGNMENT_BYTES) for each in weights.values()), initial=0)
    if not total or not (region := _share_region(total, dp_shard)):
        return {}
    shared = _shared_weights[model] = {}
    for (name, meta), offset in zip(weights.items(), offsets, strict=True):
        shard = local_shard(meta)
        # As `torch.chunk` cuts: every shard before this one has the full number of rows.
        rows_before = dist.get_rank() % dp_shard * -(-len(meta) // dp_shard) if dp_shard > 1 else 0
        shard_offset = offset + rows_before * meta.shape[1:].numel() * meta.itemsize
        shared[name] = region.view(offset, meta.shape, meta.dtype), region.view(shard_offset, shard.shape, meta.dtype)
    return {id(meta): shared[name][1] for name, meta in weights.items()}


def _share_region(num_bytes: int, dp_shard: int) -> SharedRegion | None:
    """Map one region into each `dp_shard` consecutive ranks, or none into any if that fails somewhere."""
    rank, region = dist.get_rank(), None
    if rank % dp_shard == 0:
        with suppress(OSError):
            region = create_region(num_bytes, holds_weights=True)
    handle = _all_gather_object(region.handle if region else None)[rank - rank % dp_shard]
    if handle and not region:
        with suppress(OSError):
            region = open_region(handle, copy_on_write=False)
    return region if all(_all_gather_object(region is not None)) else None


def _all_gather_object(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def view_shared_weights(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the whole of each of a model's `tensors` that is in shared memory, by name. This is a collective."""
    wholes = {}
    for name, (whole, rows) in _shared_weights.get(model, {}).items():
        if isinstance(tensor := tensors.get(name), DTensor):
            # FSDP moves a shard that has fewer rows than the others to padded memory of its own.
            if (shard := local_shard(tensor)).data_ptr() != rows.data_ptr():
                rows.copy_(shard)
            wholes[name] = whole
    if wholes:
        dist.barrier()
    return wholes
