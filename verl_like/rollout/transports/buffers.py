"""The buffers that a transport reuses for its buckets."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from verl_like.platforms.shared_memory import RegionHandle, create_region


@dataclass
class Slot:
    """A uint8 buffer, and how to wait until its bucket has been sent or read."""

    buffer: Tensor
    handle: RegionHandle | None = None  # If it is in shared memory.
    wait_until_free: Callable[[], object] = lambda: None


class BufferRing:
    """A few buffers that are used in turn, on a device or, with None, in shared memory. Each grows when it must."""

    def __init__(self, num_buffers: int, device: torch.device | None) -> None:
        self._num_buffers, self._device = num_buffers, device
        self._slots: deque[Slot] = deque()

    @property
    def latest(self) -> Slot:
        """What `take` last returned."""
        return self._slots[-1]

    def take(self, num_bytes: int) -> Slot:
        """Wait for the oldest buffer, and return it."""
        if len(self._slots) == self._num_buffers:
            self._slots[0].wait_until_free()
            if len(self._slots[0].buffer) >= num_bytes:
                oldest = self._slots.popleft()
                self._slots.append(Slot(oldest.buffer, oldest.handle))
                return self.latest
            self._slots.popleft()  # Freed before the larger one is allocated.
        if self._device is None:
            region = create_region(num_bytes)
            self._slots.append(Slot(region.view(0, [num_bytes], torch.uint8), region.handle))
        else:
            self._slots.append(Slot(torch.empty(num_bytes, dtype=torch.uint8, device=self._device)))
        return self.latest

    def release(self) -> None:
        """Wait for every buffer, and free them. Shared ones are kept, since fresh pages cost more than a copy."""
        for slot in self._slots:
            slot.wait_until_free()
        kept = (Slot(slot.buffer, slot.handle) for slot in self._slots if slot.handle)
        self._slots = deque(kept)
