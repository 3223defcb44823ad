"""A pool's ranks as Ray actors in a placement group."""

import asyncio
import os
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import ray
import torch.distributed as dist
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from verl_like.cluster.object_store import Outbox
from verl_like.cluster.pickling import Payload, pack, pack_result, unpack
from verl_like.cluster.rank import Rank
from verl_like.cluster.ray_roster import Roster
from verl_like.cluster.ray_session import ray_session
from verl_like.cluster.relay import FAN_OUT, Branch, Caller, Peer, Request, Route, Sendable, store_if_large
from verl_like.cluster.replies import CallFailed
from verl_like.cluster.shares import DPAssignments, PartialColumns, Shares, count_shares, divide_evenly, join_columns
from verl_like.errors import ConfigError, UserError, WorkerError, WorkerLost, describe_error, extract_frames
from verl_like.platforms import Platform
from verl_like.platforms.network import is_interface_variable, read_collective_env
from verl_like.plugins import find_user_modules, pause_gc_for_imports
from verl_like.rpc.environment import set_environment
from verl_like.tracking.worker_log import WorkerLog

_PLACEMENT_TIMEOUT, _CLOSE_TIMEOUT = 30, 3
# A call that waits on the side thread holds one of its slots, and a heartbeat must always find one.
_SIDE_THREAD, _SIDE_THREAD_SLOTS = "side_thread", 1000
# The driver calls this many ranks for a broadcast. A pool that has no more is never called through a relay.
_NUM_ROOTS = 2


class _RankActor(Rank):
    """An async actor, so that all of a worker's torch runs on one thread, with one pool of compute threads."""

    def __init__(
        self, rank: int, environment: Mapping[str, str | None], log_prefix: str | None, heartbeat: float
    ) -> None:
        super().__init__()
        self._name = ray.get_runtime_context().get_actor_name() or ""
        self._caller, self._outbox = Caller(heartbeat), Outbox()
        self._log = WorkerLog(Path(f"{log_prefix}_{rank}.log")) if log_prefix else None
        own = {name for name in environment if is_interface_variable(name) and name in os.environ}
        set_environment({name: value for name, value in environment.items() if name not in own})

    @ray.method(concurrency_group=_SIDE_THREAD)
    async def ping(self) -> None:
        """Answer a heartbeat, while the main thread computes."""

    @ray.method(concurrency_group=_SIDE_THREAD)
    async def relay(
        self, request: Request, arguments: Payload, shares: Payload | None, route: Route
    ) -> list[Payload] | CallFailed:
        """Pass a call on to some ranks, and watch them while the main thread computes."""
        return await self._caller.relay(request, arguments, shares, route)

    @ray.method(concurrency_group=_SIDE_THREAD)
    async def run_in_background(self, *call: Any) -> list[Payload] | CallFailed:
        """As `run`, while the main thread computes."""
        return await self._run(*call, load=unpack)

    @ray.method(concurrency_group=_SIDE_THREAD)
    async def take_arrays(self, number: int) -> Any:
        """Return the arrays of an earlier result, so that the caller owns them."""
        return self._outbox.take(number)

    async def run(self, *call: Any) -> list[Payload] | CallFailed:
        """Call a method of `Rank` with pickled arguments. Returns its pickled result if that is wanted."""
        return await self._run(*call, load=_unpack_with_imports)

    def _write_log(self, text: str) -> None:
        if self._log:
            self._log.write_line(text)

    async def address(self) -> str:
        """The IP address of this rank's node."""
        return ray.util.get_node_ip_address()

    async def _run(
        self,
        rank: int,
        method: str,
        arguments: Payload,
        share: Payload | None,
        is_output_rank: bool,
        *,
        load: Callable[[Payload], Any],
    ) -> list[Payload] | CallFailed:
        """An error is returned as a value, and as one of ours: the user's own class may not survive the trip."""
        try:
            loaded = (*load(arguments), load(share), is_output_rank) if share else load(arguments)
            if method == "create":
                self._write_log(f"Loading the {loaded[0]}")
            result = await getattr(self, method)(*loaded)
            return [pack_result(result, self._name, self._outbox)] if is_output_rank else []
        except (UserError, WorkerError) as error:
            self._write_log(str(error))
            return CallFailed({rank: error})
        except Exception as error:
            self._write_log(traceback.format_exc())
            # A collective fails when a peer has died, or the network has.
            is_disconnected = isinstance(error, dist.DistError) or re.search("Connection (closed|reset)", str(error))
            kind = WorkerLost if is_disconnected else WorkerError
            message = f"Rank {rank}: {traceback.format_exc()}"
            return CallFailed({rank: kind(message, describe_error(error), extract_frames(error))})


def _unpack_with_imports(payload: Payload) -> Any:
    """Arguments are loaded only in the call, when the environment is right: importing Transformers reads HOME."""
    with pause_gc_for_imports():
        return unpack(payload)


class RayRanks:
    """The Ray launcher: a placement group with one bundle a node, and one actor a device."""

    def __init__(
        self,
        platform: Platform,
        *,
        nodes: int,
        per_node: int,
        timeout: float,
        heartbeat: float,
        log_prefix: str | None,
        default_environment: Mapping[str, str],
    ) -> None:
        overridable = {name: os.environ.get(name, default) for name, default in default_environment.items()}
        at_start = {**platform.worker_environment, **overridable}
        self.bytes_sent = 0
        self._caller = Caller(heartbeat)
        self._branches: dict[DPAssignments | None, list[Branch]] = {}  # They have the names. None is for broadcasts.
        self._modules_seen, device = 0, platform.ray_resource
        resources = {"CPU": 0.01} | ({device: 1} if device else {})
        with ExitStack() as stack:
            environment = stack.enter_context(ray_session({device: platform.device_count()} if device else {}))
            environment = {**environment, **read_collective_env()}
            node = {name: amount * per_node for name, amount in resources.items()}
            _check_capacity(node, nodes)
            self.spans_machines = len(ray.nodes()) > 1
            group = placement_group([node] * nodes, strategy="STRICT_SPREAD")
            stack.callback(remove_placement_group, group)
            if not group.wait(min(timeout, _PLACEMENT_TIMEOUT)):
                free = ", ".join(f"{ray.available_resources().get(name, 0):g} {name}" for name in node)
                raise ConfigError(
                    f"A pool asks for {nodes} node(s) with {node}, but other pools or jobs leave only {free} free in "
                    "the whole cluster. The pools of the trainer, the rollout and the critic must fit side by side."
                )
            actor_class = ray.remote(concurrency_groups={_SIDE_THREAD: _SIDE_THREAD_SLOTS})(_RankActor)

            def start_actor(slot: int, actor_name: str) -> Any:
                return actor_class.options(
                    name=actor_name,  # By which a relay finds it.
                    num_cpus=resources["CPU"],
                    num_gpus=resources.get("GPU", 0),
                    resources={name: amount for name, amount in resources.items() if name not in ("CPU", "GPU")},
                    runtime_env={"env_vars": at_start},
                    scheduling_strategy=PlacementGroupSchedulingStrategy(group, slot // per_node),
                ).remote(slot, environment, log_prefix, heartbeat)

            self._roster = Roster(group, per_node, start_actor, self._caller.actors)
            stack.callback(self._roster.kill_all)
            self._names = self._roster.names
            self._caller.starting.update(self._names)
            self._cleanup = stack.pop_all()

    async def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]], timeout: float) -> list[Any]:
        branches = [Branch([[Peer(rank, self._names[rank])]], self._send(values)) for rank, values in arguments.items()]
        return await self._caller.call(Request(method, timeout), branches)

    async def broadcast(
        self, method: str, arguments: tuple[Any, ...], timeout: float | None, in_background: bool = False
    ) -> list[Any]:
        if None not in self._branches:
            peers = [Peer(rank, name) for rank, name in enumerate(self._names)]
            self._branches[None] = [_build_branch([part]) for part in divide_evenly(peers, _NUM_ROOTS)]
        common = self._send(arguments, len(self._branches[None]))
        branches = [branch._replace(arguments=common) for branch in self._branches[None]]
        return await self._caller.call(Request(method, timeout, in_background), branches)

    def stage(self, shares: Shares) -> list[ray.ObjectRef]:
        return [self._store(part) for part in shares.divide(FAN_OUT)]

    async def scatter(
        self, arguments: tuple[Any, ...], staged: list[ray.ObjectRef], assignments: DPAssignments, timeout: float
    ) -> PartialColumns:
        if assignments not in self._branches:
            self._branches[assignments] = self._build_share_branches(assignments)
        branches = self._branches[assignments]
        parts = staged * len(branches) if len(staged) == 1 else staged
        common = self._store(arguments) if len(branches) > 1 else self._send(arguments)
        branches = [each._replace(arguments=common, shares=part) for each, part in zip(branches, parts, strict=True)]
        request = Request("call_worker_on_share", timeout, join=join_columns)
        return join_columns(await self._caller.call(request, branches))

    def _build_share_branches(self, assignments: DPAssignments) -> list[Branch]:
        """One branch for each part that `stage` makes. In a small pool, each rank of a single share has its own."""
        route: Route = [[] for _ in range(count_shares(assignments))]
        for rank, (dp_rank, is_output_rank) in enumerate(assignments):
            route[dp_rank].append(Peer(rank, self._names[rank], is_output_rank))
        if len(assignments) <= _NUM_ROOTS:
            return [Branch([[peer]]) for peers in route for peer in peers]
        return [_build_branch(part) for part in divide_evenly(route, FAN_OUT)]

    def discard(self, failure: CallFailed) -> None:
        """Kill the ranks that a call found dead, silent or late, but not those that only lost their peers."""
        gone = [rank for rank, error in failure.errors.items() if isinstance(error, WorkerLost) and not error.cause]
        for rank in (*gone, *failure.late_ranks):
            self._roster.discard(rank)

    def has_spare_nodes(self, nodes_per_replica: int) -> bool:
        """Whether the workers of nodes that were lost have started again, and are not yet in use."""
        return self._roster.has_spare_nodes(nodes_per_replica)

    async def regroup(self, nodes_per_replica: int, timeout: float) -> int:
        """Take the ranks out of their process group, replace those that do not answer, and return their new number."""

        async def leave(rank: int) -> None:
            try:
                await self.call("leave", {rank: ()}, self._caller.heartbeat)
            except CallFailed:  # It is gone too, or stuck in a collective with one that is.
                self._roster.discard(rank)

        await asyncio.gather(*map(leave, self._roster.remaining_ranks()))
        try:
            await self._roster.regroup(nodes_per_replica, timeout)
        except TimeoutError:
            raise UserError(
                f"The rollout has no worker left, and Ray has found no room for one within trainer.worker_timeout="
                f"{timeout:g} s. Add a node to the cluster or change rollout.nnodes, and run the same command again."
            ) from None
        self._names = self._roster.names
        self._branches.clear()
        return len(self._names)

    def _send(self, value: Any, num_calls: int = 1) -> Sendable:
        """Pickle a value once, as an argument of this many calls."""
        payload = self._pack(value)
        sendable = store_if_large(payload) if num_calls > 1 else payload
        self.bytes_sent += payload.size * (num_calls if sendable is payload else 1)
        return sendable

    def _store(self, value: Any) -> ray.ObjectRef:
        """Put a value in the object store, which frees it when the reference is dropped and its calls have ended."""
        return ray.put(self._send(value))

    def _pack(self, value: Any) -> Payload:
        if len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            for module in find_user_modules():
                ray.cloudpickle.register_pickle_by_value(module)
        try:
            return pack(value)
        except TypeError as error:
            raise UserError(f"A loss travels to the workers, so all that it uses must pickle: {error}.") from None

    def close(self) -> None:
        with suppress(ray.exceptions.RayError):  # A worker that is stuck or gone is killed all the same.
            closing = [actor.close_workers.remote() for name in self._names if (actor := self._caller.actors.get(name))]
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_TIMEOUT)
        self._branches.clear()
        self._cleanup.close()
        self._caller.actors.clear()


def _build_branch(route: Route) -> Branch:
    """A branch for many calls. Its route is stored once, so that a call's size does not depend on its ranks."""
    branch = Branch(route)
    return branch._replace(stored_route=ray.put(route)) if branch.is_relayed else branch


def _check_capacity(node: Mapping[str, float], nodes: int) -> None:
    alive = [entry["Resources"] for entry in ray.nodes() if entry["Alive"]]
    fitting = sum(all(has.get(name, 0) >= amount for name, amount in node.items()) for has in alive)
    if fitting < nodes:
        found = "; ".join(", ".join(f"{has.get(name, 0):g} {name}" for name in node) for has in alive)
        raise ConfigError(
            f"nnodes and n_gpus_per_node ask for {nodes} node(s) with {node}, but the cluster has "
            f"{len(alive)}: {found}. Ask for less, or set RAY_ADDRESS to a larger cluster."
        )
