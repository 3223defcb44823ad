"""Random weights that take no memory, on which a model of any size can be tried before it is sharded and loaded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def replace_parameters(model: nn.Module, make: Callable[[Tensor], Tensor]) -> None:
    """Tied ones stay tied."""
    made = {old: nn.Parameter(make(old), old.requires_grad) for old in model.parameters()}
    for module in model.modules():
        for name, old in module._parameters.items():
            if old is not None:
                module._parameters[name] = made[old]


def give_stand_ins(skeleton: Any, device: torch.device) -> None:
    """Each row of a matrix is the row above, moved along by one, so the whole of it is one short vector."""
    for module in skeleton.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[name] = torch.zeros_like(buffer, device="cpu")
    with torch.device("cpu"):
        skeleton.initialize_weights()  # Fills the buffers that no file holds, such as rotary frequencies.
    generator = torch.Generator().manual_seed(0)

    def stand_in(like: Tensor) -> Tensor:
        noise = torch.randn(sum(like.shape) + 1, generator=generator, device="cpu").to(device)
        values = noise / like.shape[-1] ** 0.5 if like.ndim > 1 else 1 + noise / 10
        return values.as_strided(like.shape, [1] * like.ndim)

    replace_parameters(skeleton, stand_in)
    skeleton.to(device)
