"""Collectives that gradients pass through."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def exchange(rows: Tensor, group: Any, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
    """All to all: runs of rows go to the ranks in order, by default in equal numbers."""
    return _Exchange.apply(rows, group, sent, received)


def sum_shares(share: Tensor, group: Any) -> Tensor:
    """The sum over ranks. Each then computes the same loss from it, and takes the gradient of its own share."""
    return _SumShares.apply(share, group)


def gather(tensor: Tensor, group: Any) -> list[Tensor]:
    """Each rank's tensor, with no gradient."""
    if group.size() == 1:
        return [tensor]
    everyone = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(group.size())]
    dist.all_gather(everyone, tensor.contiguous(), group)
    return everyone


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Any, sent: list[int] | None, received: list[int] | None) -> Tensor:
        ctx.way_back = group, received, sent
        output = rows.new_empty((len(rows) if received is None else sum(received), *rows.shape[1:]))
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(grads[0], *ctx.way_back), None, None, None


class _SumShares(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, group: Any) -> Tensor:
        dist.all_reduce(total := share.clone(), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return grads[0], None
