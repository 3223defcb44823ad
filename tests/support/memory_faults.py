"""Running out of memory at a chosen allocation of a pass, on a chosen rank."""

import os

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from verl_like.cluster import broadcast
from verl_like.training.fsdp import engine as fsdp_engine


class _FailingAllocator(TorchDispatchMode):
    """Counts the operators that allocate their result, those inside FSDP and Megatron too, and fails one of them."""

    def __init__(self, failing):
        super().__init__()
        self.failing, self.count = failing, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "aten" and not (operator.is_view or operator._schema.is_mutable):
            self.count += 1
            if self.count == self.failing:
                raise torch.OutOfMemoryError(f"out of memory in {operator}")
        return operator(*args, **(kwargs or {}))


class MemoryFaults:
    """A worker that makes a colocated role's next pass run out of memory. Roles built after it reshard each layer."""

    def __init__(self, platform, reshards=False):
        self._can_stay_unsharded = fsdp_engine.can_stay_unsharded
        if reshards:
            fsdp_engine.can_stay_unsharded = lambda *_: False

    @broadcast
    def arm(self, worker, allocations, method="forward_backward"):
        """`allocations` has the number of the one that fails, by rank. With 0, they are only counted."""
        if dist.get_rank() not in allocations:
            return
        self._allocator = _FailingAllocator(allocations[dist.get_rank()])

        def run_once(*arguments):
            delattr(worker.engine, method)
            with self._allocator:
                return getattr(worker.engine, method)(*arguments)

        setattr(worker.engine, method, run_once)

    @broadcast
    def count(self):
        return self._allocator.count

    @broadcast
    def pid(self):
        return os.getpid()

    def close(self):
        fsdp_engine.can_stay_unsharded = self._can_stay_unsharded
