"""All-gathers weights that are sharded by rows: many in one collective, which runs while the last one's are used."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

# The size of one all-gather's result, unless one weight is larger. Two exist at a time.
GATHER_BYTES = 2**26


class RowShard(NamedTuple):
    """This rank's chunk of a tensor that has `num_rows` rows, and the group whose ranks have the chunks in order."""

    tensor: Tensor
    num_rows: int
    group: Any

    @property
    def padded_numel(self) -> int:
        """The number of elements in the first rank's chunk, which is the largest."""
        return -(-self.num_rows // self.group.size()) * self.tensor.shape[1:].numel()


def find_row_group(tensor: Tensor) -> Any:
    """Return the process group that splits a tensor by rows, or None unless that is the only way it is sharded."""
    if not isinstance(tensor, DTensor):
        return None
    *outer, last = tensor.placements
    mesh = tensor.device_mesh
    is_whole_otherwise = all(each.is_replicate() or mesh.size(dim) == 1 for dim, each in enumerate(outer))
    return mesh.get_group(mesh.ndim - 1) if last == Shard(0) and is_whole_otherwise else None


def all_gather_rows(shards: Iterable[RowShard], dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield each shard's whole tensor, cast to `dtype` before it is gathered."""
    in_flight: Iterable[Tensor] = ()
    for bucket in _fill_buckets(shards, GATHER_BYTES // dtype.itemsize):
        previous, in_flight = in_flight, _start_all_gather(bucket, dtype)
        yield from previous
    yield from in_flight


def _fill_buckets(shards: Iterable[RowShard], max_numel: int) -> Iterator[list[RowShard]]:
    bucket: list[RowShard] = []
    numel = 0
    for shard in shards:
        gathered_numel = shard.padded_numel * shard.group.size()
        if bucket and (numel + gathered_numel > max_numel or shard.group is not bucket[0].group):
            yield bucket
            bucket, numel = [], 0
        bucket.append(shard)
        numel += gathered_numel
    if bucket:
        yield bucket


def _start_all_gather(bucket: list[RowShard], dtype: torch.dtype) -> Iterator[Tensor]:
    """Launch the collective now, and return an iterator that waits for it."""
    group, sizes = bucket[0].group, [shard.padded_numel for shard in bucket]
    own = bucket[0].tensor.new_empty(sum(sizes), dtype=dtype)
    for shard, padded in zip(bucket, own.split(sizes), strict=True):
        padded[: shard.tensor.numel()].copy_(shard.tensor.flatten())
    gathered = own.new_empty(group.size() * len(own))
    work = dist.all_gather_into_tensor(gathered, own, group, async_op=True)
    return _unpack(work, bucket, gathered.view(group.size(), len(own)).split(sizes, dim=1))


def _unpack(work: Any, bucket: list[RowShard], columns: Iterable[Tensor]) -> Iterator[Tensor]:
    """Cut each whole tensor from its `[group_size, padded_numel]` columns of the result."""
    work.wait()
    for shard, chunks in zip(bucket, columns, strict=True):
        shape = torch.Size((shard.num_rows, *shard.tensor.shape[1:]))
        yield chunks.flatten()[: shape.numel()].view(shape)
