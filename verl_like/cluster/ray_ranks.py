"""A pool's hosts as Ray actors in a placement group."""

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

from verl_like.cluster.pickling import pickled
from verl_like.cluster.rank import Host
from verl_like.cluster.ray_session import ray_session, set_environment
from verl_like.errors import ConfigError, UserError, WorkerError, WorkerLost, cause_of, frames_of
from verl_like.platforms import Platform
from verl_like.platforms.network import collective_variables, names_an_interface
from verl_like.plugins import importing, uninstalled_modules
from verl_like.tracking.worker_log import WorkerLog

_SECONDS_TO_PLACE, _SECONDS_TO_CLOSE = 30, 3
_ASIDE = "aside"


@dataclass
class _Raised:
    """An error as a value: the user's own exception class may not survive the trip."""

    error: Exception


class _RemoteHost(Host):
    """An async actor, so that all of a worker's torch runs on one thread, with one pool of compute threads."""

    def __init__(self, rank: int, environment: Mapping[str, str | None], logs: str | None) -> None:
        super().__init__()
        self._rank, self._log = rank, WorkerLog(Path(f"{logs}_{rank}.log")) if logs else None
        own = {name for name in environment if names_an_interface(name) and name in os.environ}
        set_environment({name: value for name, value in environment.items() if name not in own})

    @ray.method(concurrency_group=_ASIDE)
    async def aside(self, worker: str | None = None, method: str = "") -> Any:
        """On a second thread, so it answers while the first computes."""
        return worker and self.peek(worker, method)

    def _note(self, text: str) -> None:
        if self._log:
            self._log.note(text)

    async def address(self) -> str:
        return ray.util.get_node_ip_address()

    async def run(self, method: str, payload: bytes) -> bytes | _Raised:
        try:
            # Unpickled only now, after the environment is right: importing Transformers reads HOME.
            with importing():
                arguments = pickle.loads(payload)
            if method == "create":
                self._note(f"Loading the {arguments[0]}")
            return pickled(await getattr(self, method)(*arguments))
        except (UserError, WorkerError) as error:
            self._note(str(error))
            return _Raised(error)
        except Exception as error:
            self._note(traceback.format_exc())
            # A collective fails when a peer has died, or the network has.
            is_cut_off = isinstance(error, dist.DistError) or re.search("Connection (closed|reset)", str(error))
            return _Raised(
                (WorkerLost if is_cut_off else WorkerError)(
                    f"Rank {self._rank}: {traceback.format_exc()}", cause_of(error), frames_of(error)
                )
            )


class RayHosts:
    def __init__(
        self,
        platform: Platform,
        nodes: int,
        per_node: int,
        timeout: float,
        heartbeat: float,
        logs: str | None,
        defaults: Mapping[str, str],
    ) -> None:
        """`defaults` are variables that the workers start with, unless the driver has its own values."""
        at_start = {**platform.worker_environment, **{name: os.environ.get(name, defaults[name]) for name in defaults}}
        self._heartbeat, self._started = heartbeat, set[int]()
        self._modules_seen, device = 0, platform.ray_resource
        resources = {"CPU": 0.01} | ({device: 1} if device else {})
        with ExitStack() as stack:
            environment = stack.enter_context(ray_session({device: platform.device_count()} if device else {}))
            environment = {**environment, **collective_variables()}
            node = {name: amount * per_node for name, amount in resources.items()}
            _check_capacity(node, nodes)
            self.spans_machines = len(ray.nodes()) > 1
            group = placement_group([node] * nodes, strategy="STRICT_SPREAD")
            stack.callback(remove_placement_group, group)
            if not group.wait(min(timeout, _SECONDS_TO_PLACE)):
                free = ", ".join(f"{ray.available_resources().get(name, 0):g} {name}" for name in node)
                raise ConfigError(
                    f"A pool asks for {nodes} node(s) with {node}, but other pools or jobs leave only {free} free in "
                    "the whole cluster. The pools of the trainer, the rollout and the critic must fit side by side."
                )
            self._actors = []
            for rank in range(nodes * per_node):
                actor = ray.remote(concurrency_groups={_ASIDE: 8})(_RemoteHost).options(
                    num_cpus=resources["CPU"],
                    num_gpus=resources.get("GPU", 0),
                    resources={name: amount for name, amount in resources.items() if name not in ("CPU", "GPU")},
                    runtime_env={"env_vars": at_start},
                    scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank // per_node),
                )
                self._actors.append(actor.remote(rank, environment, logs))
                stack.callback(ray.kill, self._actors[-1])
            self._cleanup = stack.pop_all()

    async def call(self, rank: int, method: str, arguments: tuple[Any, ...]) -> Any:
        actor = self._actors[rank]
        call = asyncio.wrap_future(actor.run.remote(method, self._pickle(arguments)).future())
        try:
            # A worker that is slow still answers aside. One that is stopped, or cut off, does not.
            while not (await asyncio.wait([call], timeout=self._heartbeat / 4))[0]:
                if rank in self._started:
                    ping = asyncio.wrap_future(actor.aside.remote().future())
                    await asyncio.wait([ping, call], timeout=self._heartbeat, return_when=asyncio.FIRST_COMPLETED)
                    if ping.cancel() and not call.done():
                        raise TimeoutError
                    _ignore_error(ping)
            answer = call.result()
        except TimeoutError:
            raise WorkerLost(
                f"The worker of rank {rank} has shown no life for trainer.heartbeat_timeout={self._heartbeat:g} s."
            ) from None
        except ray.exceptions.RayError as error:
            raise WorkerLost(f"The worker of rank {rank} is gone: {error}") from None
        finally:
            call.add_done_callback(_ignore_error)
        self._started.add(rank)
        if isinstance(answer, _Raised):
            raise answer.error
        return pickle.loads(answer)

    def peek(self, worker: str, method: str) -> list[Any]:
        return ray.get([actor.aside.remote(worker, method) for actor in self._actors], timeout=self._heartbeat)

    def _pickle(self, arguments: tuple[Any, ...]) -> bytes:
        if len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            for module in uninstalled_modules():
                ray.cloudpickle.register_pickle_by_value(module)
        try:
            return pickled(arguments)
        except TypeError as error:
            raise UserError(f"A loss travels to the workers, so all that it uses must pickle: {error}.") from None

    def close(self) -> None:
        with suppress(ray.exceptions.RayError):  # A worker that is stuck or gone is killed all the same.
            closing = [actor.close_workers.remote() for actor in self._actors]
            ray.wait(closing, num_returns=len(closing), timeout=_SECONDS_TO_CLOSE)
        self._actors = []
        self._cleanup.close()


def _ignore_error(done: asyncio.Future[Any]) -> None:
    """Or asyncio would print it."""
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
