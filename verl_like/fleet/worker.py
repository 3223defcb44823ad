"""RolloutWorker: a rollout engine on one rank of a pool."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors
import torch.distributed as dist
from torch import Tensor

from verl_like.batch.routed_experts import pack_routed_experts
from verl_like.cluster import broadcast
from verl_like.errors import EngineLost
from verl_like.fleet.requests_in_flight import RequestsInFlight
from verl_like.models.weights.files import WeightFiles
from verl_like.models.weights.names import weight_shapes
from verl_like.platforms import Platform
from verl_like.platforms.precision import dtype_name
from verl_like.rollout.engine import RolloutEngine, RolloutSpec
from verl_like.rollout.process.engine import SubprocessEngine
from verl_like.rollout.process.replica_placement import place_replica
from verl_like.rollout.requests import Generation, SamplingParams

Request = tuple[int, Sequence[int], dict[str, Any]]
"""A request's number, its prompt, and the fields of its `SamplingParams`, which pickle far faster than the object."""


class RolloutWorker:
    """An engine replica, or one tensor-parallel rank of it. It generates on its own between `submit` and `collect`."""

    def __init__(self, platform: Platform, spec: RolloutSpec) -> None:
        self._platform, self._spec = platform, spec
        self.engine: RolloutEngine
        self._requests = RequestsInFlight(spec.max_num_seqs)

    @broadcast
    async def start(self, addresses: list[str], per_node: int) -> None:
        """Start the engine. A later call replaces the replicas that lost a process, and aborts the others' requests."""
        if self._spec.python is None:
            from verl_like.rollout.hf import HFEngine

            if not hasattr(self, "engine"):
                self.engine = HFEngine(self._spec, self._platform)
            return
        old: Any = getattr(self, "engine", None)
        address = addresses[dist.get_rank() // per_node]
        is_lost = old is None or not await old.abort_and_check_alive()
        if placement := place_replica(self._platform, address, self._spec.tp_size, per_node, is_lost, self.close):
            self.engine = SubprocessEngine(self._spec, self._platform, placement)
            await self.engine.start()

    @broadcast
    def reconfigure(self, spec: RolloutSpec) -> None:
        """End the engine, if there is one. The next `start` builds it from this spec."""
        self.close()
        vars(self).pop("engine", None)
        self._spec = spec

    @broadcast
    def device_memory(self) -> int:
        """The device's total bytes."""
        return self._platform.memory()

    @broadcast
    def weight_bytes(self) -> float:
        """The bytes of this rank's part of the model."""
        shapes = weight_shapes(self._spec.source.build_skeleton()).values()
        itemsize = self._platform.compute_dtype(self._spec.dtype).itemsize
        return itemsize * sum(shape.numel() for shape in shapes) / self._spec.tp_size

    @broadcast
    def resident_bytes(self) -> float:
        """The device memory that the engine keeps while another role owns the device."""
        if not self._spec.enable_sleep_mode:
            return self._spec.gpu_memory_utilization * self._platform.memory()
        return self._platform.sleeping_engine_bytes if self._spec.python else 0

    @broadcast
    async def abort(self) -> None:
        """End every request with the tokens that it has. If the engine is lost, the requests report that."""
        with suppress(EngineLost):
            await self.engine.abort()

    @broadcast
    async def reset_prefix_cache(self) -> None:
        """Empty the engine's prefix cache."""
        await self.engine.reset_prefix_cache()

    @broadcast
    async def drop_requests(self) -> None:
        """End every request, and forget it."""
        requests, self._requests = self._requests, RequestsInFlight(self._spec.max_num_seqs)
        await self.abort()
        await requests.wait_until_ended()

    async def load_weights(self, weights: Iterator[tuple[str, Tensor]], version: int) -> str | None:
        """Load a stream of weights. If the engine is lost, drain the stream and return the error's message.

        The other ranks still need this one in their collectives, so it must not raise.
        """
        try:
            await self.engine.load_weights(weights, version)
        except EngineLost as error:
            deque(weights, maxlen=0)
            return str(error)
        return None

    @broadcast
    async def load_weight_files(self, directory: Path | None, version: int) -> str | None:
        """As `load_weights`, from a directory of safetensors files, or with none from the model's own files."""
        if directory:
            return await self.load_weights(_read_safetensors(directory), version)
        skeleton = self._spec.source.build_skeleton()
        files = WeightFiles(self._spec.source, "lm", skeleton)
        return await self.load_weights(files.read(weight_shapes(skeleton)), version)

    def submit(self, requests: Sequence[Request], cancelled: Collection[int]) -> None:
        """Start some requests, and end those that nobody awaits any more."""
        for number, prompt_ids, settings in requests:
            params = SamplingParams(**settings)
            group = id(prompt_ids) if params.is_only_turn else None  # A group's samples share one tuple.
            self._requests.start(number, self.engine.generate(prompt_ids, params), group)
        self._requests.cancel(cancelled)

    async def collect(
        self, requests: Sequence[Request] = (), cancelled: Collection[int] = ()
    ) -> dict[int, Generation | Exception]:
        """Submit any requests, wait for some to end, and return their results by number."""
        self.submit(requests, cancelled)
        return _with_experts_by_reference(await self._requests.collect())

    @broadcast
    async def score(self, token_ids: Sequence[int]) -> list[float]:
        """Wake the engine, and return its log-probs of the tokens after the first."""
        await self.engine.wake()
        return await self.engine.score(token_ids)

    async def score_top1(self, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        """The top token, with its log-prob, at each position after the first."""
        return await self.engine.score_top1(token_ids)

    @broadcast
    def dtype(self) -> str:
        """The name of the engine's compute dtype."""
        return dtype_name(self._platform.compute_dtype(self._spec.dtype))

    def acquire_device(self) -> None:
        """Do nothing. The engine wakes its weights in `load_weights`, and its KV cache in `score`."""

    async def release_device(self) -> None:
        """Put a colocated engine to sleep."""
        if self._spec.enable_sleep_mode and hasattr(self, "engine"):
            with suppress(EngineLost):  # It holds nothing, and the next update finds it out.
                await self.engine.sleep()

    def close(self) -> None:
        """End the engine and its processes."""
        if hasattr(self, "engine"):
            self.engine.close()


def _with_experts_by_reference(outcomes: dict[int, Generation | Exception]) -> dict[int, Generation | Exception]:
    """Put the outcomes' routed experts into one array, of which the controller gets only handles."""
    routed = {number: each for number, each in outcomes.items() if isinstance(each, Generation) and each.routed_experts}
    if not routed:
        return outcomes
    records = pack_routed_experts([(each.routed_experts, len(each.token_ids)) for each in routed.values()])
    return outcomes | {
        number: replace(each, routed_experts=record)
        for (number, each), record in zip(routed.items(), records, strict=True)
    }


def _read_safetensors(directory: Path) -> Iterator[tuple[str, Tensor]]:
    for file in sorted(directory.iterdir()):
        with safetensors.safe_open(file, "pt") as opened:
            yield from ((name, opened.get_tensor(name)) for name in opened.keys())  # noqa: SIM118
