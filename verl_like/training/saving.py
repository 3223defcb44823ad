"""Writing a role's checkpoint while training goes on."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from verl_like.models.adapters import Adapter
from verl_like.models.weight_files import export, for_export


class Saver:
    """One for each role. A copy is made only if the host has room for it; otherwise training waits for the disk."""

    def __init__(self, parameters: int, ranks: int) -> None:
        self._parameters, self._ranks = parameters, ranks
        self._group: Any = None
        self._thread = ThreadPoolExecutor(1)
        self._writes: list[Future[Any]] = []

    def can_copy_state(self) -> bool:
        """Weights and two moments, for each of up to 16 ranks on this host."""
        return _has_room(12 * self._parameters * min(self._ranks, 16) / self._ranks)

    def write_state(self, state: dict[str, Any], directory: Path) -> None:
        if self.can_copy_state():
            self._writes.append(dcp.async_save(state, **self._options(directory)))  # type: ignore[arg-type]
        else:
            self.write_as_it_is(state, directory, is_copy=False)

    def write_as_it_is(self, state: dict[str, Any], directory: Path, is_copy: bool, planner: Any = None) -> None:
        write = partial(dcp.save, state, planner=planner, **self._options(directory))
        if is_copy:
            self._writes.append(self._thread.submit(write))
        else:
            self._now(write)

    def _options(self, directory: Path) -> dict[str, Any]:
        if self._group is None:  # Its own, since its messages interleave with training's.
            self._group = dist.new_group(backend="gloo", timeout=timedelta(days=1))
        return {"checkpoint_id": directory, "process_group": self._group}

    def write_export(
        self, skeleton: Any, weights: Iterator[tuple[str, Tensor]], dtype: torch.dtype, directory: Path
    ) -> None:
        if dist.get_rank() == 0:
            tensors = for_export(skeleton, weights, dtype)
            if _has_room(self._parameters * dtype.itemsize):
                self._writes.append(self._thread.submit(export, skeleton, list(tensors), dtype, directory))
            else:
                self._now(lambda: export(skeleton, tensors, dtype, directory))
        deque(weights, maxlen=0)  # Every rank takes part in gathering them, to the end.

    def write_adapter(self, adapter: Adapter, weights: Iterator[tuple[str, Tensor]], directory: Path) -> None:
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in weights}
        if dist.get_rank() == 0:
            self._writes.append(self._thread.submit(adapter.write, copies, directory))

    def _now(self, write: Callable[[], Any]) -> None:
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


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return (str(error).strip() or type(error).__name__).splitlines()[-1][:200]


def _has_room(size: float) -> bool:
    return 3 * size < psutil.virtual_memory().available
