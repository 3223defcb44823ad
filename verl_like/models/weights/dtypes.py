"""The dtype in which a weight travels."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


def travelling_dtype(tensor: Tensor, compute: torch.dtype) -> torch.dtype:
    """A trainer may leave its matrices to be cast by the copy that follows anyway. The rest is as it should be."""
    return compute if tensor.ndim > 1 and tensor.is_floating_point() else tensor.dtype


def in_float32(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    return ((name, tensor.float() if tensor.is_floating_point() else tensor) for name, tensor in weights)
