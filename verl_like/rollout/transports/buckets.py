"""Named tensors, laid end to end in a buffer of bytes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from verl_like.models.weights.dtypes import travelling_dtype

Weights = Iterable[tuple[str, Tensor]]

_ALIGNMENT = 256


class Entry(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize

    def view(self, buffer: Tensor) -> Tensor:
        return buffer[self.start : self.stop].view(self.dtype).view(self.shape)


@dataclass
class Bucket:
    buffer: Tensor
    entries: list[Entry] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.entries[-1].stop if self.entries else 0

    def tensors(self) -> list[tuple[str, Tensor]]:
        return [(entry.name, entry.view(self.buffer)) for entry in self.entries]


class Packer:
    """Cuts a stream into buckets of `limit` bytes. A larger tensor gets one to itself.

    The caller finds each buffer, since it knows when the last one has been read:

        while size := packer.next_size():
            send(packer.fill(a_free_buffer(size)))
    """

    def __init__(self, weights: Weights, limit: int, dtype: torch.dtype) -> None:
        self._weights, self._limit, self._dtype = iter(weights), limit, dtype
        self._waiting = next(self._weights, None)

    def next_size(self) -> int:
        """Bytes that the next buffer needs, or 0 at the end."""
        return max(self._limit, self._entry(0).stop) if self._waiting else 0

    def fill(self, buffer: Tensor) -> Bucket:
        bucket, room = Bucket(buffer), self.next_size()
        while self._waiting and (entry := self._entry(bucket.size + -bucket.size % _ALIGNMENT)).stop <= room:
            entry.view(buffer).copy_(self._waiting[1].detach())
            bucket.entries.append(entry)
            self._waiting = None  # Freed before the next is gathered.
            self._waiting = next(self._weights, None)
        return bucket

    def _entry(self, start: int) -> Entry:
        assert self._waiting
        name, tensor = self._waiting
        return Entry(name, travelling_dtype(tensor, self._dtype), tuple(tensor.shape), start)


def checked(weights: Weights, shapes: Mapping[str, Sequence[int]]) -> Iterator[tuple[str, Tensor]]:
    """The same stream, which raises unless it holds each of `shapes` once. Engines pass over both kinds of fault."""
    missing = dict(shapes)
    for name, tensor in weights:
        if name not in missing or tuple(missing.pop(name)) != tuple(tensor.shape):
            raise ValueError(f"the engine's model has no place for {name} of shape {tuple(tensor.shape)}")
        yield name, tensor
        del tensor
    if missing:
        raise ValueError(f"no weights came for {next(iter(missing))} and {len(missing) - 1} more")
