"""Counts the bytes that torch allocates."""

from weakref import WeakSet

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from verl_like.cluster import broadcast
from verl_like.training import checkpoint_writer, dcp_writer


def _storages(tree):
    tensors = (getattr(leaf, "_local_tensor", leaf) for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return {tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.is_floating_point()}


class HostAllocations(TorchDispatchMode):
    """Records in `peak` the most bytes that this thread's new floating-point host tensors have held at once.

    Other dtypes are left out, since the pickles that collectives carry as byte tensors would outweigh a tiny model.
    """

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if new := _storages(result) - _storages((args, kwargs)):
            self._live |= new
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return result


class CheckpointMemoryMeter:
    """A worker that measures the host memory with which another worker on its rank saves and loads."""

    def __init__(self, platform):
        pass

    @broadcast
    def save_and_load(self, worker, directory):
        """Return the peak bytes of a save and of a load, when the last rank's host has no room to stage the state."""
        before = checkpoint_writer.host_memory.available, dcp_writer.MAX_STATE_FILE_BYTES
        is_last = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
        checkpoint_writer.host_memory.available, dcp_writer.MAX_STATE_FILE_BYTES = (
            lambda: 0 if is_last else 2**50,
            2**13,
        )
        try:
            with HostAllocations() as saved:
                worker.engine.save(directory, worker._checkpoint_writer)
            assert worker._checkpoint_writer.finish(with_digests=False).result().error is None
        finally:
            checkpoint_writer.host_memory.available, dcp_writer.MAX_STATE_FILE_BYTES = before
        with HostAllocations() as loaded:
            worker.engine.load(directory)
        return saved.peak, loaded.peak
