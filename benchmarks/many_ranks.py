"""A pool of up to a thousand ranks in two processes, for measuring the driver and the busiest relay.

The driver's plans, pickles and Ray calls are the real ones, and so are the relays'. Only the callee differs. One actor
does nothing but rank 0's relaying, which is the most that any rank does. The other answers for every rank, with the
workers of a pool of one. So nothing here measures a network, or the cost of holding many connections.
"""

import asyncio
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch  # noqa: TID251

import ray

from verl_like.cluster import ray_ranks
from verl_like.cluster.pickling import Payload, pack, unpack
from verl_like.cluster.ray_ranks import _SIDE_THREAD, RayRanks, _RankActor
from verl_like.cluster.relay import Caller
from verl_like.parallel.dims import ParallelDims
from verl_like.platforms.network import LOOPBACK
from verl_like.training.engine import TrainEngineSpec

_SLOTS = 100_000  # One actor holds every rank's open calls.
_TOKEN_BUDGET = 16_384  # An accelerator's.


class _ManyRankActor(_RankActor):
    """Rank r has share r % dp_size. The first `dp_size` ranks are the output ranks, and each has a rollout replica."""

    async def stand_for(self, names: list[str], dp_size: int, relay: Any, host: Any) -> None:
        """Learn which two actors are behind the ranks' names."""
        self._caller.actors.update(_redirect(names, relay, host))
        self._dp_size = dp_size
        self._builders: dict[str, Any] = {}
        self._replicas: dict[tuple[str, int], Any] = {}
        self._results: dict[bytes, list[asyncio.Task[Any]]] = defaultdict(list)
        self._num_calls = Counter[tuple[int, bytes]]()

    async def cpu_seconds(self) -> float:
        """This process's CPU time so far."""
        return time.process_time()

    async def listen(self, address: str, timeout: float) -> int:
        return 0

    async def create(self, name: str, build: Any, arguments: tuple[Any, ...]) -> None:
        arguments = tuple(
            replace(each, parallel=ParallelDims()) if isinstance(each, TrainEngineSpec) else each for each in arguments
        )
        self._builders[name] = lambda: build(self.platform, *arguments)
        await super().create(name, build, arguments)

    async def _run(
        self, rank: int, method: str, arguments: Payload, share: Payload | None, is_output_rank: bool, *, load: Any
    ) -> Any:
        run = partial(super()._run, rank, method, share=share, is_output_rank=is_output_rank, load=load)
        if share:
            return await run(arguments) if is_output_rank else []
        loaded = load(arguments)
        worker_method = loaded[1] if method == "call_worker" else None
        if worker_method in ("submit", "collect"):
            return [pack(await self._call_replica(rank, *loaded))]
        if method == "join":
            arguments = pack((loaded[0], 0, 1, [LOOPBACK], None, loaded[-1]))
        # Any other call runs once, for the first rank that gets it, and all give that answer.
        key = method.encode() + arguments.data
        index, results = self._num_calls[rank, key], self._results[key]
        self._num_calls[rank, key] += 1
        if index == len(results):
            results.append(asyncio.create_task(run(arguments)))
        reply = await results[index]
        if worker_method == "info" and isinstance(reply, list):
            info = replace(unpack(reply[0]), dp_rank=rank % self._dp_size, is_output_rank=rank < self._dp_size)
            return [pack(info)]
        return reply

    async def _call_replica(self, rank: int, name: str, method: str, arguments: tuple[Any, ...]) -> Any:
        """Each replica has a worker for its own requests, on the one engine."""
        if (name, rank) not in self._replicas:
            self._replicas[name, rank] = self._builders[name]()
            self._replicas[name, rank].engine = self._workers[name].engine
        result = getattr(self._replicas[name, rank], method)(*arguments)
        return await result if asyncio.iscoroutine(result) else result


def _redirect(names: list[str], relay: Any, host: Any) -> dict[str, Any]:
    """Each rank's actor handle."""
    methods = ("run", "run_in_background", "ping", "take_arrays", "close_workers")
    first = SimpleNamespace(relay=relay.relay, **{method: getattr(host, method) for method in methods})
    return dict.fromkeys(names, host) | {names[0]: first}


class _ManyRanks(RayRanks):
    """The launcher of a pool whose size is the number of shares. Its calls reach `model_parallel` times as many."""

    def __init__(self, plan: "ManyRanks", platform: Any, *, nodes: int, per_node: int, **options: Any) -> None:
        slots = {"max_concurrency": _SLOTS, "concurrency_groups": {_SIDE_THREAD: _SLOTS}}
        actor_class = ray.remote(**slots)(_ManyRankActor)
        with patch.object(ray, "remote", lambda **_: lambda _: actor_class):
            super().__init__(platform, nodes=1, per_node=2, **options)
        self.relay, host = (self._caller.actors[name] for name in self._names)
        self._dp_size = nodes * per_node
        self._names = [f"rank-{rank}" for rank in range(self._dp_size * plan.model_parallel)]
        ray.get([each.stand_for.remote(self._names, self._dp_size, self.relay, host) for each in (self.relay, host)])
        self._caller = Caller(self._caller.heartbeat, actors=_redirect(self._names, self.relay, host))
        plan.launchers.append(self)

    async def broadcast(self, method: str, arguments: tuple[Any, ...], *others: Any, **options: Any) -> list[Any]:
        results = await super().broadcast(method, arguments, *others, **options)
        is_info = method == "call_worker" and arguments[1] == "info"
        return results if is_info else results[: self._dp_size]


@dataclass
class ManyRanks:
    """The pools that `many_ranks` has started."""

    dp_size: int
    model_parallel: int
    launchers: list[_ManyRanks] = field(default_factory=list)

    @property
    def overrides(self) -> list[str]:
        """The settings of a job that runs on these ranks."""
        return [
            f"trainer.nnodes={self.dp_size}",
            "trainer.n_gpus_per_node=1",
            "trainer.launcher=ray",
            "trainer.heartbeat_timeout=600",  # The actor of all ranks is slow to answer for them.
            *(f"{role}.ppo_max_token_len_per_gpu={_TOKEN_BUDGET}" for role in ("actor", "ref")),
        ]

    def count_bytes_sent(self) -> int:
        """The bytes of arguments that have left the driver so far."""
        return sum(launcher.bytes_sent for launcher in self.launchers)

    def read_relay_seconds(self) -> float:
        """The CPU time so far of the busiest relay."""
        return max(ray.get([launcher.relay.cpu_seconds.remote() for launcher in self.launchers]))


@contextmanager
def many_ranks(dp_size: int, model_parallel: int = 1) -> Iterator[ManyRanks]:
    """Have the pools that start in this block, each with `dp_size` workers, stand for `model_parallel` times that."""
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    plan = ManyRanks(dp_size, model_parallel)
    with patch.object(ray_ranks, "RayRanks", partial(_ManyRanks, plan)):
        yield plan
