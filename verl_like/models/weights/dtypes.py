"""The dtypes in which weights are synced to engines and exported."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


def transfer_dtype(tensor: Tensor, compute_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which to send a weight: `compute_dtype` for a float matrix, and otherwise its own.

    A trainer may yield float32 matrices and leave the cast to the copy that follows. Its other tensors are final.
    """
    return compute_dtype if tensor.ndim > 1 and tensor.is_floating_point() else tensor.dtype


def cast_to_float32(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Cast the floating-point tensors of a weight stream to float32, one at a time."""
    return ((name, tensor.float() if tensor.is_floating_point() else tensor) for name, tensor in weights)
