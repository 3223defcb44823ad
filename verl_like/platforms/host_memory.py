"""Host memory: how much of it this process may use, and buffers that can be pinned or shared."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from verl_like.rpc.memfd import HAS_MEMFD, create_memfd

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which cgroup v2 leaves empty: the files of the limit and the usage, and the prefix in memory.stat.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def total() -> int:
    """Return the machine's memory in bytes, or the limit of this process's container or Slurm job if that is lower."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _read_cgroup_limits())])


def available() -> int:
    """Return the bytes that can still be allocated within `total`."""
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _read_cgroup_limits())])


def _read_cgroup_limits() -> Iterator[tuple[int, int]]:
    """Yield the limit and usage of each cgroup that this process is in or under. The page cache counts as free."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, prefix = _CGROUP_FILES[controller]
        cgroup = Path(path.lstrip("/"))
        for directory in (_CGROUP_ROOT / controller / ancestor for ancestor in (cgroup, *cgroup.parents)):
            with suppress(OSError, ValueError):  # The cgroup is not mounted here, or its limit is "max".
                limit = int((directory / limit_file).read_text())
                yield limit, _read_usage(directory, usage_file, prefix)


def _read_usage(cgroup: Path, file: str, prefix: str) -> int:
    """Return a cgroup's used bytes without the page cache, or 0 in a sandbox that shows only the limit."""
    used = 0
    with suppress(OSError):
        used = int((cgroup / file).read_text())
        stat = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
        used -= sum(int(stat.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
    return used


def page_aligned_region(num_bytes: int) -> mmap.mmap:
    """Allocate memory that shares no page with any other allocation, so that it can be pinned by itself."""
    return mmap.mmap(-1, max(num_bytes, 1), flags=mmap.MAP_PRIVATE)


def create_shared_buffer(num_bytes: int) -> tuple[Tensor, tuple[str, int]]:
    """Allocate a uint8 buffer. Returns it and the handle by which another process on this machine opens it."""
    # A memfd needs no room in /dev/shm, which is small in containers, and cannot be left behind.
    if HAS_MEMFD:
        file: Any = os.fdopen(create_memfd("weights"))
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
    else:
        file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        path = file.name
    buffer = open_shared_buffer((path, num_bytes))
    weakref.finalize(buffer, file.close)
    return buffer, (path, num_bytes)


def open_shared_buffer(handle: tuple[str, int]) -> Tensor:
    """Map the buffer of a `create_shared_buffer` into this process."""
    path, num_bytes = handle
    return torch.from_file(path, shared=True, size=num_bytes, dtype=torch.uint8, device="cpu")
