"""Writing a role's checkpoint while training goes on."""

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
from torch.utils._pytree import tree_leaves, tree_map_only

from verl_like.models.lora.adapter import Adapter
from verl_like.models.weights.files import export, for_export
from verl_like.platforms import host_memory
from verl_like.training.offload import local, with_local

# A copy is made only if the host has this many times its size free.
SPARE_FACTOR = 3
STATE_FILE_BYTES = 2**30


class _BoundedWriter(dcp.FileSystemWriter):
    """Writes files of a bounded size. Torch keeps a host copy of each tensor until its file is closed."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, per_thread_copy_ahead=0)  # Copying ahead would pin memory, and keep it.

    def write_data(self, plan: Any, planner: Any) -> Any:
        files: list[list[Any]] = [[]]
        size = 0
        for item in plan.items:
            own = math.prod(data.chunk.sizes) * data.properties.dtype.itemsize if (data := item.tensor_data) else 0
            if files[-1] and size + own > STATE_FILE_BYTES:
                files.append([])
                size = 0
            files[-1].append(item)
            size += own
        results = []
        for number, items in enumerate(files):
            place = replace(plan.storage_data, prefix=plan.storage_data.prefix + (f"{number}_" if number else ""))
            results += super().write_data(replace(plan, items=items, storage_data=place), planner).wait()
        (written := torch.futures.Future[Any]()).set_result(results)
        return written


class Saver:
    """One for each role. A copy is made only if the host has room for it; otherwise training waits for the disk."""

    def __init__(self, parameters: int) -> None:
        self._parameters = parameters
        self._group: Any = None
        self._thread = ThreadPoolExecutor(1)
        self._writes: list[Future[Any]] = []

    def can_copy(self, size: int) -> bool:
        """Whether every host has room for a copy of what its ranks hold. Every rank asks, with its own bytes."""
        ranks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, (socket.gethostname(), size, host_memory.available()))
        needed = Counter[str]()
        for host, own, _ in ranks:
            needed[host] += own
        return all(SPARE_FACTOR * needed[host] < available for host, _, available in ranks)

    def write_state(self, state: dict[str, Any], directory: Path) -> None:
        size = sum(local(leaf).nbytes for leaf in tree_leaves(state) if isinstance(leaf, Tensor))
        if is_copy := self.can_copy(size):
            state = tree_map_only(Tensor, lambda each: with_local(each, local(each).to("cpu", copy=True)), state)
        self.write_as_it_is(state, directory, is_copy)

    def write_as_it_is(self, state: dict[str, Any], directory: Path, is_copy: bool, planner: Any = None) -> None:
        if self._group is None:  # Its own, since its messages interleave with training's.
            self._group = dist.new_group(backend="gloo", timeout=timedelta(days=1))
        write = partial(
            dcp.save, state, storage_writer=_BoundedWriter(directory), planner=planner, process_group=self._group
        )
        if is_copy:
            self._writes.append(self._thread.submit(write))
        else:
            self._now(write)

    def write_export(
        self, skeleton: Any, weights: Iterator[tuple[str, Tensor]], dtype: torch.dtype, directory: Path
    ) -> None:
        if dist.get_rank() == 0:
            tensors = for_export(skeleton, weights, dtype)
            if SPARE_FACTOR * self._parameters * dtype.itemsize < host_memory.available():
                self._writes.append(self._thread.submit(export, skeleton, list(tensors), dtype, directory))
            else:
                self._now(lambda: export(skeleton, tensors, dtype, directory))
        deque(weights, maxlen=0)  # Every rank takes part in gathering them, to the end.

    def write_adapter(self, adapter: Adapter, weights: Iterator[tuple[str, Tensor]], directory: Path) -> None:
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in weights}
        if dist.get_rank() == 0:
            self._writes.append(self._thread.submit(adapter.write, copies, directory))

    def _now(self, write: Callable[[], Any]) -> None:
        self._thread.submit(int).result()  # An earlier write may still be using the process group.
        self._writes.append(done := Future[Any]())
        try:
            done.set_result(write())
        except (Exception, dcp.CheckpointException) as error:
            done.set_exception(error)

    def finish(self) -> Future[str | None]:
        """Done when all that was started is written, with what went wrong, if anything did."""
        writes, self._writes = self._writes, []

        def wait() -> str | None:
            errors = [error for write in writes if (error := write.exception())]
            return _cause(errors[0]) if errors else None

        return self._thread.submit(wait)

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._group = None


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return (str(error).strip() or type(error).__name__).splitlines()[-1][:200]
