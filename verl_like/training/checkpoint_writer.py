"""Asynchronous checkpoint saving: a role's state and exports are written while training goes on."""

import socket
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from verl_like.compat.torch import local_shard, with_local_shard
from verl_like.models.loading import ModelSource
from verl_like.models.lora.adapter import LoraAdapter
from verl_like.models.weights.unloaded import UnloadedWeights
from verl_like.platforms import Platform, host_memory
from verl_like.training.dcp_writer import save_dcp
from verl_like.training.digests import digest_files
from verl_like.training.sharded_export import ShardedExport
from verl_like.training.staging import StagedCopies, StagingBuffers
from verl_like.training.weight_shards import ShardedWeights

# State is staged (copied to the host) only if the host has this many times its size free.
COPY_HEADROOM = 3

_Write = Callable[[], list[Path] | None]  # It returns the files that it has flushed to disk, if any.


@dataclass(frozen=True)
class Outcome:
    """How a rank's background work ended: with a value, or with an error's text."""

    value: Any = None
    error: str | None = None


class CheckpointWriter:
    """Writes one role's checkpoints on one rank. Every rank makes the same calls.

    If the host has room, the tensors are staged there and a background thread writes them. Otherwise they are written
    from where they are, and training waits for the disk. In both cases `finish` reports a failure to write.
    """

    def __init__(self, platform: Platform, source: ModelSource | None = None) -> None:
        """`source` is the language model whose unloaded weights the exports carry over."""
        self._platform = platform
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        self._unloaded = UnloadedWeights(source) if source and self._rank == 0 else None
        self._export: ShardedExport | None = None
        self._copies = StagedCopies()
        self._staging: StagingBuffers | None = None  # Of the save that is being started.
        self._last_staging: StagingBuffers | None = None
        self._process_group: Any = None
        self._executor = ThreadPoolExecutor(1)
        self._writes: list[Future[Any]] = []

    def can_stage(self, num_bytes: int) -> bool:
        """Return whether every host has room for a copy of its ranks' state. Each rank passes its own size."""
        reports: list[Any] = [None] * self._world_size
        dist.all_gather_object(
            reports, (socket.gethostname(), self._count_new_bytes(num_bytes), host_memory.available())
        )
        needed = Counter[str]()
        for hostname, rank_bytes, _ in reports:
            needed[hostname] += rank_bytes
        return all(COPY_HEADROOM * needed[hostname] < available for hostname, _, available in reports)

    def stage(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Start copying a tensor to the host, for one of this save's writes."""
        copy = self._get_staging().copy(tensor, dtype)
        self._copies.add(tensor, copy)
        return copy

    def _count_new_bytes(self, num_bytes: int) -> int:
        return max(num_bytes - self._get_staging().free_bytes, 0)

    def _get_staging(self) -> StagingBuffers:
        if self._staging is None:
            self._staging = self._last_staging = StagingBuffers.acquire(self._platform, self._last_staging)
        return self._staging

    def write_state(self, state: dict[str, Any], directory: Path) -> None:
        """Save nested dicts of tensors and DTensors as a distributed checkpoint, staging them if there is room."""
        is_staged = self.can_stage(_count_local_bytes(state))
        self.write_dcp(self._stage_state(state) if is_staged else state, directory, is_staged=is_staged)

    def _stage_state(self, state: Any) -> Any:
        if isinstance(state, dict):
            return {key: self._stage_state(value) for key, value in state.items()}
        return with_local_shard(state, self.stage(local_shard(state))) if isinstance(state, Tensor) else state

    def write_dcp(self, state: dict[str, Any], directory: Path, *, is_staged: bool, planner: Any = None) -> None:
        """Run `dcp.save` on `state`: in the background if it is a staged copy, and before returning if it is not."""
        write = partial(save_dcp, state, directory, planner, self._get_process_group())
        if is_staged:
            self._write_in_background(write)
        else:
            self._write_blocking(write)

    def _get_process_group(self) -> Any:
        if self._process_group is None:  # A separate group, since its collectives interleave with training's.
            self._process_group = dist.new_group(backend="gloo", timeout=timedelta(days=1))
        return self._process_group

    def write_export(self, skeleton: Any, weights: ShardedWeights, dtype: torch.dtype, directory: Path) -> None:
        """Save sharded weights as a Hugging Face model. `skeleton` and `dtype` are the same in every call.

        Shards that this save has not staged yet are staged if there is room. They are then gathered in the background.
        """
        self._export = self._export or ShardedExport(skeleton, dtype, self._unloaded)
        write = partial(self._export.write, directory=directory, group=self._get_process_group())
        pairs = [(shard, self._copies.find(shard.tensor)) for shard in weights.shards]
        if self.can_stage(sum(shard.tensor.numel() * shard.dtype.itemsize for shard, copy in pairs if copy is None)):
            staged = [
                replace(shard, tensor=self.stage(shard.tensor, shard.dtype) if copy is None else copy)
                for shard, copy in pairs
            ]
            self._write_in_background(partial(write, replace(weights, shards=staged)))
        else:
            self._write_blocking(partial(write, weights))

    def write_adapter(self, adapter: LoraAdapter, staged: Mapping[str, Tensor], directory: Path) -> None:
        """Save a LoRA adapter's staged weights in PEFT's format. Only rank 0 writes."""
        if self._rank == 0:
            self._write_in_background(partial(adapter.write, staged, directory))

    def _write_in_background(self, write: _Write) -> None:
        self._get_staging().wait()
        self._writes.append(self._executor.submit(write))

    def _write_blocking(self, write: _Write) -> None:
        self._get_staging().wait()
        self._executor.submit(lambda: None).result()  # An earlier write may still be using the process group.
        written = Future[Any]()
        self._writes.append(written)
        try:
            written.set_result(write())
        except (Exception, dcp.CheckpointException) as error:
            written.set_exception(error)

    def finish(self, *, with_digests: bool) -> Future[Outcome]:
        """Return a future that is done when all writes started so far are.

        Its value is the `FileDigests` of this rank's state and weight files, which is empty unless `with_digests`.
        """
        writes, self._writes = self._writes, []

        def collect() -> Any:
            files = [file for write in writes for file in write.result() or ()]
            return digest_files(files if with_digests else [], self._world_size)

        finished = self._submit(collect)
        self._copies = StagedCopies()
        if self._staging:
            self._staging.release_after(finished)
            self._staging = None
        return finished

    def map_share(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Future[Outcome]:
        """Apply `function` in the background to this rank's run of `items`. Any thread may call this."""
        own = [item for index, item in enumerate(items) if index * self._world_size // len(items) == self._rank]
        return self._submit(lambda: list(map(function, own)))

    def _submit(self, work: Callable[[], Any]) -> Future[Outcome]:
        def run() -> Outcome:
            try:
                return Outcome(work())
            except (Exception, dcp.CheckpointException) as error:
                return Outcome(error=self._describe(error))

        return self._executor.submit(run)

    def _describe(self, error: BaseException) -> str:
        rank = self._rank
        if isinstance(error, dcp.CheckpointException):  # Every rank gets it, whichever failed.
            rank, (error, _) = next(iter(error.failures.items()))
        cause = (str(error).strip() or type(error).__name__).splitlines()[-1][:200]
        return f"{cause}, on rank {rank}" if self._world_size > 1 else cause

    def close(self) -> None:
        """Release the thread, the staging buffers and the process group, without waiting for writes."""
        self._executor.shutdown(wait=False)
        self._staging = self._last_staging = None
        if self._process_group is not None and dist.is_initialized():
            dist.destroy_process_group(self._process_group)
        self._process_group = None


def _count_local_bytes(state: Any) -> int:
    if isinstance(state, dict):
        return sum(map(_count_local_bytes, state.values()))
    return local_shard(state).nbytes if isinstance(state, Tensor) else 0
