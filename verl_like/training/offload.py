"""Offloading of parameters, gradients and optimizer state to pinned host memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from verl_like.compat.torch import local_shard, with_local_shard
from verl_like.platforms import Platform, host_memory
from verl_like.platforms.attention import round_up

_ALIGNMENT = 64


class Offload:
    """A group of tensors that move together between the device and one pinned host region, which is allocated once.

    Their storages are resized to zero and refilled in place, so a backend's own views of them stay valid. `get_tensors`
    is called at each move, since FSDP replaces some storages at its first forward pass. Without `keep_content`, nothing
    is copied and the tensors come back as zeros.
    """

    def __init__(
        self, platform: Platform, get_tensors: Callable[[], Iterable[Tensor]], keep_content: bool = True
    ) -> None:
        self._platform = platform
        self._get_tensors = get_tensors
        self._keep_content = keep_content
        self._sizes: list[int] = []
        self._host_buffers: list[torch.UntypedStorage] = []
        self._offloaded: dict[torch.UntypedStorage, int] = {}  # Each emptied storage's index in the two lists above.

    def to_host(self, wait: bool = True) -> None:
        """Offload the tensors and free their device memory, unless they are offloaded already.

        The copies are queued, and waited for together. Without `wait`, the caller must synchronize the device.
        """
        if self._offloaded:
            return
        distinct = dict.fromkeys(local_shard(tensor).untyped_storage() for tensor in self._get_tensors())
        storages = [storage for storage in distinct if storage.nbytes()]
        if (sizes := [storage.nbytes() for storage in storages]) != self._sizes:
            if self._host_buffers:  # Free the old region, once no copy reads it, before the new one is allocated.
                self._platform.synchronize()
                self._host_buffers.clear()
            if self._keep_content:
                self._host_buffers = _allocate_pinned_buffers(self._platform, sizes)
            self._sizes = sizes
        for index, storage in enumerate(storages):
            if self._keep_content:
                self._host_buffers[index].copy_(storage, non_blocking=True)
            storage.resize_(0)  # Whatever gets this memory next is queued behind the copy.
            self._offloaded[storage] = index
        if wait and self._keep_content:
            self._platform.synchronize()

    def to_device(self) -> None:
        """Reload whichever of the tensors are offloaded. Nothing waits: later work is queued behind the copies."""
        for storage, index in list(self._offloaded.items()):
            storage.resize_(self._sizes[index])
            if self._keep_content:
                storage.copy_(self._host_buffers[index], non_blocking=True)
            else:
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).zero_()
            del self._offloaded[storage]

    @contextmanager
    def on_device(self, wait: bool = True) -> Iterator[None]:
        """Keep the tensors on the device during the block, and then put them back, with `to_host`'s `wait`."""
        was_offloaded = bool(self._offloaded)
        self.to_device()
        try:
            yield
        finally:
            if was_offloaded:
                self.to_host(wait)

    def current_view(self, tensor: Tensor) -> Tensor:
        """Return `tensor`, or a view of its host copy while it is offloaded. Either can be read or filled in place."""
        shard = local_shard(tensor)
        if (index := self._offloaded.get(shard.untyped_storage())) is None:
            return tensor
        view: Any = torch.empty(0, dtype=shard.dtype, device="cpu")
        view.set_(self._host_buffers[index], shard.storage_offset(), shard.shape, shard.stride())
        return with_local_shard(tensor, view)


def _allocate_pinned_buffers(platform: Platform, sizes: list[int]) -> list[torch.UntypedStorage]:
    *offsets, total = accumulate((round_up(size, _ALIGNMENT) for size in sizes), initial=0)
    region = host_memory.page_aligned_region(total)
    platform.pin_host_memory(region)
    return [
        torch.frombuffer(region, dtype=torch.uint8, count=size, offset=offset).untyped_storage()
        for offset, size in zip(offsets, sizes, strict=True)
    ]
