"""Settings of the driver's process that save CPU time in a step, if no worker runs in that process."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_NEW_OBJECTS_PER_COLLECTION = 1_000_000


@contextmanager
def defer_garbage_collection() -> Iterator[None]:
    """Collect cycles after the block, or once a great many objects are new.

    A step's episodes live until its batch is full. By default the collector would scan them again and again, which
    takes longer than all the driver's other work.
    """
    threshold, *older = gc.get_threshold()
    if not 0 < threshold < _NEW_OBJECTS_PER_COLLECTION:  # It is off, or another job of this process has deferred it.
        yield
        return
    gc.set_threshold(_NEW_OBJECTS_PER_COLLECTION, *older)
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
