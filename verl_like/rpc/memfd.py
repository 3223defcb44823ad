"""Linux's files in memory, which need no room on a disk or in /dev/shm, and end with their last user."""

import ctypes
import os

_MFD_CLOEXEC = 1
# From the C library, since a Python that was built against an old one, as conda's is, has no `os.memfd_create`.
_libc = ctypes.CDLL(None, use_errno=True)
HAS_MEMFD = hasattr(_libc, "memfd_create")


def create_memfd(name: str) -> int:
    """Return the descriptor of a new, empty memfd, which children do not inherit, or raise OSError."""
    if not HAS_MEMFD:
        raise OSError("this system has no memfds")
    if (descriptor := _libc.memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)
