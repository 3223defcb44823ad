"""The distributed optimizer's flat shards, as pieces of tensors that have the model's shapes.

A data-parallel rank holds a range of each flattened parameter. Such a range is a few boxes of the unflattened one, so
each rank saves and loads its own with no all-gather, and a checkpoint still loads in any layout.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

Box = tuple[tuple[int, ...], tuple[int, ...]]
"""An offset and a shape."""


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """The boxes that make up entries `start` to `stop` of a row-major tensor, in order. A matrix needs up to three."""
    if not shape:
        yield from [((), ())] if start < stop else []
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, row_size)
        if not column and (rows := (stop - start) // row_size):
            yield (row, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row_size
        else:
            end = min(stop - row * row_size, row_size)
            yield from (((row, *offset), (1, *size)) for offset, size in boxes(shape[1:], column, end))
            start += end - column


def sharded_range(parameter: Any, prefix: str, shard: Tensor, start: int) -> list[Any]:
    """Views of `shard` as ShardedTensors. It has an entry for each of a parameter's from `start` on.

    `parameter` is its entry in the model's sharded state dict, whose keys follow the `prefix`.
    """
    pieces = []
    for part, first in _parts(parameter):
        shape = (1,) * part.prepend_axis_num + tuple(part.local_shape)
        begin, end = max(start, first), min(start + len(shard), first + math.prod(shape))
        for offset, size in boxes(shape, begin - first, end - first):
            data = shard[begin - start :][: math.prod(size)].view(size)
            begin += data.numel()
            pieces.append(
                ShardedTensor(
                    key=prefix + part.key,
                    data=data,
                    dtype=data.dtype,
                    local_shape=size,
                    global_shape=part.global_shape,
                    global_offset=tuple(map(sum, zip(part.global_offset, offset, strict=True))),
                    axis_fragmentations=None,
                    # Of pipeline, tensor and data ranks. No other data-parallel rank has this range.
                    replica_id=(*part.replica_id[:2], 0),
                    allow_shape_mismatch=part.allow_shape_mismatch,
                )
            )
    return pieces


def _parts(parameter: Any) -> list[tuple[Any, int]]:
    """The ShardedTensors that a parameter is saved as, each with its first entry in it. SwiGLU's matrix is two."""
    if not isinstance(parameter, ShardedTensorFactory):
        return [(parameter, 0)]
    whole = torch.empty(parameter.data.shape, device="meta")
    parts = list(nested_values(replace(parameter, data=whole).build()))
    if not all(part.data._base is whole and part.data.is_contiguous() for part in parts):
        raise NotImplementedError(f"Megatron saves {parameter.key} in another order than it holds it")
    return [(part, part.data.storage_offset()) for part in parts]
