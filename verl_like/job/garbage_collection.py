"""Keeping Python's cycle collector from running all through a step."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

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
