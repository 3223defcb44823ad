"""How calls and their answers travel between the controller and Ray's workers."""

import io
import pickle
from collections import ChainMap
from typing import Any, ClassVar

import numpy as np
import torch
from ray.cloudpickle import CloudPickler
from torch import Tensor

_NUMPY_HAS = {torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64}


def _reduced(tensor: Tensor) -> Any:
    """Torch writes each tensor as a file of its own, with all the storage that it views. A step has thousands."""
    if tensor.is_cpu and tensor.dtype in _NUMPY_HAS and tensor.layout == torch.strided and not tensor.requires_grad:
        return _restored, (tensor.numpy(),)
    return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _restored(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values)


class _Pickler(CloudPickler):
    dispatch_table: ClassVar = ChainMap({Tensor: _reduced}, CloudPickler.dispatch_table)


def pickled(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
