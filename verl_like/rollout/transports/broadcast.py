"""The `broadcast` transport of a disaggregated weight sync.

A bucket goes from its sender to one *relay* among the receivers, which broadcasts it to the other relays. So it enters
each receiving node once, and several senders' network cards work at a time. Under NCCL every receiver is a relay, and
NCCL passes the bucket on inside a node. Under gloo a node has one, and its other ranks read that one's buffers through
shared memory. If both pools are on one machine there is no relay, and every receiver reads the senders' own memory.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from verl_like.platforms.shared_memory import RegionHandle
from verl_like.rollout.transports.buckets import Bucket, OpenRegions, TensorMetadata
from verl_like.rollout.transports.buffers import BufferRing, Slot
from verl_like.rollout.transports.disaggregated import WeightSender
from verl_like.rollout.transports.link import Link

_SENDERS, _RELAYS = "senders", "relays"


@dataclass(frozen=True)
class Routes:
    """The way that the buckets take."""

    num_senders: int
    sources: tuple[int | None, ...]  # For each receiver, its relay (which may be itself), or None for the senders.

    @property
    def relays(self) -> list[int]:
        """The receivers that get buckets over the network."""
        return [rank for rank, source in enumerate(self.sources) if source == rank]

    def find_first_relay(self, sender: int) -> int:
        """Return the index, among the relays, of the one to which a sender is connected."""
        return sender % len(self.relays)


class BroadcastSender(WeightSender):
    """A trainer rank's end."""

    def __init__(self, link: Link, routes: Routes, rank: int) -> None:
        super().__init__(rank, routes.num_senders)
        self._link, self._num_receivers = link, len(routes.sources)
        self.sends_references = not routes.relays
        self._buffers = BufferRing(self._num_buffers, link.device if routes.relays else None)
        if routes.relays:
            link.join_group(_name_pair(rank), rank=0, size=2)

    def _start_update(self) -> None:
        self._link.delete_messages()

    def _get_free_buffer(self, num_bytes: int) -> Tensor:
        return self._buffers.take(num_bytes).buffer

    def _send_bucket(self, number: int, bucket: Bucket) -> None:
        key = f"{_SENDERS}/{number}"
        if not bucket.metadata:
            _announce(self._link, key, [])
        elif self.sends_references:
            _share(self._link, key, bucket, self._buffers.latest, self._num_receivers)
        else:
            _announce(self._link, key, bucket.metadata)
            wait = self._link.start_broadcast(_name_pair(self._rank), bucket.buffer[: bucket.used_bytes], root=0)
            self._buffers.latest.wait_until_free = wait

    def _finish_update(self) -> None:
        self._buffers.release()


class SharedMemoryReceiver:
    """The end of a receiver that reads the buffers of its relay, or of the senders."""

    def __init__(self, link: Link, relay: int | None) -> None:
        self._link, self._source = link, _SENDERS if relay is None else f"{_RELAYS}/{relay}"
        self._bucket_numbers = count()
        self._regions = OpenRegions()

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        for number in self._bucket_numbers:
            metadata, handle = _fetch(self._link, key := f"{self._source}/{number}")
            if not handle:
                break
            with self._link.aborting_on_error():  # Its owner may have died since.
                buffer = self._regions.view(handle, 0, (handle.num_bytes,), torch.uint8)
                tensors = Bucket(buffer, metadata).unpack(self._regions)
            yield from tensors
            self._link.acknowledge(key)
        self._regions.finish_update()


class _Arrival(NamedTuple):
    """A bucket on its way to the first relay."""

    number: int
    bucket: Bucket
    slot: Slot
    first_relay: int
    wait: Callable[[], None] | None  # On that relay.


class RelayReceiver:
    """A relay's end. The next bucket comes from its sender while this one is broadcast and loaded."""

    def __init__(self, link: Link, routes: Routes, rank: int) -> None:
        self._link, self._routes, self._rank = link, routes, rank
        self._index, self._num_relays = routes.relays.index(rank), len(routes.relays)
        self._num_readers = routes.sources.count(rank) - 1
        self._buffers = BufferRing(2, None if self._num_readers else link.device)
        self._bucket_numbers = count()
        for sender in range(routes.num_senders):
            if routes.find_first_relay(sender) == self._index:
                link.join_group(_name_pair(sender), rank=1, size=2)
        if self._num_relays > 1:
            link.join_group(_RELAYS, self._index, self._num_relays)

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        self._link.delete_messages()
        following = self._start_arrival()
        while current := following:
            bucket, wait_for_broadcast = current.bucket, None
            if current.wait:
                current.wait()
            if self._num_relays > 1:
                payload = bucket.buffer[: bucket.used_bytes]
                wait_for_broadcast = self._link.start_broadcast(_RELAYS, payload, current.first_relay)
            following = self._start_arrival()
            if wait_for_broadcast:
                wait_for_broadcast()
            if self._num_readers:
                _share(self._link, self._name_message(current.number), bucket, current.slot, self._num_readers)
            yield from bucket.unpack()
        self._buffers.release()

    def _start_arrival(self) -> _Arrival | None:
        """Find a buffer for the next bucket, and start to receive it if it comes here first. None ends the update."""
        number = next(self._bucket_numbers)
        metadata, _ = _fetch(self._link, f"{_SENDERS}/{number}")
        if not metadata:
            if self._num_readers:
                _announce(self._link, self._name_message(number), [])
            return None
        slot = self._buffers.take(max(metadata[-1].end, 1))
        bucket, sender = Bucket(slot.buffer, metadata), number % self._routes.num_senders
        first_relay, wait = self._routes.find_first_relay(sender), None
        if first_relay == self._index:
            wait = self._link.start_broadcast(_name_pair(sender), slot.buffer[: bucket.used_bytes], root=0)
        return _Arrival(number, bucket, slot, first_relay, wait)

    def _name_message(self, number: int) -> str:
        return f"{_RELAYS}/{self._rank}/{number}"


def _name_pair(sender: int) -> str:
    """The name of the process group that has a sender and its relay."""
    return f"pairs/{sender}"


def _share(link: Link, key: str, bucket: Bucket, slot: Slot, num_readers: int) -> None:
    """Let other ranks of this machine read a bucket, and keep its buffer until they all have."""
    _announce(link, key, bucket.metadata, slot.handle)
    slot.wait_until_free = partial(link.wait_for_acks, key, num_readers)


def _announce(link: Link, key: str, metadata: list[TensorMetadata], handle: RegionHandle | None = None) -> None:
    link.post(key, [[each.to_json() for each in metadata], handle])


def _fetch(link: Link, key: str) -> tuple[list[TensorMetadata], RegionHandle | None]:
    metadata, handle = link.fetch(key)
    return list(map(TensorMetadata.from_json, metadata)), handle and RegionHandle(*handle)
