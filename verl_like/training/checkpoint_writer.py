"""Asynchronous checkpoint saving: a role's state and exports are written while training goes on."""

import math
import socket
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from verl_like.compat.torch import extend_dcp_file_prefix, local_shard, with_local_shard
from verl_like.models.loading import ModelSource
from verl_like.models.lora.adapter import LoraAdapter
from verl_like.models.weights.unloaded import UnloadedWeights
from verl_like.models.weights.writer import copy_for_export, write_hf_model
from verl_like.platforms import Platform, host_memory
from verl_like.training.staging import StagingBuffers

# State is staged (copied to the host) only if the host has this many times its size free.
COPY_HEADROOM = 3
MAX_STATE_FILE_BYTES = 2**30


class _BoundedFileWriter(dcp.FileSystemWriter):
    """Writes files of a bounded size, because torch keeps a host copy of each tensor until its file is closed."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, per_thread_copy_ahead=0)  # Copying ahead would pin memory, and keep it.

    def write_data(self, plan: Any, planner: Any) -> Any:
        results = []
        for index, items in enumerate(_split_into_files(plan.items)):
            file_plan = extend_dcp_file_prefix(replace(plan, items=items), f"{index}_" if index else "")
            results += super().write_data(file_plan, planner).wait()
        written = torch.futures.Future[Any]()
        written.set_result(results)
        return written


def _split_into_files(write_items: list[Any]) -> list[list[Any]]:
    files: list[list[Any]] = [[]]
    file_bytes = 0
    for item in write_items:
        data = item.tensor_data
        item_bytes = math.prod(data.chunk.sizes) * data.properties.dtype.itemsize if data else 0
        if files[-1] and file_bytes + item_bytes > MAX_STATE_FILE_BYTES:
            files.append([])
            file_bytes = 0
        files[-1].append(item)
        file_bytes += item_bytes
    return files


class CheckpointWriter:
    """Writes one role's checkpoints on one rank. Every rank makes the same calls.

    If the host has room, the tensors are staged there and a background thread writes them. Otherwise they are written
    from where they are, and training waits for the disk. In both cases `finish` reports a failure to write.
    """

    def __init__(self, num_parameters: int, platform: Platform, source: ModelSource | None = None) -> None:
        """`source` is the language model whose unloaded weights the exports carry over."""
        self._num_parameters, self._platform = num_parameters, platform
        self._unloaded = UnloadedWeights(source) if source and dist.get_rank() == 0 else None
        self._staging: StagingBuffers | None = None  # Of the save that is being started.
        self._last_staging: StagingBuffers | None = None
        self._process_group: Any = None
        self._executor = ThreadPoolExecutor(1)
        self._writes: list[Future[Any]] = []

    def can_stage(self, num_bytes: int) -> bool:
        """Return whether every host has room for a copy of its ranks' state. Each rank passes its own size."""
        reports: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(
            reports, (socket.gethostname(), self._count_new_bytes(num_bytes), host_memory.available())
        )
        needed = Counter[str]()
        for hostname, rank_bytes, _ in reports:
            needed[hostname] += rank_bytes
        return all(COPY_HEADROOM * needed[hostname] < available for hostname, _, available in reports)

    def stage(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Start copying a tensor to the host, for one of this save's writes."""
        return self._get_staging().copy(tensor, dtype)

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
        if self._process_group is None:  # A separate group, since its collectives interleave with training's.
            self._process_group = dist.new_group(backend="gloo", timeout=timedelta(days=1))
        storage = _BoundedFileWriter(directory)
        write = partial(dcp.save, state, storage_writer=storage, planner=planner, process_group=self._process_group)
        if is_staged:
            self._write_in_background(write)
        else:
            self._write_blocking(write)

    def write_export(
        self, skeleton: Any, weights: Iterator[tuple[str, Tensor]], dtype: torch.dtype, directory: Path
    ) -> None:
        """Save a stream of full weights as a Hugging Face model. Only rank 0 writes."""
        if dist.get_rank() == 0:
            write = partial(write_hf_model, skeleton, dtype=dtype, directory=directory, unloaded=self._unloaded)
            if COPY_HEADROOM * self._count_new_bytes(self._num_parameters * dtype.itemsize) < host_memory.available():
                self._write_in_background(partial(write, list(copy_for_export(skeleton, weights, dtype, self.stage))))
            else:
                self._write_blocking(partial(write, copy_for_export(skeleton, weights, dtype)))
        deque(weights, maxlen=0)  # The stream runs collectives, so every rank must exhaust it.

    def write_adapter(self, adapter: LoraAdapter, weights: Iterator[tuple[str, Tensor]], directory: Path) -> None:
        """Save a LoRA adapter in PEFT's format. Only rank 0 writes."""
        if dist.get_rank() == 0:
            staged = {name: self.stage(tensor) for name, tensor in weights}
            self._write_in_background(partial(adapter.write, staged, directory))
        deque(weights, maxlen=0)

    def _write_in_background(self, write: Callable[[], Any]) -> None:
        self._get_staging().wait()
        self._writes.append(self._executor.submit(write))

    def _write_blocking(self, write: Callable[[], Any]) -> None:
        self._executor.submit(lambda: None).result()  # An earlier write may still be using the process group.
        outcome = Future[Any]()
        self._writes.append(outcome)
        try:
            outcome.set_result(write())
        except (Exception, dcp.CheckpointException) as error:
            outcome.set_exception(error)

    def finish(self) -> Future[str | None]:
        """Return a future that is done when all writes started so far are. It holds the first error's text, or None."""
        writes, self._writes = self._writes, []

        def wait() -> str | None:
            errors = [error for write in writes if (error := write.exception())]
            return _summarize_error(errors[0]) if errors else None

        finished = self._executor.submit(wait)
        if self._staging:
            self._staging.release_after(finished)
            self._staging = None
        return finished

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


def _summarize_error(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return (str(error).strip() or type(error).__name__).splitlines()[-1][:200]
