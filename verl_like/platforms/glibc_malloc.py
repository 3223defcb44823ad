"""Tuning glibc's allocator for a process whose tensors come and go. With any other C library, nothing happens."""

import ctypes
import mmap

# The parameters of `mallopt`.
_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
# glibc's defaults. Once `mallopt` has been called its two thresholds no longer adapt, so these are their upper limits.
_DEFAULTS = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26, _M_MXFAST: 128}


def keep_freed_memory(expected_bytes: int) -> None:
    """Make glibc keep freed memory in its heap, with huge pages on the first `expected_bytes`.

    By default it hands large blocks back to the OS, which then zeroes them again, page by page, at their next use.
    """
    if not (libc := _load_glibc()):
        return
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    # Stretch the heap once and ask for huge pages on it. These are addresses only, until a tensor uses them.
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(expected_bytes)):
        first_page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(first_page, ctypes.c_size_t(expected_bytes), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


def use_one_heap() -> None:
    """Make all threads share one heap, in which even the smallest freed blocks merge with their neighbours."""
    if libc := _load_glibc():
        libc.mallopt(_M_ARENA_MAX, 1)
        libc.mallopt(_M_MXFAST, 0)


def return_freed_memory() -> None:
    """Hand the freed memory back to the OS, and have glibc do so again from now on."""
    if libc := _load_glibc():
        for option, value in _DEFAULTS.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)


def _load_glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None)
    return libc if hasattr(libc, "gnu_get_libc_version") else None
