"""Collectives for model parallelism: `all_to_all` and `all_reduce` with gradients, and `all_gather` without."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def all_to_all(
    tensor: Tensor, group: Any, input_splits: list[int] | None = None, output_splits: list[int] | None = None
) -> Tensor:
    """Differentiable all-to-all along dim 0. Rank r is sent `input_splits[r]` rows, and sends `output_splits[r]` here.

    The splits are equal by default. Torch's public version, in `torch.distributed.nn.functional`, is deprecated in
    2.13 in favour of a private module, so it is not used.
    """
    return _AllToAll.apply(tensor, group, input_splits, output_splits)


def all_reduce(tensor: Tensor, group: Any) -> Tensor:
    """Sum a tensor over the ranks. The backward pass is the identity.

    That is the right gradient when every rank goes on to compute the same loss from the sum.
    """
    return _AllReduce.apply(tensor, group)


def all_gather(tensor: Tensor, group: Any) -> list[Tensor]:
    """Return every rank's tensor, in rank order. No gradient crosses ranks."""
    if group.size() == 1:
        return [tensor]
    gathered = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(group.size())]
    dist.all_gather(gathered, tensor.contiguous(), group)
    return gathered


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, group: Any, input_splits: list[int] | None, output_splits: list[int] | None
    ) -> Tensor:
        ctx.group = group
        ctx.reversed_splits = output_splits, input_splits
        num_rows = len(tensor) if output_splits is None else sum(output_splits)
        output = tensor.new_empty((num_rows, *tensor.shape[1:]))
        dist.all_to_all_single(output, tensor.contiguous(), output_splits, input_splits, group=group)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grads[0], ctx.group, *ctx.reversed_splits), None, None, None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        total = tensor.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return grads[0], None
