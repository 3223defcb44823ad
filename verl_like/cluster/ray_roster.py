"""Roster: the Ray actors of a pool, and the replacement of those that are lost."""

import asyncio
import time
import uuid
from collections.abc import Callable

import ray
from ray.actor import ActorHandle
from ray.util.placement_group import PlacementGroup, placement_group_table

_POLL_SECONDS = 0.2
# While other replicas could already generate, a replacement that has a node is awaited for no longer than this.
_START_SECONDS = 120


class Roster:
    """One actor for each device of a placement group, which has one bundle a node.

    An actor's slot is its place in the group, and its rank its place among the actors in use. They differ while a
    node is missing: Ray then keeps the replacements of its actors pending, until it has placed the bundle again.
    """

    def __init__(
        self,
        group: PlacementGroup,
        per_node: int,
        start_actor: Callable[[int, str], ActorHandle],  # Takes the slot, and a name for the actor.
        actors: dict[str, ActorHandle],  # By name. The roster keeps it current.
    ) -> None:
        self._group, self._per_node = group, per_node
        self._start_actor, self._actors = start_actor, actors
        self._names = [self._start(slot) for slot in range(group.bundle_count * per_node)]
        self._slots_in_use = list(range(len(self._names)))
        self._starting: dict[int, ray.ObjectRef] = {}  # By slot: a replacement's first heartbeat.
        self._discarded = set[int]()

    @property
    def names(self) -> list[str]:
        """The name of each rank's actor."""
        return [self._names[slot] for slot in self._slots_in_use]

    def discard(self, rank: int) -> None:
        """Kill a rank's actor, which also ends its peers' waits for it. `regroup` replaces it."""
        self._discarded.add(slot := self._slots_in_use[rank])
        ray.kill(self._actors[self._names[slot]])

    def remaining_ranks(self) -> list[int]:
        """The ranks whose actors have not been discarded."""
        return [rank for rank, slot in enumerate(self._slots_in_use) if slot not in self._discarded]

    def has_spare_nodes(self, nodes_per_replica: int) -> bool:
        """Whether a `regroup` would find more actors than are in use."""
        in_use = len(self._slots_in_use)
        return in_use < len(self._names) and sum(map(len, self._find_ready(nodes_per_replica))) > in_use

    async def regroup(self, nodes_per_replica: int, timeout: float) -> None:
        """Replace the discarded actors, and use every set of `nodes_per_replica` nodes that has all its actors.

        Raises TimeoutError if there is none within the timeout.
        """
        while self._discarded:
            self._replace(self._discarded.pop())
        begun = time.monotonic()
        while True:
            ready, waited = self._find_ready(nodes_per_replica), time.monotonic() - begun
            if ready and (waited > min(_START_SECONDS, timeout) or not self._has_placed_replacement()):
                break
            if waited > timeout:
                raise TimeoutError
            await asyncio.sleep(_POLL_SECONDS)
        slots = [slot for slots in ready for slot in slots]
        for slot in set(self._slots_in_use) - {*slots, *self._starting}:  # What they hold would go stale.
            self._replace(slot)
        self._slots_in_use = slots

    def kill_all(self) -> None:
        """End every actor, also those that wait for a node."""
        for actor in self._actors.values():
            ray.kill(actor)

    def _start(self, slot: int) -> str:
        name = f"rank-{slot}-{uuid.uuid4().hex}"
        self._actors[name] = self._start_actor(slot, name)
        return name

    def _replace(self, slot: int) -> None:
        ray.kill(self._actors.pop(self._names[slot]))
        self._names[slot] = name = self._start(slot)
        self._starting[slot] = self._actors[name].ping.remote()

    def _find_ready(self, nodes_per_replica: int) -> list[range]:
        """The slots of each set of nodes whose actors have all started."""
        for slot, heartbeat in list(self._starting.items()):
            if ray.wait([heartbeat], timeout=0)[0]:
                try:
                    ray.get(self._starting.pop(slot))
                except ray.exceptions.RayError:  # It was sent to a node that Ray had not yet found dead.
                    self._replace(slot)
        size = nodes_per_replica * self._per_node
        sets = (range(first, first + size) for first in range(0, len(self._names), size))
        return [slots for slots in sets if self._starting.keys().isdisjoint(slots)]

    def _has_placed_replacement(self) -> bool:
        """Whether a replacement is starting on a node, and not waiting for one."""
        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        nodes = placement_group_table(self._group)["bundles_to_node_id"]
        return any(nodes.get(slot // self._per_node) in alive for slot in self._starting)
