"""Torch's private API that the weight transports use."""

import torch
from torch import Tensor

from verl_like.compat.guard import Library

TORCH = Library("torch")


def count_storage_references(tensor: Tensor) -> int:
    """Count the references to a tensor's storage. Each live view of the tensor adds one.

    Torch has no public way to ask whether other code has kept a view of a buffer.
    """
    return TORCH.get(torch, "_C._storage_Use_Count")(TORCH.get(tensor.untyped_storage(), "_cdata"))
