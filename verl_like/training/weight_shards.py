"""A rank's shards of a model's weights, and sending them over the host's network to the ranks that write them."""

import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from verl_like.platforms.attention import round_up

_ALIGNMENT = 16


@dataclass(frozen=True)
class WeightShard:
    """A tensor of one rank that is part of one or more Hugging Face weights."""

    names: tuple[str, ...]  # Of those weights.
    place: Any  # Where it lies in them, in its backend's own terms.
    tensor: Tensor
    dtype: torch.dtype  # To which it is cast on its way.


@dataclass(frozen=True)
class ShardedWeights:
    """One rank's view of the weights to export. Each value is in the `shards` of exactly one rank.

    `assemble` yields the named weights whole, from all ranks' shards of them. It runs beside training, on the host.
    """

    shards: list[WeightShard]
    assemble: Callable[[list[str], list[WeightShard]], Iterable[tuple[str, Tensor]]]


def exchange_shards(outgoing: list[list[WeightShard]], group: Any) -> list[WeightShard]:
    """Send each rank of a gloo group its list of shards, and return those that came, on the host and cast."""
    rank = dist.get_rank()
    own = [replace(shard, tensor=shard.tensor.to("cpu", shard.dtype)) for shard in outgoing[rank]]
    if len(outgoing) == 1:
        return own
    messages = [_Message([] if peer == rank else shards) for peer, shards in enumerate(outgoing)]
    send_sizes = [message.num_bytes for message in messages]
    sent = torch.empty(sum(send_sizes), dtype=torch.uint8, device="cpu")
    for message, buffer in zip(messages, sent.split(send_sizes), strict=True):
        message.write(buffer)
    sizes = torch.empty(len(outgoing), dtype=torch.int64, device="cpu")
    dist.all_to_all_single(sizes, torch.tensor(send_sizes, device="cpu"), group=group)
    receive_sizes = sizes.tolist()
    received = torch.empty(sum(receive_sizes), dtype=torch.uint8, device="cpu")
    dist.all_to_all_single(received, sent, receive_sizes, send_sizes, group=group)
    return own + [shard for buffer in received.split(receive_sizes) if len(buffer) for shard in _read_message(buffer)]


class _Message:
    """Shards as bytes: the header's length, the header, and then each tensor. With no shards it is empty."""

    def __init__(self, shards: list[WeightShard]) -> None:
        self._shards = shards
        self._header = pickle.dumps([(shard.names, shard.place, shard.tensor.shape, shard.dtype) for shard in shards])
        self._offsets = _find_offsets(len(self._header), [(shard.tensor.shape, shard.dtype) for shard in shards])
        self.num_bytes = self._offsets[-1] if shards else 0

    def write(self, buffer: Tensor) -> None:
        if not self._shards:
            return
        start = len(self._header).to_bytes(_ALIGNMENT) + self._header
        buffer[: len(start)] = torch.frombuffer(bytearray(start), dtype=torch.uint8)
        for shard, offset in zip(self._shards, self._offsets, strict=False):
            _view(buffer, offset, shard.tensor.shape, shard.dtype).copy_(shard.tensor)


def _read_message(buffer: Tensor) -> list[WeightShard]:
    data = buffer.numpy().data
    header_bytes = int.from_bytes(data[:_ALIGNMENT])
    header = pickle.loads(data[_ALIGNMENT : _ALIGNMENT + header_bytes])
    offsets = _find_offsets(header_bytes, [(shape, dtype) for _, _, shape, dtype in header])
    return [
        WeightShard(names, place, _view(buffer, offset, shape, dtype), dtype)
        for (names, place, shape, dtype), offset in zip(header, offsets, strict=False)
    ]


def _find_offsets(header_bytes: int, tensors: list[tuple[torch.Size, torch.dtype]]) -> list[int]:
    """Return where each tensor of a message starts, and then where the message ends."""
    sizes = [_ALIGNMENT + header_bytes, *(shape.numel() * dtype.itemsize for shape, dtype in tensors)]
    return list(accumulate(round_up(size, _ALIGNMENT) for size in sizes))


def _view(buffer: Tensor, offset: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return buffer[offset : offset + shape.numel() * dtype.itemsize].view(dtype).view(shape)
