"""Weight sync: resharding a trainer's weights into the rollout engines (verl's `update_weights`).

Every rank of the trainer has the stream of (Hugging Face name, whole tensor). A colocated engine takes its own rank's.
To another pool it goes from worker to worker, in bounded buckets.
"""

import asyncio
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from verl_like.cluster import WorkerGroup
from verl_like.errors import EngineLost, RolloutWorkerLost
from verl_like.fleet.sync_worker import BrokenLink, WeightSyncWorker
from verl_like.output import remove_matching
from verl_like.platforms.rendezvous import connect_to_store
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.transports.broadcast import Routes
from verl_like.rollout.transports.link import abort_link
from verl_like.training.engine import WeightsPart

_Call = tuple[Any, ...]  # A method's name, and its arguments.


def remove_weight_files(directory: Path) -> None:
    """Remove the folders that weight syncs have left in a directory."""
    remove_matching(directory, "[0-9a-f]{32}")


def raise_if_lost(errors: Iterable[str | None]) -> None:
    """Raise EngineLost if any rank's `RolloutWorker.load_weights` returned an error."""
    if error := next(filter(None, errors), None):
        raise EngineLost(error)


class WeightSync(ABC):
    """The controller's handle on the path from one trainer's workers to one fleet."""

    trainer: WorkerGroup

    @abstractmethod
    def send(self, version: int, part: WeightsPart = "merged") -> None:
        """Transfer the trainer's current weights."""

    @abstractmethod
    def close(self) -> None:
        """Free its workers, on pools that go on."""


class ColocatedWeightSync(WeightSync):
    """The hybrid engine's weight sync: each trainer rank feeds the engine that shares its device."""

    def __init__(self, trainer: WorkerGroup, engines: WorkerGroup, spec: RolloutSpec) -> None:
        self.trainer, self._engines = trainer, engines
        self._senders = WorkerGroup(
            trainer.pool, f"{engines.name}'s weights", WeightSyncWorker, spec, trainer.pool.timeout
        )

    def send(self, version: int, part: WeightsPart = "merged") -> None:
        # On every rank before any engine is told: a wake-up maps all its weights at once, on all its replica's devices.
        self.trainer.release_cache()
        raise_if_lost(self._senders.sync_colocated(self.trainer, part, self._engines, version))

    def close(self) -> None:
        self._senders.remove_workers()


class DisaggregatedWeightSync(WeightSync):
    """Weight sync to engines on a pool of their own: by a broadcast, or with a directory through files there.

    If that pool loses a worker, its error is raised only once the trainer's ranks have finished their collectives, so
    they can go on. This object must then be closed, and another made.
    """

    def __init__(self, trainer: WorkerGroup, engines: WorkerGroup, spec: RolloutSpec, directory: Path | None) -> None:
        self.trainer, self._engines, self._directory = trainer, engines, directory
        self._store = None
        arguments = f"{engines.name}'s weights", WeightSyncWorker, spec, trainer.pool.timeout
        with ExitStack() as stack:
            self._senders = WorkerGroup(trainer.pool, *arguments)
            stack.callback(_remove_unless_broken, self._senders)
            self._receivers = WorkerGroup(engines.pool, *arguments)
            stack.callback(_remove_unless_broken, self._receivers)
            if directory:
                remove_weight_files(directory)
                folder = directory / uuid.uuid4().hex  # Never that of a run that was killed.
                self._call_both_ends(("send_to_files", folder), ("receive_from_files", folder))
            else:
                address, routes = trainer.pool.addresses[0], self._plan_routes()
                port = self._senders.listen(address)
                self._store = connect_to_store(address, trainer.pool.timeout, port)
                self._call_both_ends(
                    ("join_as_sender", address, port, routes), ("join_as_receiver", address, port, routes)
                )
            stack.pop_all()

    def _plan_routes(self) -> Routes:
        """Find which ranks can share memory. Addresses alone do not tell, since a node may have several containers."""
        senders, receivers = self.trainer.pool, self._engines.pool
        if len({*senders.addresses, *receivers.addresses}) == 1:
            markers = self._senders.create_marker()
            if all(self._receivers.can_open_all(markers)):
                return Routes(senders.size, sources=(None,) * receivers.size)
        markers = self._receivers.create_marker()
        return Routes(senders.size, sources=tuple(self._receivers.choose_relay(markers, receivers.per_node)))

    def send(self, version: int, part: WeightsPart = "merged") -> None:
        self.trainer.release_cache()
        try:
            errors = self._call_both_ends(("send", self.trainer, part), ("receive", self._engines, version))
        finally:
            if self._directory:
                remove_weight_files(self._directory)
        raise_if_lost(errors)

    def close(self) -> None:
        self._senders.remove_workers()
        self._receivers.remove_workers()

    def _call_both_ends(self, on_senders: _Call, on_receivers: _Call) -> list[Any]:
        """Make two calls concurrently, and return the receivers' results."""

        async def call_receivers() -> list[Any] | Exception:
            try:
                return await self._receivers.call(*on_receivers)
            except Exception as error:  # If raised now, it would cancel the senders' call in the middle.
                if self._store:
                    abort_link(self._store, "the rollout's workers failed")
                return error

        async def call_both() -> list[Any]:
            receiving = asyncio.create_task(call_receivers())
            try:
                return [await self._senders.call(*on_senders), await receiving]
            finally:
                receiving.cancel()

        sent, received = self.trainer.pool.run(call_both())
        if isinstance(received, Exception):
            raise received
        if broken := [each for each in (*sent, *received) if isinstance(each, BrokenLink)]:
            raise RolloutWorkerLost(f"The weight sync to the {self._engines.name} broke off: {broken[0].reason}")
        return received


def _remove_unless_broken(workers: WorkerGroup) -> None:
    if workers.pool.is_healthy or workers.pool.loss:  # A lost pool only forgets them.
        workers.remove_workers()
