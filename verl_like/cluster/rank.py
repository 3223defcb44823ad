"""Rank: what runs in each of a pool's processes."""

import asyncio
import gc
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from verl_like.cluster.shares import PartialColumns, Shares
from verl_like.errors import UserError
from verl_like.parallel.catch_up import Call, RankHistory
from verl_like.parallel.collective_log import collective_log
from verl_like.platforms import get_platform
from verl_like.platforms.network import build_interface_env
from verl_like.platforms.rendezvous import connect_to_store, start_store
from verl_like.tracking.trace import export_profiler_events


@dataclass(frozen=True)
class ColocatedWorker:
    """A call argument that each rank replaces by its own worker of that name."""

    name: str


def collective_timeout(worker_timeout: float) -> timedelta:
    """The timeout of a process group: longer than the controller's, whose error can say which rank is late."""
    return timedelta(seconds=worker_timeout + 60)


class Rank:
    """One process of a pool: its device, its place in the process group, and the colocated workers on it."""

    def __init__(self) -> None:
        self._workers: dict[str, Any] = {}
        self._store: dist.Store | None = None
        self._profiler: Any = None
        self._joined = False
        self._added_variables: list[str] = []

    async def listen(self, address: str, timeout: float) -> int:
        """Start the rendezvous store on rank 0, and return its port."""
        self._store = store = start_store(address, timeout)
        return store.port

    async def join(
        self, platform: str, rank: int, per_node: int, addresses: list[str], port: int | None, timeout: float
    ) -> None:
        """Start the process group. `addresses` has one for each node, and the first has the store."""
        if dist.is_initialized():
            raise UserError("This process already has a process group, so trainer.launcher=local cannot start one.")
        self.platform = get_platform(platform)
        self.platform.prepare_worker(per_node, rank % per_node)
        for name, interface in build_interface_env(addresses[rank // per_node]).items():
            if name not in os.environ:
                os.environ[name] = interface
                self._added_variables.append(name)
        dist.init_process_group(
            self.platform.collective_backend,
            store=self._store or (connect_to_store(addresses[0], timeout, port) if port else dist.HashStore()),
            rank=rank,
            world_size=len(addresses) * per_node,
            timeout=collective_timeout(timeout),
        )
        self._joined = True

    async def leave(self) -> None:
        """Leave a process group that has lost a rank, and keep the workers. `join` must follow."""
        if dist.group.WORLD:
            dist.group.WORLD.abort()  # NCCL's orderly shutdown would wait for the rank that is gone.
            dist.destroy_process_group()
        self._store, self._joined = None, False

    async def restore_workers(self, recipes: Mapping[str, tuple[Callable[..., Any], tuple[Any, ...]]]) -> None:
        """Have exactly these workers: create those that are missing, and remove any other."""
        for name in self._workers.keys() - recipes.keys():
            await self.remove(name)
        for name, recipe in recipes.items():
            if name not in self._workers:
                await self.create(name, *recipe)

    async def stop_collectives(self) -> RankHistory:
        """From the side thread, stop the pass that the main thread runs, or is about to, at its next collective."""
        return collective_log.stop()

    async def catch_up(self, pass_number: int, calls: Sequence[Call]) -> None:
        """After that pass has stopped, make the collectives that the other ranks had begun in it."""
        while collective_log.pass_number < pass_number:  # This call has overtaken the pass's.
            await asyncio.sleep(0.01)
        collective_log.catch_up(calls)
        self.platform.synchronize()

    async def create(self, name: str, build: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        """Build a worker."""
        self._workers[name] = build(self.platform, *arguments)

    async def call_worker(self, name: str, method: str, arguments: tuple[Any, ...]) -> Any:
        """Call a worker's method, sync or async."""
        resolved = (self._workers[value.name] if isinstance(value, ColocatedWorker) else value for value in arguments)
        result = getattr(self._workers[name], method)(*resolved)
        return await result if inspect.isawaitable(result) else result

    async def call_worker_on_share(
        self, name: str, method: str, arguments: tuple[Any, ...], share: Shares, is_output_rank: bool = True
    ) -> PartialColumns:
        """Call a worker's method with a share's micro-batches as its first argument, and join their columns."""
        results = await self.call_worker(name, method, (share.select_micro_batches(), *arguments))
        return share.join_results(results) if is_output_rank else {}

    async def await_worker(self, name: str, method: str, arguments: tuple[Any, ...]) -> Any:
        """Call a worker's quick, thread-safe method, and wait for the `concurrent.futures.Future` that it returns."""
        return await asyncio.shield(asyncio.wrap_future(getattr(self._workers[name], method)(*arguments)))

    async def start_profile(self) -> None:
        """Start torch's profiler."""
        self._profiler = torch.profiler.profile()
        self._profiler.start()

    async def stop_profile(self, process: str, origin_ns: int) -> str:
        """Stop the profiler, and return its events in Chrome's trace format."""
        profiler, self._profiler = self._profiler, None
        if not profiler:  # This process has replaced the one that began it.
            return ""
        self.platform.synchronize()
        profiler.stop()
        return export_profiler_events(profiler, process, origin_ns)

    async def remove(self, name: str) -> None:
        """Close a worker and free its memory."""
        if hasattr(self._workers[name], "close"):
            self._workers[name].close()
        del self._workers[name]
        gc.collect()  # A sharded model is full of cycles.
        self.platform.release_memory()

    def close_workers(self) -> None:
        """Close every worker, the newest first."""
        while self._workers:
            if hasattr(worker := self._workers.popitem()[1], "close"):
                worker.close()

    def close(self) -> None:
        """Close the workers, and leave the process as it was before `join`."""
        self.close_workers()
        if self._profiler:
            self._profiler.stop()
            self._profiler = None
        if self._joined:
            self._joined = False
            dist.destroy_process_group()
        while self._added_variables:  # Or a later run from this process would pass loopback on to its nodes.
            os.environ.pop(self._added_variables.pop(), None)
