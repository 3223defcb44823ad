"""Ring attention: KV blocks circulate over the ranks, and partial outputs are merged by their log-sum-exp."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from verl_like.platforms import Platform
from verl_like.platforms.attention import AttentionOptions, VarlenMetadata
from verl_like.platforms.attention_sinks import compute_sinks_gradient, merge_sinks


class KVBlockMetadata(NamedTuple):
    """How this rank's queries attend to one rank's KV block."""

    query_indices: Tensor  # The local queries that see any key of the block.
    sequences: VarlenMetadata  # Which keys they see.


class _Ring(NamedTuple):
    """What both passes need besides the tensors."""

    steps: list[tuple[KVBlockMetadata, AttentionOptions] | None]  # None where no query sees that step's block.
    platform: Platform
    group: Any


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    blocks: list[KVBlockMetadata | None],
    options: AttentionOptions,
    platform: Platform,
    group: Any,
) -> Tensor:
    """Attend from this rank's queries to every rank's keys. `blocks[r]` describes the KV block of rank r.

    Under chunked attention, each chunk is a sequence of its own there.
    The query and the result are `[num_local_tokens, num_heads, head_dim]`; the key and value have `num_kv_heads`.
    """
    cp_rank, cp_size = group.rank(), group.size()
    steps: list[tuple[KVBlockMetadata, AttentionOptions] | None] = []
    for step in range(cp_size):
        # Of a sliding window, this step's block holds every cp_size-th position, from `step` before the query.
        window = options.window and -((step - options.window) // cp_size)
        block = blocks[(cp_rank - step) % cp_size]
        is_visible = window is None or window > 0
        steps.append(
            (block, AttentionOptions(options.scale, window, options.softcap)) if block and is_visible else None
        )
    return _RingAttention.apply(query, key, value, options.sinks, _Ring(steps, platform, group))


def _ring_send_recv(tensor: Tensor, group: Any) -> Callable[[], Tensor]:
    """Start sending a tensor to the next rank. The returned function waits for the previous rank's tensor."""
    cp_rank, cp_size = group.rank(), group.size()
    received = torch.empty_like(tensor)
    requests = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, tensor, group=group, group_peer=(cp_rank + 1) % cp_size),
            dist.P2POp(dist.irecv, received, group=group, group_peer=(cp_rank - 1) % cp_size),
        ]
    )

    def wait() -> Tensor:
        for request in requests:
            request.wait()
        return received

    return wait


def _circulate_kv_blocks(key: Tensor, value: Tensor, group: Any) -> Iterator[tuple[Tensor, ...]]:
    """Yield this rank's key and value, then the previous rank's, and so on. Each transfer overlaps with compute."""
    kv = torch.cat([key, value], -1)
    for remaining in reversed(range(group.size())):
        wait = _ring_send_recv(kv, group) if remaining else None
        yield kv.split([key.shape[-1], value.shape[-1]], -1)
        if wait:
            kv = wait()


class _RingAttention(torch.autograd.Function):
    """The KV blocks circulate again in the backward pass, so no rank ever holds more than two of them."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, ring: _Ring) -> Tensor:
        platform = ring.platform
        output = query.new_zeros((*query.shape[:2], value.shape[-1]), dtype=torch.float)
        lse = query.new_full(query.shape[:2], -torch.inf, dtype=torch.float)
        for step, (keys, values) in zip(ring.steps, _circulate_kv_blocks(key, value, ring.group), strict=True):
            if step:
                (rows, sequences), options = step
                block_output, block_lse = platform.attention_with_lse(query[rows], keys, values, sequences, options)
                merged_lse = lse[rows].logaddexp(block_lse)
                output[rows] = output[rows].lerp(block_output.float(), (block_lse - merged_lse).exp()[..., None])
                lse[rows] = merged_lse
        if sinks is not None:
            output, lse = merge_sinks(output, lse, sinks)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        ctx.ring = ring
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, lse = ctx.saved_tensors
        steps, platform, group = ctx.ring
        query_grad = torch.zeros_like(query, dtype=torch.float)
        kv_grad = key.new_zeros((*key.shape[:2], key.shape[-1] + value.shape[-1]), dtype=torch.float)
        for step, (keys, values) in zip(steps, _circulate_kv_blocks(key, value, group), strict=True):
            if step:
                (rows, sequences), options = step
                merged = output[rows], lse[rows], grads[0][rows]
                block_query_grad, *block_kv_grads = platform.attention_with_lse_backward(
                    query[rows], keys, values, sequences, options, *merged
                )
                query_grad[rows] += block_query_grad
                kv_grad += torch.cat(block_kv_grads, -1)
            # dK and dV follow their KV block, and the last step returns them to their owner rank.
            kv_grad = _ring_send_recv(kv_grad, group)()
        key_grad, value_grad = kv_grad.to(key.dtype).split([key.shape[-1], value.shape[-1]], -1)
        sinks_grad = None if sinks is None else compute_sinks_gradient(sinks, output, lse, grads[0])
        return query_grad.to(query.dtype), key_grad, value_grad, sinks_grad, None
