"""Settings of the driver's process that save CPU time, if no worker runs in that process."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from verl_like.platforms import glibc_malloc

_OBJECTS_PER_SAMPLE, _MIN_OBJECTS = 250, 1_000_000
_HUGE_PAGE_BYTES = 2**31


@contextmanager
def defer_garbage_collection(num_samples: int) -> Iterator[None]:
    """Collect cycles after the block, or once more objects are new than a step of so many samples needs.

    A step's episodes live until its batch is full. By default the collector would scan them again and again, which
    takes longer than all the driver's other work.
    """
    threshold, *older = gc.get_threshold()
    if not 0 < threshold < _MIN_OBJECTS:  # It is off, or another job of this process has deferred it.
        yield
        return
    gc.set_threshold(min(max(_OBJECTS_PER_SAMPLE * num_samples, _MIN_OBJECTS), 2**31 - 1), *older)
    try:
        yield
    finally:
        gc.set_threshold(threshold, *older)


@contextmanager
def compute_on_one_thread() -> Iterator[None]:
    """Give torch one thread in the block, unless `OMP_NUM_THREADS` says how many.

    The driver's operators are short. After each, every other thread would spin for longer than it had worked.
    """
    num_threads = torch.get_num_threads()
    if num_threads == 1 or os.environ.get("OMP_NUM_THREADS"):
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(num_threads)


@contextmanager
def reuse_freed_memory() -> Iterator[None]:
    """Keep freed memory until the block ends. Or each large per-token column costs more in page faults than in work."""
    glibc_malloc.keep_freed_memory(_HUGE_PAGE_BYTES)
    try:
        yield
    finally:
        glibc_malloc.return_freed_memory()
