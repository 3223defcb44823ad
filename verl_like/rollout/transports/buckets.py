"""Weight sync buckets: named tensors, laid end to end in a flat buffer of bytes."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from verl_like.compat.torch import was_written_in_place
from verl_like.models.weights.dtypes import transfer_dtype
from verl_like.platforms.cpu.weight_copy import copy_weight
from verl_like.platforms.precision import dtype_name
from verl_like.platforms.shared_memory import RegionHandle, SharedRegion, locate_weight, open_region

WeightStream = Iterable[tuple[str, Tensor]]
"""A model's weights as (name, tensor) pairs. A tensor need only stay valid until the next is asked for."""

_ALIGNMENT_BYTES = 256


class TensorMetadata(NamedTuple):
    """A tensor's name and type, and the byte offset at which it starts in its bucket, or else in `region`."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    region: RegionHandle | None = None  # The trainer's shared weights, for a tensor that travels by reference.

    @property
    def end(self) -> int:
        """The byte offset just after the tensor."""
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def view(self, buffer: Tensor) -> Tensor:
        """Return the tensor as a view of its bucket's buffer."""
        return buffer[self.offset : self.end].view(self.dtype).view(self.shape)

    def to_json(self) -> list[Any]:
        """Return the fields as JSON's types."""
        return [self.name, dtype_name(self.dtype), self.shape, self.offset, self.region]

    @classmethod
    def from_json(cls, fields: list[Any]) -> Self:
        """The inverse of `to_json`."""
        name, dtype, shape, offset, region = fields
        return cls(name, getattr(torch, dtype), tuple(shape), offset, region and RegionHandle(*region))


class OpenRegions:
    """Other processes' shared memory, which stays mapped from one update to the next, since mapping is slow."""

    def __init__(self) -> None:
        self._regions: dict[RegionHandle, SharedRegion] = {}
        self._lent: list[tuple[RegionHandle, Tensor]] = []  # In the current update, or else in the last one.
        self._is_between_updates = False

    def view(self, handle: RegionHandle, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a tensor in a region. Writing to it changes nothing in another process, or in a later update."""
        if self._is_between_updates:
            for written in {each for each, tensor in self._lent if was_written_in_place(tensor)}:
                del self._regions[written]  # Its changed pages are private now, and would stay stale.
            self._lent, self._is_between_updates = [], False
        if handle not in self._regions:
            self._regions[handle] = open_region(handle)
        with torch.inference_mode(False):  # Or no write would be counted.
            tensor = self._regions[handle].view(offset, shape, dtype)
        self._lent.append((handle, tensor))
        return tensor

    def finish_update(self) -> None:
        """Unmap the regions that this update did not use."""
        self._regions = {handle: self._regions[handle] for handle, _ in self._lent}
        self._is_between_updates = True


@dataclass
class Bucket:
    """A `[num_bytes]` uint8 buffer, and the metadata of the tensors in it."""

    buffer: Tensor
    metadata: list[TensorMetadata] = field(default_factory=list)

    @property
    def used_bytes(self) -> int:
        """The length of the part of the buffer that holds tensors."""
        return next((each.end for each in reversed(self.metadata) if not each.region), 0)

    def unpack(self, regions: OpenRegions | None = None) -> list[tuple[str, Tensor]]:
        """Return the named tensors, as views of the buffer. Those that came by reference need `regions`."""

        def view(metadata: TensorMetadata) -> Tensor:
            if not metadata.region:
                return metadata.view(self.buffer)
            assert regions
            return regions.view(metadata.region, metadata.offset, metadata.shape, metadata.dtype)

        return [(each.name, view(each)) for each in self.metadata]


class BucketPacker:
    """Packs a weight stream into buckets of `bucket_bytes`, cast for an engine that computes in `dtype`.

    A larger tensor gets a bucket to itself. The caller supplies each buffer, since it knows when one is free again:

        while num_bytes := packer.next_buffer_bytes():
            send(packer.fill(get_free_buffer(num_bytes)))

    With `by_reference`, a matrix of the trainer's shared weights takes no room: the receiver, on this same machine,
    reads and casts it where it is.
    """

    def __init__(
        self, weights: WeightStream, bucket_bytes: int, dtype: torch.dtype, *, by_reference: bool = False
    ) -> None:
        self._weights = iter(weights)
        self._bucket_bytes = bucket_bytes
        self._dtype = dtype
        self._by_reference = by_reference
        self._next_weight = next(self._weights, None)

    def next_buffer_bytes(self) -> int:
        """Return the size that the next buffer must have, or 0 at the end of the stream."""
        if not self._next_weight:
            return 0
        first = self._describe_next_weight(offset=0)
        return self._bucket_bytes if first.region else max(self._bucket_bytes, first.end)

    def fill(self, buffer: Tensor) -> Bucket:
        """Copy the next tensors into `buffer`, for as long as they fit in one bucket."""
        return Bucket(buffer, self._advance(buffer))

    def skip(self) -> None:
        """Pass over the tensors of one bucket, which another rank sends."""
        self._advance(None)

    def drain(self) -> None:
        """Pass over the rest of the stream."""
        self._next_weight = None
        deque(self._weights, maxlen=0)

    def _advance(self, buffer: Tensor | None) -> list[TensorMetadata]:
        packed, used_bytes, capacity = [], 0, self.next_buffer_bytes()
        while self._next_weight:
            metadata = self._describe_next_weight(offset=used_bytes + -used_bytes % _ALIGNMENT_BYTES)
            if not metadata.region:
                if (used_bytes := metadata.end) > capacity:
                    break
                if buffer is not None:
                    copy_weight(metadata.view(buffer), self._next_weight[1])
            packed.append(metadata)
            self._next_weight = None  # Freed before the next is all-gathered.
            self._next_weight = next(self._weights, None)
        return packed

    def _describe_next_weight(self, offset: int) -> TensorMetadata:
        assert self._next_weight
        name, tensor = self._next_weight
        if self._by_reference and tensor.ndim > 1 and (location := locate_weight(tensor)):
            region, offset = location
            return TensorMetadata(name, tensor.dtype, tuple(tensor.shape), offset, region)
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
