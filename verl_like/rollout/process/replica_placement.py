"""Replica placement: which workers, nodes and devices make up one tensor-parallel replica of an engine.

On each node, the replica's first worker starts the engine on the devices of all its workers there.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

from verl_like.platforms import Platform
from verl_like.platforms.network import LOOPBACK, choose_socket_directory, find_free_port


def _make_scratch_directory() -> Path:
    return Path(tempfile.mkdtemp(prefix="verl-like-", dir=choose_socket_directory()))


@dataclass(frozen=True)
class ReplicaNode:
    """The part of a replica that is on one node."""

    devices: list[str]
    scratch: Path = field(default_factory=_make_scratch_directory)  # For sockets. Only this user can open it.
    address: str = LOOPBACK
    port: int = 0  # A free port, for the rendezvous of the engine's ranks.


@dataclass(frozen=True)
class ReplicaPlacement:
    """A replica's nodes, and one worker's place among them."""

    nodes: list[ReplicaNode]
    replica_index: int = 0
    tp_rank: int = 0  # Each worker sends weights to the engine's rank on its own device.
    free_memory_fraction: float = 1.0  # On the replica's fullest device.

    @property
    def node_rank(self) -> int:
        """The index of this worker's node."""
        return self.tp_rank // len(self.nodes[0].devices)

    @property
    def node(self) -> ReplicaNode:
        """This worker's node."""
        return self.nodes[self.node_rank]

    @property
    def starts_engine(self) -> bool:
        """Whether this worker is the first on its node, which starts the engine's process there."""
        return self.tp_rank % len(self.nodes[0].devices) == 0

    @property
    def weight_sockets(self) -> list[str]:
        """The address of each tensor-parallel rank's `IpcWeightSender`."""
        return [str(node.scratch / f"weights-{index}") for node in self.nodes for index in range(len(node.devices))]


def place_replica(
    platform: Platform,
    address: str,
    tp_size: int,
    workers_per_node: int,
    needs_new_engine: bool,
    close_old_engine: Callable[[], None],
) -> ReplicaPlacement | None:
    """Place this worker in a new replica, or return None if its replica can keep the engine that it has.

    This is a collective: every worker of the pool calls it together. If any worker of a replica needs a new engine,
    all of them close their old ones and are placed again.
    """
    replica_index, tp_rank = divmod(dist.get_rank(), tp_size)
    ranks_per_node = min(tp_size, workers_per_node)

    def all_gather_in_replica(value: Any) -> list[Any]:
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values[replica_index * tp_size : (replica_index + 1) * tp_size]

    restarts_replica = any(all_gather_in_replica(needs_new_engine))
    own_node_info = None
    if restarts_replica:
        close_old_engine()
        if tp_rank % ranks_per_node == 0:
            node_address = address if tp_size > ranks_per_node else LOOPBACK
            own_node_info = _make_scratch_directory(), node_address, find_free_port()
    devices, node_infos = zip(*all_gather_in_replica((platform.visible_device(), own_node_info)), strict=True)
    # Measured only now, when the old engine has ended on every rank.
    free_memory_fraction = min(all_gather_in_replica(platform.free_memory() / platform.memory()))
    if not restarts_replica:
        return None
    nodes = [
        ReplicaNode(list(devices[first : first + ranks_per_node]), *node_infos[first])
        for first in range(0, tp_size, ranks_per_node)
    ]
    return ReplicaPlacement(nodes, replica_index, tp_rank, free_memory_fraction)
