"""Serialization of calls and their results between the controller and Ray's workers."""

import io
import pickle
from collections import ChainMap
from typing import Any, ClassVar

import numpy as np
import torch
from ray.cloudpickle import CloudPickler
from torch import Tensor

_NUMPY_DTYPES = {torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64}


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


def serialize(value: Any) -> bytes:
    """Serialize a value with cloudpickle, with a fast path for tensors. `pickle.loads` reads it back."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()
