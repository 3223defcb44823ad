"""Moving many small tensors between the host and a device in one copy."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16  # Bytes. Compiled kernels are specialized to inputs that start at a multiple of it.


def upload(arrays: Sequence[Tensor | np.ndarray], device: torch.device) -> list[Tensor]:
    """Copy the host's tensors or arrays to a device, without waiting for its queued work. A CPU gets them uncopied."""
    tensors = [torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in arrays]
    if device.type == "cpu":
        return tensors
    *starts, size = accumulate((each.nbytes + -each.nbytes % _ALIGNMENT for each in tensors), initial=0)

    def split(buffer: Tensor) -> list[Tensor]:
        return [
            buffer[start : start + each.nbytes].view(each.dtype).view(each.shape)
            for start, each in zip(starts, tensors, strict=True)
        ]

    # Torch does not reuse pinned memory until the copies from it are done.
    staging = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    for part, tensor in zip(split(staging), tensors, strict=True):
        part.copy_(tensor.detach())
    # Views share a version counter, so writing to one would make autograd refuse all the others.
    return [part.data for part in split(staging.to(device, non_blocking=True))]


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy tensors to the host, waiting for their device once for each dtype."""
    results = list(tensors)
    indices_by_dtype: dict[torch.dtype, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.device.type != "cpu":
            indices_by_dtype.setdefault(tensor.dtype, []).append(index)
    for indices in indices_by_dtype.values():
        joined = torch.cat([tensors[index].flatten() for index in indices]).cpu()
        for index, part in zip(indices, joined.split([tensors[index].numel() for index in indices]), strict=True):
            results[index] = part.view(tensors[index].shape).clone()  # A view would be pickled with all its storage.
    return results
