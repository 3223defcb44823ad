"""WeightSyncWorker: the sending or receiving end of a weight sync on one rank."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch.distributed as dist
from torch import Tensor

from verl_like.cluster import broadcast, rank_zero
from verl_like.errors import describe_error
from verl_like.fleet.worker import RolloutWorker
from verl_like.platforms import Platform
from verl_like.platforms.rendezvous import connect_to_store, start_store
from verl_like.platforms.shared_memory import RegionHandle, can_open_region, create_region
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.transports.broadcast import BroadcastSender, RelayReceiver, Routes, SharedMemoryReceiver
from verl_like.rollout.transports.disaggregated import WeightReceiver, WeightSender
from verl_like.rollout.transports.files import FileReceiver, FileSender
from verl_like.rollout.transports.link import Link, LinkBroken, find_group_device
from verl_like.training.engine import WeightsPart


class TrainerWorker(Protocol):
    """What a weight sync needs of the trainer's worker on its rank."""

    def weights(self, part: WeightsPart) -> Iterator[tuple[str, Tensor]]:
        """Gather and yield whole tensors. Every rank must consume the stream, since it runs collectives."""


@dataclass(frozen=True)
class BrokenLink:
    """What a rank returns when the link has failed. If it raised, its own pool would count as broken too."""

    reason: str


class WeightSyncWorker:
    """One rank of a weight sync. It never takes ownership of the device."""

    def __init__(self, platform: Platform, spec: RolloutSpec, timeout: float) -> None:
        self._platform, self._spec, self._timeout = platform, spec, timeout
        self._link: Link | None = None
        self._sender: WeightSender
        self._receiver: WeightReceiver

    @broadcast
    async def sync_colocated(
        self, trainer: TrainerWorker, part: WeightsPart, rollout_worker: RolloutWorker, version: int
    ) -> str | None:
        """Stream the weights to the engine on this same rank."""
        return await rollout_worker.load_weights(trainer.weights(part), version)

    @broadcast
    def create_marker(self) -> RegionHandle | None:
        """Create shared memory for other ranks to try, unless the platform's collectives are the faster way."""
        if find_group_device(self._platform).type == "cpu":
            with suppress(OSError):
                self._marker = create_region(1)
                return self._marker.handle
        return None

    @broadcast
    def can_open_all(self, markers: list[RegionHandle | None]) -> bool:
        """Whether this rank can share memory with all the ranks that made these markers."""
        return all(marker and can_open_region(marker) for marker in markers)

    @broadcast
    def choose_relay(self, markers: list[RegionHandle | None], per_node: int) -> int:
        """Return the first rank of this node if this one can read its memory, and else this rank."""
        first = dist.get_rank() // per_node * per_node
        return first if self.can_open_all([markers[first]]) else dist.get_rank()

    @rank_zero
    def listen(self, address: str) -> int:
        """Start the link's store, and return its port."""
        self._store = start_store(address, self._timeout)
        return self._store.port

    @broadcast
    def join_as_sender(self, address: str, port: int, routes: Routes) -> BrokenLink | None:
        """Connect this trainer rank to the receivers."""
        try:
            self._sender = BroadcastSender(self._connect(address, port), routes, dist.get_rank())
        except LinkBroken as error:
            return BrokenLink(str(error))
        return None

    @broadcast
    def join_as_receiver(self, address: str, port: int, routes: Routes) -> BrokenLink | None:
        """Connect this engine rank to the senders, or to its relay."""
        link, rank = self._connect(address, port), dist.get_rank()
        try:
            relay = routes.sources[rank]
            self._receiver = RelayReceiver(link, routes, rank) if relay == rank else SharedMemoryReceiver(link, relay)
        except LinkBroken as error:
            return BrokenLink(str(error))
        return None

    def _connect(self, address: str, port: int) -> Link:
        self._link = Link(self._platform, connect_to_store(address, self._timeout, port), self._timeout)
        return self._link

    @broadcast
    def send_to_files(self, directory: Path) -> None:
        """Send through files in this directory."""
        self._sender = FileSender(directory, dist.get_rank(), dist.get_world_size())

    @broadcast
    def receive_from_files(self, directory: Path) -> None:
        """Receive through files in this directory."""
        self._receiver = FileReceiver(directory, self._timeout)

    @broadcast
    def send(self, trainer: TrainerWorker, part: WeightsPart) -> BrokenLink | None:
        """Gather the weights, and send this rank's share of the buckets."""
        dtype = self._platform.compute_dtype(self._spec.dtype)
        try:
            self._sender.send(trainer.weights(part), self._spec.bucket_bytes, dtype)
        except Exception as error:
            return self._abort_link(error)
        return None

    @broadcast
    async def receive(self, rollout_worker: RolloutWorker, version: int) -> BrokenLink | str | None:
        """Stream what arrives into the engine on this rank."""
        try:
            return await rollout_worker.load_weights(self._receiver.receive(), version)
        except Exception as error:
            return self._abort_link(error)

    def _abort_link(self, error: Exception) -> BrokenLink:
        """End the other ranks' waits. The error is raised again if it is this rank's own."""
        if isinstance(error, LinkBroken):
            return BrokenLink(str(error))
        if self._link:
            self._link.abort(describe_error(error))
        raise error

    def close(self) -> None:
        """Leave the link, without waiting for any other rank."""
        if self._link:
            self._link.close()
