"""Ring attention: keys and values visit every rank, and the softmax is put together from its parts."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from verl_like.platforms import Platform
from verl_like.platforms.attention import AttentionOptions, Spans


class Block(NamedTuple):
    """Those of this rank's queries that see any of another rank's keys, and which they see."""

    queries: Tensor
    spans: Spans


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: list[Block | None],
    options: AttentionOptions,
    platform: Platform,
    group: Any,
) -> Tensor:
    parts: list[tuple[Block, AttentionOptions] | None] = []
    for behind in range(group.size()):
        # Of the positions in a window, that rank holds every n-th, from `behind` before the query.
        window = options.window and -((behind - options.window) // group.size())
        block = blocks[(group.rank() - behind) % group.size()]
        parts.append((block, replace(options, window=window)) if block and (window is None or window > 0) else None)
    return _Ring.apply(query, key, value, parts, platform, group)


def _pass_on(tensor: Tensor, group: Any) -> Callable[[], Tensor]:
    """Start sending to the next rank. The result waits for the last rank's."""
    incoming, rank, ranks = torch.empty_like(tensor), group.rank(), group.size()
    requests = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, tensor, group=group, group_peer=(rank + 1) % ranks),
            dist.P2POp(dist.irecv, incoming, group=group, group_peer=(rank - 1) % ranks),
        ]
    )

    def arrived() -> Tensor:
        for request in requests:
            request.wait()
        return incoming

    return arrived


def _visitors(key: Tensor, value: Tensor, group: Any) -> Iterator[tuple[Tensor, ...]]:
    """This rank's keys and values, then those of the rank before. The next are on their way while these are used."""
    both = torch.cat([key, value], -1)
    for remaining in reversed(range(group.size())):
        arrived = _pass_on(both, group) if remaining else None
        yield both.split([key.shape[-1], value.shape[-1]], -1)
        both = arrived() if arrived else both


class _Ring(torch.autograd.Function):
    """The keys go round again in the backward pass, so no rank ever holds more than two ranks' worth."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, parts: Any, platform: Platform, group: Any
    ) -> Tensor:
        output = query.new_zeros((*query.shape[:2], value.shape[-1]), dtype=torch.float)
        normalizer = query.new_full(query.shape[:2], -torch.inf, dtype=torch.float)
        for part, (keys, values) in zip(parts, _visitors(key, value, group), strict=True):
            if part:
                (rows, spans), options = part
                share, own = platform.partial_attention(query[rows], keys, values, spans, options)
                merged = normalizer[rows].logaddexp(own)
                output[rows] = output[rows].lerp(share.float(), (own - merged).exp()[..., None])
                normalizer[rows] = merged
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, normalizer)
        ctx.others = parts, platform, group
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, output, normalizer), (parts, platform, group) = ctx.saved_tensors, ctx.others
        query_grad = torch.zeros_like(query, dtype=torch.float)
        visiting_grad = key.new_zeros((*key.shape[:2], key.shape[-1] + value.shape[-1]), dtype=torch.float)
        for part, (keys, values) in zip(parts, _visitors(key, value, group), strict=True):
            if part:
                (rows, spans), options = part
                whole = output[rows], normalizer[rows], grads[0][rows]
                by_query, *by_visitor = platform.partial_attention_gradients(
                    query[rows], keys, values, spans, options, *whole
                )
                query_grad[rows] += by_query
                visiting_grad += torch.cat(by_visitor, -1)
            visiting_grad = _pass_on(visiting_grad, group)()  # It follows its keys, and the last pass brings it home.
        key_grad, value_grad = visiting_grad.to(key.dtype).split([key.shape[-1], value.shape[-1]], -1)
        return query_grad.to(query.dtype), key_grad, value_grad, None, None, None
