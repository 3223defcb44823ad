"""Calling many of Ray's ranks through a tree, so that no process makes more than a few calls.

The driver divides a call among a few ranks. Each of those relays it to a part of the pool, itself included, and joins
that part's results. Several data-parallel shares are divided further, and a single one goes to all of its ranks.
"""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.actor import ActorHandle

from verl_like.batch.references import Bulk
from verl_like.cluster.object_store import claim
from verl_like.cluster.pickling import Payload, pack, unpack
from verl_like.cluster.replies import CallFailed, await_rank, gather_results
from verl_like.cluster.shares import divide_evenly
from verl_like.errors import WorkerLost

FAN_OUT = 8
"""The most other ranks that the driver, or one relay, calls. Each costs it some tenths of a millisecond."""

# Ray passes a smaller argument inside the call, which is quicker than the object store.
_MIN_BYTES_TO_STORE = 100_000
_GRACE_SECONDS_PER_DOUBLING = 4

Sendable = Any
"""A value, or an ObjectRef to it. As an argument of an actor's method, either arrives as the value."""


class Peer(NamedTuple):
    """A rank, as a caller knows it."""

    rank: int
    actor: str  # The name of its Ray actor.
    is_output_rank: bool = True  # Whether its result is wanted.


Route = list[list[Peer]]
"""The ranks that a call goes to: those of each share in turn. A call with no shares has one list."""


class Request(NamedTuple):
    """How to run a call: the part of it that is small, and the same on every rank."""

    method: str  # Of `Rank`.
    timeout: float | None
    in_background: bool = False  # Whether it runs on the side thread.
    join: Callable[[list[Any]], Any] | None = None  # Makes one result of several ranks', or of several such.


class Branch(NamedTuple):
    """One call of a caller: to a single rank, or to the first of a route's ranks, as the relay for them all."""

    route: Route
    arguments: Sendable = None  # A Payload.
    shares: Sendable = None  # Another, if the call has shares.
    stored_route: ray.ObjectRef | None = None

    @property
    def is_relayed(self) -> bool:
        """Whether the route has several ranks."""
        return len(self.route) > 1 or len(self.route[0]) > 1

    @property
    def grace_seconds(self) -> float:
        """The time past the deadline in which a relay can say who is late: more than any relay behind it has."""
        return _GRACE_SECONDS_PER_DOUBLING * math.log2(sum(map(len, self.route)))


@dataclass
class Caller:
    """One process's end of calls to ranks. It sends heartbeats while it waits."""

    heartbeat: float
    starting: set[str] = field(default_factory=set)  # Actors that have never answered, and so may still be importing.
    actors: dict[str, ActorHandle] = field(default_factory=dict)  # By name.

    async def call(self, request: Request, branches: list[Branch]) -> list[Any]:
        """Return the output ranks' results in order, some already joined, or raise CallFailed."""
        return [unpack(result, self._claim(result)) for result in await self._call_branches(request, branches)]

    async def relay(
        self, request: Request, arguments: Payload, shares: Payload | None, route: Route
    ) -> list[Payload] | CallFailed:
        """Pass a call on to the ranks of a route. A failure is returned, since Ray would wrap a raised one."""
        common = store_if_large(arguments)
        if shares and len(route) > 1:
            parts = zip(divide_evenly(route, FAN_OUT), unpack(shares).divide(FAN_OUT), strict=True)
            branches = [Branch(part, common, pack(part_shares)) for part, part_shares in parts]
        else:
            share = shares and store_if_large(shares)
            own, *others = route[0]
            branches = [Branch([peers], common, share) for peers in ([own], *divide_evenly(others, FAN_OUT))]
        try:
            results = await self._call_branches(request, branches)
        except CallFailed as failure:
            return failure
        if request.join and len(results) > 1 and not any(result.pickup for result in results):
            return [pack(request.join(list(map(unpack, results))))]
        return results

    async def _call_branches(self, request: Request, branches: list[Branch]) -> list[Payload]:
        replies: list[asyncio.Future[Any]] = []

        async def call_branch(branch: Branch) -> list[Payload]:
            timeout = None if request.timeout is None else request.timeout + branch.grace_seconds
            return await await_rank(branch.route[0][0].rank, self._call_branch(request, branch, replies), timeout)

        try:
            # The first branch has a relay's own rank, which starts to compute only when the others have been called.
            by_branch = await gather_results(map(call_branch, reversed(branches)))
        except BaseException:
            for reply in replies:
                reply.add_done_callback(self._discard)
            raise
        return [result for results in reversed(by_branch) for result in results]

    async def _call_branch(self, request: Request, branch: Branch, replies: list[asyncio.Future[Any]]) -> list[Payload]:
        peer = branch.route[0][0]
        try:
            actor = self._find_actor(peer.actor)
            if branch.is_relayed:
                ref = actor.relay.remote(request, branch.arguments, branch.shares, branch.stored_route or branch.route)
            else:
                run = actor.run_in_background if request.in_background else actor.run
                ref = run.remote(peer.rank, request.method, branch.arguments, branch.shares, peer.is_output_rank)
            replies.append(reply := asyncio.wrap_future(ref.future()))
            await self._wait_with_heartbeats(peer, actor, reply)
            results = reply.result()
        except (ray.exceptions.RayError, LookupError) as error:
            raise WorkerLost(f"The worker of rank {peer.rank} is gone: {error}") from None
        self.starting.discard(peer.actor)
        if isinstance(results, CallFailed):
            raise results
        return results

    def _find_actor(self, name: str) -> ActorHandle:
        if name not in self.actors:
            try:
                self.actors[name] = ray.get_actor(name)
            except ValueError:
                raise LookupError(f"Ray has no living actor {name}.") from None
        return self.actors[name]

    async def _wait_with_heartbeats(self, peer: Peer, actor: ActorHandle, reply: asyncio.Future[Any]) -> None:
        """A worker that is slow still answers heartbeats. One that is stopped, or cut off, does not."""
        while not (await asyncio.wait([reply], timeout=self.heartbeat / 4))[0]:
            if peer.actor in self.starting:
                continue
            ping = asyncio.wrap_future(actor.ping.remote().future())
            ping.add_done_callback(_ignore_error)
            await asyncio.wait([ping, reply], timeout=self.heartbeat, return_when=asyncio.FIRST_COMPLETED)
            if ping.cancel() and not reply.done():
                raise WorkerLost(
                    f"The worker of rank {peer.rank} has shown no life for "
                    f"trainer.heartbeat_timeout={self.heartbeat:g} s."
                )

    def _claim(self, result: Payload) -> list[Bulk] | None:
        """Become the owner of what a result holds by reference."""
        if not result.pickup:
            return None
        name, receipt = result.pickup
        return claim(self._find_actor(name).take_arrays, receipt)

    def _discard(self, reply: asyncio.Future[Any]) -> None:
        """Empty the outboxes of results that nobody waits for any more."""
        if not reply.cancelled() and not reply.exception() and isinstance(reply.result(), list):
            for result in reply.result():
                with suppress(LookupError):
                    self._claim(result)


def store_if_large(payload: Payload) -> Sendable:
    """Put what several ranks will read in this node's object store. Those behind a relay then fetch it from there."""
    return ray.put(payload) if payload.size >= _MIN_BYTES_TO_STORE else payload


def _ignore_error(done: asyncio.Future[Any]) -> None:
    """Retrieve a future's exception, or asyncio would print it."""
    if not done.cancelled():
        done.exception()
