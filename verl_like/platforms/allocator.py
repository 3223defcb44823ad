"""The expandable segments of torch's caching allocator, switched while it runs."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # The first that is set counts.
_EXPANDABLE = re.compile(r"\s*expandable_segments\s*:\s*(\w+)\s*,?")
_last_applied = ""


def settings() -> str:
    """As in PYTORCH_ALLOC_CONF. Torch 2.11 has no way to read them back."""
    live = getattr(torch._C, "_accelerator_getAllocatorSettings", lambda: _last_applied)()
    return live or next(filter(None, map(os.environ.get, VARIABLES)), "")


def expandable_segments() -> bool | None:
    """Whether they are on, or None if nobody has said."""
    found = _EXPANDABLE.search(settings())
    return found[1] == "True" if found else None


def set_expandable_segments(enabled: bool) -> None:
    """The other settings are given again, since torch resets those that a call leaves out."""
    global _last_applied
    others = _EXPANDABLE.sub("", settings()).strip(" ,")
    _last_applied = f"{others},expandable_segments:{enabled}".removeprefix(",")
    torch._C._accelerator_setAllocatorSettings(_last_applied)


@contextmanager
def fixed_segments() -> Iterator[None]:
    """Allocate what CUDA IPC will share. Sharing an expandable segment takes ptrace rights, which containers lack."""
    if not expandable_segments():
        yield
        return
    set_expandable_segments(False)
    try:
        yield
    finally:
        set_expandable_segments(True)
