"""Staging: copying a checkpoint's tensors from the device to the host, where a thread then writes them."""

import mmap
from bisect import bisect, insort
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from verl_like.platforms import Platform, host_memory
from verl_like.platforms.attention import round_up

_ALIGNMENT = 64
# A new region is at least this fraction of all earlier ones. So they stay few, and little of the last is unused.
_GROWTH = 1 / 8


@dataclass
class _Region:
    memory: mmap.mmap
    used_bytes: int = 0

    @property
    def free_bytes(self) -> int:
        return len(self.memory) - self.used_bytes


class StagingBuffers:
    """Pinned host memory that one save after another copies into, since pinning takes longer than the copy."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._regions: list[_Region] = []
        self._has_queued_copies = False
        self._writes: Future[Any] | None = None  # None while a save is still copying.

    @staticmethod
    def acquire(platform: Platform, preferred: "StagingBuffers | None") -> "StagingBuffers":
        """Take empty buffers for a save: idle ones of this process if there are any, `preferred` first.

        Roles share them, or each of many LoRA runs would keep a whole model pinned. They last while a role holds them.
        """
        for buffers in filter(None, (preferred, *_ALL_BUFFERS)):
            if buffers.claim_if_idle():
                return buffers
        _ALL_BUFFERS.add(buffers := StagingBuffers(platform))
        return buffers

    def claim_if_idle(self) -> bool:
        """Empty the buffers for a new save, if no save is using them. Returns whether it did."""
        if not (self._writes and self._writes.done()):
            return False
        self._writes = None
        for region in self._regions:
            region.used_bytes = 0
        return True

    def release_after(self, writes: Future[Any]) -> None:
        """Let a later save overwrite the copies once these writes have ended."""
        self._writes = writes

    @property
    def free_bytes(self) -> int:
        """The bytes that are already allocated and hold no copy."""
        return sum(region.free_bytes for region in self._regions)

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Start a contiguous copy of a tensor on the host. It may be read after `wait`."""
        tensor, dtype = tensor.detach(), dtype or tensor.dtype
        if tensor.is_cpu or not tensor.numel():
            return tensor.to("cpu", dtype, memory_format=torch.contiguous_format, copy=True)
        self._has_queued_copies = True
        return self._allocate(tensor.numel(), dtype).view(tensor.shape).copy_(tensor, non_blocking=True)

    def wait(self) -> None:
        """Wait until every copy has arrived."""
        if self._has_queued_copies:
            self._platform.synchronize()
            self._has_queued_copies = False

    def _allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        num_bytes = round_up(numel * dtype.itemsize, _ALIGNMENT)
        region = next((each for each in self._regions if each.free_bytes >= num_bytes), None)
        if region is None:
            total_bytes = sum(len(each.memory) for each in self._regions)
            region = _Region(host_memory.page_aligned_region(max(num_bytes, int(_GROWTH * total_bytes))))
            self._platform.pin_host_memory(region.memory)
            self._regions.append(region)
        offset = region.used_bytes
        region.used_bytes += num_bytes
        return torch.frombuffer(region.memory, dtype=dtype, count=numel, offset=offset)


class StagedCopies:
    """The copies that one save has staged so far, so that its export need not copy the same weights again."""

    def __init__(self) -> None:
        self._addresses: list[int] = []  # Sorted.
        self._pairs: dict[int, tuple[Tensor, Tensor]] = {}  # The source is held, so that its address is not reused.

    def add(self, source: Tensor, copy: Tensor) -> None:
        """Record a copy, if it has the same bytes as its source."""
        if source.numel() and source.is_contiguous() and source.dtype == copy.dtype:
            insort(self._addresses, source.data_ptr())
            self._pairs[source.data_ptr()] = source, copy

    def find(self, tensor: Tensor) -> Tensor | None:
        """Return the copy of a tensor that was staged, whole or as a contiguous part of another."""
        position = bisect(self._addresses, tensor.data_ptr())
        if not (position and tensor.is_contiguous()):
            return None
        source, copy = self._pairs[self._addresses[position - 1]]
        start = (tensor.data_ptr() - source.data_ptr()) // source.itemsize
        if (source.device, source.dtype) != (tensor.device, tensor.dtype) or start + tensor.numel() > source.numel():
            return None
        return copy.view(-1)[start : start + tensor.numel()].view(tensor.shape)


_ALL_BUFFERS = WeakSet[StagingBuffers]()
