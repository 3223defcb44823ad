"""Deals a model's whole tensors out to the ranks, for work that each tensor needs only once, such as an export."""

import heapq
from collections.abc import Iterable, Iterator

import torch.distributed as dist
from torch import Tensor


def keep_owned(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yield this rank's share of a stream that is the same on every rank. Every rank must consume it to its end.

    Each tensor goes to the rank that has the fewest elements so far. So the shares are disjoint, depend only on the
    shapes and the number of ranks, and differ by at most the largest tensor.
    """
    own_rank = dist.get_rank()
    loads = [(0, rank) for rank in range(dist.get_world_size())]
    for name, tensor in weights:
        numel, owner = loads[0]
        heapq.heapreplace(loads, (numel + tensor.numel(), owner))
        if owner == own_rank:
            yield name, tensor
        del tensor  # Freed before the next is gathered.
