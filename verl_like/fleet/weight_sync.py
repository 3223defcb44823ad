"""Weights go from a model's ranks to a rollout's, never through the controller."""

import uuid
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from verl_like.cluster import WorkerGroup, broadcast, rank_zero
from verl_like.errors import ConfigError, EngineLost
from verl_like.fleet.worker import RolloutWorker
from verl_like.output import remove_matching
from verl_like.platforms import Platform
from verl_like.platforms.rendezvous import host_store, join_store
from verl_like.roles.worker import ModelWorker
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.transports.between_pools import Broadcast, Files, Transport
from verl_like.rollout.transports.buckets import Packer
from verl_like.training.engine import Part


def remove_weight_files(directory: Path) -> None:
    remove_matching(directory, "[0-9a-f]{32}")


class Courier:
    """One on each rank of either pool. It never takes the device."""

    def __init__(self, platform: Platform, spec: RolloutSpec, timeout: float) -> None:
        self._platform, self._spec, self._timeout = platform, spec, timeout
        self._store: dist.Store | None = None
        self._transport: Transport

    @broadcast
    async def hand_over(self, source: ModelWorker, part: Part, target: RolloutWorker, version: int) -> str | None:
        return await target.load_weights(source.weights(part), version)

    @rank_zero
    def listen(self, address: str) -> int:
        self._store = store = host_store(address, self._timeout)
        return store.port

    @broadcast
    def join(self, address: str, port: int, receivers: int, is_sender: bool) -> None:
        if self._store or not is_sender:
            store = self._store or join_store(address, self._timeout, port)
            rank = 0 if is_sender else 1 + dist.get_rank()
            self._transport = Broadcast(self._platform, store, rank, 1 + receivers, self._timeout)

    @broadcast
    def use_files(self, directory: Path) -> None:
        self._transport = Files(directory, self._timeout)

    @broadcast
    def send(self, source: ModelWorker, part: Part) -> None:
        if dist.get_rank() == 0:
            dtype = self._platform.compute_dtype(self._spec.dtype)
            self._transport.send(Packer(source.weights(part), self._spec.bucket_bytes, dtype))
        else:
            deque(source.weights(part), maxlen=0)  # Every rank takes part in gathering them.

    @broadcast
    async def receive(self, target: RolloutWorker, version: int) -> str | None:
        return await target.load_weights(self._transport.receive(), version)


class WeightSync:
    """With `files`, weights between two pools go through that directory, and not by a collective."""

    def __init__(self, source: WorkerGroup, target: WorkerGroup, spec: RolloutSpec, files: Path | None = None) -> None:
        self._source, self._target = source, target
        self._files = files and files / uuid.uuid4().hex  # Never those of a run that was killed.
        name, timeout = f"{target.name}'s weights", source.pool.timeout
        self._senders = WorkerGroup(source.pool, name, Courier, spec, timeout)
        self._receivers = None
        if target.pool is source.pool:
            return
        self._receivers = WorkerGroup(target.pool, name, Courier, spec, timeout)
        if files:
            remove_weight_files(files)
            self._on_both_sides(("use_files", self._files), ("use_files", self._files))
        else:
            meeting = source.pool.addresses[0], self._senders.listen(source.pool.addresses[0]), target.pool.size
            self._on_both_sides(("join", *meeting, True), ("join", *meeting, False))

    def send(self, version: int, part: Part = "merged") -> None:
        # On every rank before any engine is told: a wake-up maps all its weights at once, on all its replica's devices.
        self._source.release_cache()
        try:
            if self._receivers is None:
                losses = self._senders.hand_over(self._source, part, self._target, version)
            else:
                losses = self._on_both_sides(("send", self._source, part), ("receive", self._target, version))
        finally:
            if self._files:
                remove_weight_files(self._files.parent)
        if any(losses):
            raise EngineLost(next(filter(None, losses)))

    def close(self) -> None:
        for couriers in filter(None, (self._senders, self._receivers)):
            couriers.dissolve()

    def _on_both_sides(self, sending: tuple[Any, ...], receiving: tuple[Any, ...]) -> list[Any]:
        assert self._receivers
        return self._source.pool.run(self._receivers.call(*receiving), self._senders.call(*sending))


class WeightDrop:
    """To servers, by way of files. The latest stay, for a server that joins."""

    def __init__(self, source: WorkerGroup, spec: RolloutSpec, files: Path, announce: Callable[[Path], None]) -> None:
        self._source, self._files, self._announce = source, files, announce
        self._senders = WorkerGroup(source.pool, f"{source.name}'s weights", Courier, spec, source.pool.timeout)

    def send(self, version: int, part: Part = "merged") -> None:
        self._announce(directory := self._files / uuid.uuid4().hex)
        remove_weight_files(self._files)
        self._source.pool.run(self._source.take_device())
        self._senders.use_files(directory)
        self._senders.send(self._source, part)
        if not directory.is_dir():
            raise ConfigError(
                f"{directory} did not appear. The driver and the trainer must both see the run directory."
            )

    def close(self) -> None:
        self._senders.dissolve()
