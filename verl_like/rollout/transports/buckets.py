"""Weight sync buckets: named tensors, laid end to end in a flat buffer of bytes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from verl_like.models.weights.dtypes import transfer_dtype

WeightStream = Iterable[tuple[str, Tensor]]
"""A model's weights as (name, tensor) pairs. A tensor need only stay valid until the next is asked for."""

_ALIGNMENT_BYTES = 256


class TensorMetadata(NamedTuple):
    """A tensor's name and type, and the byte offset at which it starts in its bucket."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int

    @property
    def end(self) -> int:
        """The byte offset just after the tensor."""
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def view(self, buffer: Tensor) -> Tensor:
        """Return the tensor as a view of its bucket's buffer."""
        return buffer[self.offset : self.end].view(self.dtype).view(self.shape)


@dataclass
class Bucket:
    """A `[num_bytes]` uint8 buffer, and the metadata of the tensors in it."""

    buffer: Tensor
    metadata: list[TensorMetadata] = field(default_factory=list)

    @property
    def used_bytes(self) -> int:
        """The length of the part of the buffer that holds tensors."""
        return self.metadata[-1].end if self.metadata else 0

    def unpack(self) -> list[tuple[str, Tensor]]:
        """Return the named tensors, as views of the buffer."""
        return [(each.name, each.view(self.buffer)) for each in self.metadata]


class BucketPacker:
    """Packs a weight stream into buckets of `bucket_bytes`, cast for an engine that computes in `dtype`.

    A larger tensor gets a bucket to itself. The caller supplies each buffer, since it knows when one is free again:

        while num_bytes := packer.next_buffer_bytes():
            send(packer.fill(get_free_buffer(num_bytes)))
    """

    def __init__(self, weights: WeightStream, bucket_bytes: int, dtype: torch.dtype) -> None:
        self._weights = iter(weights)
        self._bucket_bytes = bucket_bytes
        self._dtype = dtype
        self._next_weight = next(self._weights, None)

    def next_buffer_bytes(self) -> int:
        """Return the size that the next buffer must have, or 0 at the end of the stream."""
        return max(self._bucket_bytes, self._describe_next_weight(offset=0).end) if self._next_weight else 0

    def fill(self, buffer: Tensor) -> Bucket:
        """Copy the next tensors into `buffer`, for as long as they fit in one bucket."""
        bucket = Bucket(buffer)
        capacity = self.next_buffer_bytes()
        while self._next_weight:
            padding = -bucket.used_bytes % _ALIGNMENT_BYTES
            metadata = self._describe_next_weight(offset=bucket.used_bytes + padding)
            if metadata.end > capacity:
                break
            metadata.view(buffer).copy_(self._next_weight[1].detach())
            bucket.metadata.append(metadata)
            self._next_weight = None  # Freed before the next is all-gathered.
            self._next_weight = next(self._weights, None)
        return bucket

    def _describe_next_weight(self, offset: int) -> TensorMetadata:
        assert self._next_weight
        name, tensor = self._next_weight
        return TensorMetadata(name, transfer_dtype(tensor, self._dtype), tuple(tensor.shape), offset)


def validate_weights(weights: WeightStream, shapes: Mapping[str, Sequence[int]]) -> Iterator[tuple[str, Tensor]]:
    """Yield the same stream, and raise unless it holds each of `shapes` exactly once.

    The engines' own loaders silently ignore both unexpected and missing weights.
    """
    missing = dict(shapes)
    for name, tensor in weights:
        if name not in missing or tuple(missing.pop(name)) != tuple(tensor.shape):
            raise ValueError(f"the engine's model has no place for {name} of shape {tuple(tensor.shape)}")
        yield name, tensor
        del tensor  # Freed before the next is all-gathered.
    if missing:
        raise ValueError(f"no weights came for {next(iter(missing))} and {len(missing) - 1} more")
