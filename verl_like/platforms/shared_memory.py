"""Regions of host memory that other processes on the same machine can map, and that end with their last user."""

import math
import mmap
import os
import uuid
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from verl_like.rpc.memfd import create_memfd

_NAME_PREFIX = "verl-like-"


class RegionHandle(NamedTuple):
    """What another process needs to map a region. It is good for as long as the region's creator holds the region."""

    path: str
    name: str  # Unique, since on another machine or in another container the path leads to some other file.
    num_bytes: int
    holds_weights: bool  # A trainer's own weights, which stay as they are for a whole weight sync. Or else a bucket.


class SharedRegion(mmap.mmap):
    """One process's mapping of a memfd, which needs no room in /dev/shm and which not even `kill -9` leaves behind.

    A page takes memory only once it is used. Each tensor in the region keeps it alive.
    """

    handle: RegionHandle
    address: int

    def view(self, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return the tensor at a byte offset. It has a storage of its own, so saving it saves no other."""
        if not (numel := math.prod(shape)):
            return torch.empty(tuple(shape), dtype=dtype, device="cpu")
        return torch.frombuffer(self, dtype=dtype, count=numel, offset=offset).view(tuple(shape))


_weight_regions = weakref.WeakSet[SharedRegion]()


def create_region(num_bytes: int, *, holds_weights: bool = False) -> SharedRegion:
    """Create a region of zeros, or raise OSError."""
    name = _NAME_PREFIX + uuid.uuid4().hex
    descriptor = create_memfd(name)
    try:
        os.ftruncate(descriptor, num_bytes)
        handle = RegionHandle(f"/proc/{os.getpid()}/fd/{descriptor}", name, num_bytes, holds_weights)
        region = _map(descriptor, handle, mmap.MAP_SHARED)
    except OSError:
        os.close(descriptor)
        raise
    weakref.finalize(region, os.close, descriptor)
    return region


def open_region(handle: RegionHandle, *, copy_on_write: bool = True) -> SharedRegion:
    """Map another process's region, or raise OSError. By default, this process's writes never reach the others."""
    if can_open_region(handle):
        # Its creator may close it just now, and give the descriptor to another file.
        with suppress(FileNotFoundError), open(handle.path, "rb" if copy_on_write else "r+b", buffering=0) as file:
            if can_open_region(handle._replace(path=f"/proc/self/fd/{file.fileno()}")):
                return _map(file.fileno(), handle, mmap.MAP_PRIVATE if copy_on_write else mmap.MAP_SHARED)
    raise FileNotFoundError(f"{handle.path} is not the shared memory {handle.name}")


def can_open_region(handle: RegionHandle) -> bool:
    """Whether the region's creator is alive, on this machine, and visible from this container."""
    try:
        return os.readlink(handle.path).startswith(f"/memfd:{handle.name}")
    except OSError:
        return False


def _map(descriptor: int, handle: RegionHandle, flags: int) -> SharedRegion:
    region = SharedRegion(descriptor, handle.num_bytes, flags=flags)
    region.handle, region.address = handle, region.view(0, [1], torch.uint8).data_ptr()
    if handle.holds_weights:
        _weight_regions.add(region)
    return region


def locate_weight(tensor: Tensor) -> tuple[RegionHandle, int] | None:
    """Return the region and byte offset of a contiguous tensor that is part of a trainer's shared weights."""
    if tensor.is_cpu and tensor.is_contiguous():
        for region in _weight_regions:
            if 0 <= (offset := tensor.data_ptr() - region.address) < len(region):
                return region.handle, offset
    return None
