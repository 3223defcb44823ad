"""A pool's ranks as Ray actors in a placement group."""

import asyncio
import os
import pickle
import re
import sys
import traceback
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import torch.distributed as dist
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from verl_like.cluster.pickling import serialize
from verl_like.cluster.rank import Rank
from verl_like.cluster.ray_session import ray_session, set_environment
from verl_like.errors import ConfigError, UserError, WorkerError, WorkerLost, describe_error, extract_frames
from verl_like.platforms import Platform
from verl_like.platforms.network import is_interface_variable, read_collective_env
from verl_like.plugins import find_user_modules, pause_gc_for_imports
from verl_like.tracking.worker_log import WorkerLog

_PLACEMENT_TIMEOUT, _CLOSE_TIMEOUT = 30, 3
_SIDE_THREAD = "side_thread"


@dataclass
class _RemoteError:
    """An error as a value: the user's own exception class may not survive the trip."""

    error: Exception


class _RankActor(Rank):
    """An async actor, so that all of a worker's torch runs on one thread, with one pool of compute threads."""

    def __init__(self, rank: int, environment: Mapping[str, str | None], log_prefix: str | None) -> None:
        super().__init__()
        self._rank = rank
        self._log = WorkerLog(Path(f"{log_prefix}_{rank}.log")) if log_prefix else None
        own = {name for name in environment if is_interface_variable(name) and name in os.environ}
        set_environment({name: value for name, value in environment.items() if name not in own})

    @ray.method(concurrency_group=_SIDE_THREAD)
    async def ping(self) -> None:
        """Answer a heartbeat, while the main thread computes."""

    @ray.method(concurrency_group=_SIDE_THREAD)
    async def poll_worker(self, worker: str, method: str) -> Any:
        """Call a worker's quick method, while the main thread computes."""
        return self.poll(worker, method)

    def _write_log(self, text: str) -> None:
        if self._log:
            self._log.write_line(text)

    async def address(self) -> str:
        """The IP address of this rank's node."""
        return ray.util.get_node_ip_address()

    async def run(self, method: str, payload: bytes) -> bytes | _RemoteError:
        """Call a method of `Rank` with pickled arguments, and return its pickled result or its error."""
        try:
            # Unpickled only now, after the environment is right: importing Transformers reads HOME.
            with pause_gc_for_imports():
                arguments = pickle.loads(payload)
            if method == "create":
                self._write_log(f"Loading the {arguments[0]}")
            return serialize(await getattr(self, method)(*arguments))
        except (UserError, WorkerError) as error:
            self._write_log(str(error))
            return _RemoteError(error)
        except Exception as error:
            self._write_log(traceback.format_exc())
            # A collective fails when a peer has died, or the network has.
            is_disconnected = isinstance(error, dist.DistError) or re.search("Connection (closed|reset)", str(error))
            return _RemoteError(
                (WorkerLost if is_disconnected else WorkerError)(
                    f"Rank {self._rank}: {traceback.format_exc()}", describe_error(error), extract_frames(error)
                )
            )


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
        self._heartbeat, self._started = heartbeat, set[int]()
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
            actor_class = ray.remote(concurrency_groups={_SIDE_THREAD: 8})(_RankActor)
            self._actors = []
            for rank in range(nodes * per_node):
                actor = actor_class.options(
                    num_cpus=resources["CPU"],
                    num_gpus=resources.get("GPU", 0),
                    resources={name: amount for name, amount in resources.items() if name not in ("CPU", "GPU")},
                    runtime_env={"env_vars": at_start},
                    scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank // per_node),
                )
                self._actors.append(actor.remote(rank, environment, log_prefix))
                stack.callback(ray.kill, self._actors[-1])
            self._cleanup = stack.pop_all()

    async def call(self, rank: int, method: str, arguments: tuple[Any, ...]) -> Any:
        actor = self._actors[rank]
        call = asyncio.wrap_future(actor.run.remote(method, self._pickle(arguments)).future())
        try:
            # A worker that is slow still answers heartbeats. One that is stopped, or cut off, does not.
            while not (await asyncio.wait([call], timeout=self._heartbeat / 4))[0]:
                if rank in self._started:
                    ping = asyncio.wrap_future(actor.ping.remote().future())
                    await asyncio.wait([ping, call], timeout=self._heartbeat, return_when=asyncio.FIRST_COMPLETED)
                    if ping.cancel() and not call.done():
                        raise TimeoutError
                    _ignore_error(ping)
            result = call.result()
        except TimeoutError:
            raise WorkerLost(
                f"The worker of rank {rank} has shown no life for trainer.heartbeat_timeout={self._heartbeat:g} s."
            ) from None
        except ray.exceptions.RayError as error:
            raise WorkerLost(f"The worker of rank {rank} is gone: {error}") from None
        finally:
            call.add_done_callback(_ignore_error)
        self._started.add(rank)
        if isinstance(result, _RemoteError):
            raise result.error
        return pickle.loads(result)

    def poll(self, worker: str, method: str) -> list[Any]:
        return ray.get([actor.poll_worker.remote(worker, method) for actor in self._actors], timeout=self._heartbeat)

    def _pickle(self, arguments: tuple[Any, ...]) -> bytes:
        if len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            for module in find_user_modules():
                ray.cloudpickle.register_pickle_by_value(module)
        try:
            return serialize(arguments)
        except TypeError as error:
            raise UserError(f"A loss travels to the workers, so all that it uses must pickle: {error}.") from None

    def close(self) -> None:
        with suppress(ray.exceptions.RayError):  # A worker that is stuck or gone is killed all the same.
            closing = [actor.close_workers.remote() for actor in self._actors]
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_TIMEOUT)
        self._actors = []
        self._cleanup.close()


def _ignore_error(done: asyncio.Future[Any]) -> None:
    """Retrieve a future's exception, or asyncio would print it."""
    if not done.cancelled():
        done.exception()


def _check_capacity(node: Mapping[str, float], nodes: int) -> None:
    alive = [entry["Resources"] for entry in ray.nodes() if entry["Alive"]]
    fitting = sum(all(has.get(name, 0) >= amount for name, amount in node.items()) for has in alive)
    if fitting < nodes:
        found = "; ".join(", ".join(f"{has.get(name, 0):g} {name}" for name in node) for has in alive)
        raise ConfigError(
            f"nnodes and n_gpus_per_node ask for {nodes} node(s) with {node}, but the cluster has "
            f"{len(alive)}: {found}. Ask for less, or set RAY_ADDRESS to a larger cluster."
        )
