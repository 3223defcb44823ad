"""Device memory that waits on the host while it is not needed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from verl_like.platforms import Platform, host_memory
from verl_like.platforms.attention import round_up

_ALIGNMENT = 64


class Offload:
    """Tensors that move between the device and one pinned region of the host, which is allocated once.

    It empties and refills their storage, so a backend's own views of them stay valid. `tensors` is called at each
    move, since FSDP replaces some storages at its first pass. Without `keep_content` they come back as zeros.
    """

    def __init__(self, platform: Platform, tensors: Callable[[], Iterable[Tensor]], keep_content: bool = True) -> None:
        self._platform, self._tensors, self._keeps = platform, tensors, keep_content
        self._sizes: list[int] = []
        self._buffers: list[torch.UntypedStorage] = []
        self._emptied: dict[torch.UntypedStorage, int] = {}  # With its place among the sizes and buffers.

    def to_host(self) -> None:
        if self._emptied:
            return
        distinct = dict.fromkeys(local(tensor).untyped_storage() for tensor in self._tensors())
        storages = [storage for storage in distinct if storage.nbytes()]
        if (sizes := [storage.nbytes() for storage in storages]) != self._sizes:
            self._buffers.clear()  # Before the new ones are allocated.
            self._sizes, self._buffers = sizes, _pinned_buffers(self._platform, sizes) if self._keeps else []
        for number, storage in enumerate(storages):
            if self._keeps:
                self._buffers[number].copy_(storage)
            storage.resize_(0)
            self._emptied[storage] = number

    def to_device(self) -> None:
        for storage, number in list(self._emptied.items()):
            storage.resize_(self._sizes[number])
            if self._keeps:
                storage.copy_(self._buffers[number])
            else:
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).zero_()
            del self._emptied[storage]

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Afterwards they are where they were before."""
        was_on_host = bool(self._emptied)
        self.to_device()
        try:
            yield
        finally:
            if was_on_host:
                self.to_host()

    def content_of(self, tensor: Tensor) -> Tensor:
        """A tensor where its numbers now are, to read or to fill: itself, or a view of its copy on the host."""
        shard = local(tensor)
        if (number := self._emptied.get(shard.untyped_storage())) is None:
            return tensor
        view: Any = torch.empty(0, dtype=shard.dtype, device="cpu")
        return with_local(tensor, view.set_(self._buffers[number], shard.storage_offset(), shard.shape, shard.stride()))


def _pinned_buffers(platform: Platform, sizes: list[int]) -> list[torch.UntypedStorage]:
    *starts, total = accumulate((round_up(size, _ALIGNMENT) for size in sizes), initial=0)
    platform.pin(region := host_memory.page_aligned_region(total))
    return [
        torch.frombuffer(region, dtype=torch.uint8, count=size, offset=start).untyped_storage()
        for start, size in zip(starts, sizes, strict=True)
    ]


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or a plain tensor, outside autograd."""
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def with_local(tensor: Tensor, shard: Tensor) -> Tensor:
    """The inverse of `local`. Unlike `DTensor.from_local`, it leaves a shard on the host where it is."""
    return DTensor(shard, tensor._spec, requires_grad=False) if isinstance(tensor, DTensor) else shard
