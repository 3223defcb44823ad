"""Weight sync: resharding a trainer's weights into the rollout engines (verl's `update_weights`).

The trainer's ranks all-gather one tensor at a time. The stream of (Hugging Face name, tensor) goes from worker to
worker in bounded buckets, or through files to remote servers.
"""

import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch.distributed as dist
from torch import Tensor

from verl_like.cluster import WorkerGroup, broadcast, rank_zero
from verl_like.errors import EngineLost
from verl_like.fleet.worker import RolloutWorker
from verl_like.output import remove_matching
from verl_like.platforms import Platform
from verl_like.platforms.rendezvous import connect_to_store, start_store
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.transports.buckets import BucketPacker
from verl_like.rollout.transports.disaggregated import BroadcastTransport, FileTransport, WeightTransport
from verl_like.training.engine import WeightsPart


def remove_weight_files(directory: Path) -> None:
    """Remove the folders that weight syncs have left in a directory."""
    remove_matching(directory, "[0-9a-f]{32}")


def raise_if_lost(errors: Iterable[str | None]) -> None:
    """Raise EngineLost if any rank's `RolloutWorker.load_weights` returned an error."""
    if error := next(filter(None, errors), None):
        raise EngineLost(error)


class TrainerWorker(Protocol):
    """What a weight sync needs of the trainer's worker on its rank."""

    def weights(self, part: WeightsPart) -> Iterator[tuple[str, Tensor]]:
        """Gather and yield whole tensors. Every rank must consume the stream, since it runs collectives."""


class WeightSyncWorker:
    """The sending or receiving end of a weight sync on one rank. It never takes ownership of the device."""

    def __init__(self, platform: Platform, spec: RolloutSpec, timeout: float) -> None:
        self._platform, self._spec, self._timeout = platform, spec, timeout
        self._store: dist.Store | None = None
        self._transport: WeightTransport

    @broadcast
    async def sync_colocated(
        self, trainer: TrainerWorker, part: WeightsPart, rollout_worker: RolloutWorker, version: int
    ) -> str | None:
        """Stream the weights to the engine on this same rank."""
        return await rollout_worker.load_weights(trainer.weights(part), version)

    @rank_zero
    def listen(self, address: str) -> int:
        """Start the rendezvous store of the broadcast group, and return its port."""
        self._store = store = start_store(address, self._timeout)
        return store.port

    @broadcast
    def join_as_sender(self, num_receivers: int) -> None:
        """Join the broadcast group as its rank 0, on the trainer's rank that listens."""
        if self._store:
            self._join(self._store, 0, num_receivers)

    @broadcast
    def join_as_receiver(self, address: str, port: int) -> None:
        """Join the broadcast group, in which the engines' ranks follow the sender."""
        self._join(connect_to_store(address, self._timeout, port), 1 + dist.get_rank(), dist.get_world_size())

    def _join(self, store: dist.Store, rank: int, num_receivers: int) -> None:
        self._transport = BroadcastTransport(self._platform, store, rank, 1 + num_receivers, timeout=self._timeout)

    @broadcast
    def use_files(self, directory: Path) -> None:
        """Send or receive through files in this directory."""
        self._transport = FileTransport(directory, self._timeout)

    @broadcast
    def send(self, trainer: TrainerWorker, part: WeightsPart) -> None:
        """Gather the weights on every rank, and send them from rank 0."""
        if dist.get_rank() == 0:
            dtype = self._platform.compute_dtype(self._spec.dtype)
            self._transport.send(BucketPacker(trainer.weights(part), self._spec.bucket_bytes, dtype))
        else:
            deque(trainer.weights(part), maxlen=0)

    @broadcast
    async def receive(self, rollout_worker: RolloutWorker, version: int) -> str | None:
        """Stream what arrives into the engine on this rank."""
        return await rollout_worker.load_weights(self._transport.receive(), version)


class WeightSync(ABC):
    """The controller's handle on the path from one trainer's workers to one fleet."""

    def __init__(self, trainer: WorkerGroup, name: str, spec: RolloutSpec) -> None:
        self.trainer = trainer
        self._senders = WorkerGroup(trainer.pool, f"{name}'s weights", WeightSyncWorker, spec, trainer.pool.timeout)

    @abstractmethod
    def send(self, version: int, part: WeightsPart = "merged") -> None:
        """Transfer the trainer's current weights."""

    def close(self) -> None:
        """Free its workers, on pools that go on."""
        self._senders.remove_workers()


class ColocatedWeightSync(WeightSync):
    """The hybrid engine's weight sync: each trainer rank feeds the engine that shares its device."""

    def __init__(self, trainer: WorkerGroup, engines: WorkerGroup, spec: RolloutSpec) -> None:
        super().__init__(trainer, engines.name, spec)
        self._engines = engines

    def send(self, version: int, part: WeightsPart = "merged") -> None:
        # On every rank before any engine is told: a wake-up maps all its weights at once, on all its replica's devices.
        self.trainer.release_cache()
        raise_if_lost(self._senders.sync_colocated(self.trainer, part, self._engines, version))


class DisaggregatedWeightSync(WeightSync):
    """Weight sync to engines on a pool of their own: by a broadcast, or with a directory through files there."""

    def __init__(self, trainer: WorkerGroup, engines: WorkerGroup, spec: RolloutSpec, directory: Path | None) -> None:
        super().__init__(trainer, engines.name, spec)
        self._engines, self._directory = engines, directory
        name = f"{engines.name}'s weights"
        self._receivers = WorkerGroup(engines.pool, name, WeightSyncWorker, spec, trainer.pool.timeout)
        if directory:
            remove_weight_files(directory)
            folder = directory / uuid.uuid4().hex  # Never that of a run that was killed.
            self._call_both_ends(("use_files", folder), ("use_files", folder))
        else:
            address = trainer.pool.addresses[0]
            port = self._senders.listen(address)
            self._call_both_ends(("join_as_sender", engines.pool.size), ("join_as_receiver", address, port))

    def send(self, version: int, part: WeightsPart = "merged") -> None:
        self.trainer.release_cache()
        try:
            errors = self._call_both_ends(("send", self.trainer, part), ("receive", self._engines, version))
        finally:
            if self._directory:
                remove_weight_files(self._directory)
        raise_if_lost(errors)

    def close(self) -> None:
        super().close()
        self._receivers.remove_workers()

    def _call_both_ends(self, on_senders: tuple[Any, ...], on_receivers: tuple[Any, ...]) -> list[Any]:
        """Make two calls concurrently, and return the receivers' results."""
        return self.trainer.pool.run(self._receivers.call(*on_receivers), self._senders.call(*on_senders))
