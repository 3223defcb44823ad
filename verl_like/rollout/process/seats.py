"""Which workers make up a replica. On each node the first of them runs the engine on the devices of all."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

from verl_like.platforms import Platform
from verl_like.platforms.network import LOOPBACK, free_port, socket_directory


def _new_scratch() -> Path:
    return Path(tempfile.mkdtemp(prefix="verl-like-", dir=socket_directory()))


@dataclass(frozen=True)
class Node:
    devices: list[str]
    scratch: Path = field(default_factory=_new_scratch)  # Only this user can open it.
    address: str = LOOPBACK
    free_port: int = 0


@dataclass(frozen=True)
class Seat:
    nodes: list[Node]
    replica: int = 0
    rank: int = 0  # Each worker feeds weights to the engine's rank on its own device.
    free_share: float = 1.0  # Of the memory of the replica's fullest device.

    @property
    def node_rank(self) -> int:
        return self.rank // len(self.nodes[0].devices)

    @property
    def runs_engine(self) -> bool:
        return self.rank % len(self.nodes[0].devices) == 0

    @property
    def outlets(self) -> list[str]:
        return [str(node.scratch / f"weights-{at}") for node in self.nodes for at in range(len(node.devices))]


def take_seat(
    platform: Platform, address: str, size: int, per_node: int, is_needed: bool, close_old: Callable[[], None]
) -> Seat | None:
    """Every worker of the pool calls this together. A replica gets new seats if any of its workers needs one."""
    (replica, rank), part = divmod(dist.get_rank(), size), min(size, per_node)

    def of_the_replica(value: Any) -> list[Any]:
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, value)
        return everyone[replica * size :][:size]

    is_needed, about_node = any(of_the_replica(is_needed)), None
    if is_needed:
        close_old()
        if rank % part == 0:
            about_node = _new_scratch(), address if size > part else LOOPBACK, free_port()
    devices, nodes = zip(*of_the_replica((platform.visible_device(), about_node)), strict=True)
    # Only now, when the old engine has ended on every rank.
    free_share = min(of_the_replica(platform.free_memory() / platform.memory()))
    if not is_needed:
        return None
    replica_nodes = [Node(list(devices[at : at + part]), *nodes[at]) for at in range(0, size, part)]
    return Seat(replica_nodes, replica, rank, free_share)
