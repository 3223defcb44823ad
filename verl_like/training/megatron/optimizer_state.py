"""Describes the distributed optimizer's flat shards as chunks of tensors that have the model's shapes.

A data-parallel rank holds a range of each flattened parameter. Such a range is a few rectangular chunks of the
unflattened one, so each rank saves and loads its own with no all-gather, and a checkpoint can still be resharded.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

OffsetAndShape = tuple[tuple[int, ...], tuple[int, ...]]


def split_flat_range(shape: Sequence[int], start: int, stop: int) -> Iterator[OffsetAndShape]:
    """Yield, in order, the rectangular chunks that make up entries `start` to `stop` of a row-major tensor.

    A matrix needs up to three: the end of a row, some whole rows, and the start of a row.
    """
    if not shape:
        if start < stop:
            yield (), ()
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, row_size)
        whole_rows = (stop - start) // row_size
        if column == 0 and whole_rows:
            yield (row, *[0] * len(shape[1:])), (whole_rows, *shape[1:])
            start += whole_rows * row_size
        else:
            end = min(stop - row * row_size, row_size)
            for offset, size in split_flat_range(shape[1:], column, end):
                yield (row, *offset), (1, *size)
            start += end - column


def to_sharded_tensors(model_entry: Any, key_prefix: str, flat_shard: Tensor, start: int) -> list[Any]:
    """Return views of `flat_shard` as ShardedTensors. It holds a flattened parameter's entries from `start` on.

    `model_entry` is that parameter's entry in the model's sharded state dict. The new keys are its own, prefixed.
    """
    sharded_tensors = []
    for part, part_start in _unfuse(model_entry):
        shape = (1,) * part.prepend_axis_num + tuple(part.local_shape)
        position = max(start, part_start)
        stop = min(start + len(flat_shard), part_start + math.prod(shape))
        for offset, size in split_flat_range(shape, position - part_start, stop - part_start):
            data = flat_shard[position - start :][: math.prod(size)].view(size)
            position += data.numel()
            sharded_tensors.append(
                ShardedTensor(
                    key=key_prefix + part.key,
                    data=data,
                    dtype=data.dtype,
                    local_shape=size,
                    global_shape=part.global_shape,
                    global_offset=tuple(map(sum, zip(part.global_offset, offset, strict=True))),
                    axis_fragmentations=None,
                    # The id is (pp, tp, dp), and no other data-parallel rank has this range.
                    replica_id=(*part.replica_id[:2], 0),
                    allow_shape_mismatch=part.allow_shape_mismatch,
                )
            )
    return sharded_tensors


def _unfuse(model_entry: Any) -> list[tuple[Any, int]]:
    """Return the ShardedTensors that a parameter is saved as, each with its flat offset. SwiGLU's fc1 is two."""
    if not isinstance(model_entry, ShardedTensorFactory):
        return [(model_entry, 0)]
    fused = torch.empty(model_entry.data.shape, device="meta")
    parts = list(nested_values(replace(model_entry, data=fused).build()))
    if not all(part.data.untyped_storage() is fused.untyped_storage() and part.data.is_contiguous() for part in parts):
        raise NotImplementedError(f"Megatron saves {model_entry.key} in another order than it holds it")
    return [(part, part.data.storage_offset()) for part in parts]
