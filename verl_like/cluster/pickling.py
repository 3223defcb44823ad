"""Serialization of calls and their results between the controller and Ray's workers."""

import io
import pickle
from collections import ChainMap
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from ray.cloudpickle import CloudPickler
from torch import Tensor

from verl_like.batch.references import Bulk, attachments
from verl_like.cluster.object_store import Outbox, Receipt, from_wire, to_wire

_NUMPY_DTYPES = {torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64}
_MIN_BUFFER_BYTES = 2**16


class Payload(NamedTuple):
    """A pickled value, which a process can pass on without loading it."""

    data: bytes
    buffers: list[Any]  # The memory of its large arrays, which Ray copies straight into the object store.
    references: list[Any]  # To the values that it holds by reference.
    pickup: tuple[str, Receipt] | None = None  # Or, for a rank's result: the actor where those wait, and their receipt.

    @property
    def size(self) -> int:
        """Its bytes."""
        return len(self.data) + sum(memoryview(buffer).nbytes for buffer in self.buffers)

    def __reduce__(self) -> tuple[Any, ...]:
        return Payload, (self.data, list(map(pickle.PickleBuffer, self.buffers)), self.references, self.pickup)


def _reduce_tensor(tensor: Tensor) -> Any:
    """Pickle a plain CPU tensor as a NumPy array.

    Torch would write each tensor as a file of its own, with all the storage that it views, and a step has thousands.
    """
    if tensor.is_cpu and tensor.dtype in _NUMPY_DTYPES and tensor.layout == torch.strided and not tensor.requires_grad:
        return _rebuild_tensor, (tensor.numpy(),)
    return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _rebuild_tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values)


class _Pickler(CloudPickler):
    dispatch_table: ClassVar = ChainMap({Tensor: _reduce_tensor}, CloudPickler.dispatch_table)


def pack(value: Any) -> Payload:
    """Pickle a value with cloudpickle, with a fast path for tensors. Large ones are not copied, so send it at once."""
    data, buffers, attached = _pickle(value)
    return Payload(data, buffers, to_wire(attached))


def pack_result(value: Any, actor: str, outbox: Outbox) -> Payload:
    """As `pack`, but what the value holds by reference waits in this actor's outbox for the driver to claim it."""
    data, buffers, attached = _pickle(value)
    return Payload(data, buffers, [], (actor, outbox.put(attached)) if attached else None)


def _pickle(value: Any) -> tuple[bytes, list[memoryview], list[Bulk]]:
    file, buffers = io.BytesIO(), []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= _MIN_BUFFER_BYTES:
            buffers.append(buffer.raw())
        return not is_large

    with attachments() as attached:
        _Pickler(file, protocol=5, buffer_callback=is_in_band).dump(value)
    return file.getvalue(), buffers, attached


def unpack(payload: Payload, claimed: list[Bulk] | None = None) -> Any:
    """Load a value. Its tensors get their own memory: the object store's is shared, and torch has no read-only kind."""
    with attachments(claimed or from_wire(payload.references)):
        return pickle.loads(payload.data, buffers=map(bytearray, payload.buffers))
