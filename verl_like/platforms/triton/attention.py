"""Paged attention for decoding. With few tokens, several programs split each token's keys (flash-decoding)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from verl_like.platforms.attention import AttentionOptions
from verl_like.platforms.kernels import BLOCK_SIZE, PagedKVCache

_TARGET_PROGRAMS = 1024  # Keys are split until the grid has about this many programs.
_MAX_SPLITS = 16
_TILE_BYTES = 2**14  # Of the keys that a program reads at once.
_NUM_WARPS = 4
_NUM_STAGES = 2


def paged_attention(query: Tensor, cache: PagedKVCache, options: AttentionOptions) -> Tensor:
    """Compute `Kernels.paged_attention`."""
    num_tokens, num_heads, head_dim = query.shape
    num_kv_heads, num_slots, v_head_dim = cache.values.shape
    group_size = num_heads // num_kv_heads
    query = query if query.stride(2) == 1 else query.contiguous()
    # The context lengths are not known on the host, and a CUDA graph keeps its grid.
    num_splits = min(triton.next_power_of_2(triton.cdiv(_TARGET_PROGRAMS, num_tokens * num_kv_heads)), _MAX_SPLITS)
    key_tile, value_tile = _round_up_to_tile(head_dim), _round_up_to_tile(v_head_dim)
    output = query.new_empty(num_tokens, num_heads, v_head_dim)
    sinks, selected = (x if x is None else x.contiguous() for x in (options.sinks, options.selected_keys))
    partials = output
    if num_splits > 1:  # Each split's output, followed by its log-sum-exp.
        partials = query.new_empty(num_tokens, num_heads, num_splits, v_head_dim + 1, dtype=torch.float)
    _paged_attention_kernel[num_tokens, num_kv_heads, num_splits](
        partials,
        query,
        *cache,
        sinks,
        selected,
        token_stride=query.stride(0),
        head_stride=query.stride(1),
        num_slots=num_slots,
        max_blocks=cache.block_tables.shape[1],
        scale=options.scale,
        window=options.window or 0,
        chunk_size=options.chunk_size or 0,
        top_k=0 if selected is None else selected.shape[1],
        softcap=options.softcap or 0.0,
        GROUP_SIZE=group_size,
        HEAD_DIM=head_dim,
        V_HEAD_DIM=v_head_dim,
        GROUP_TILE=_round_up_to_tile(group_size),
        KEY_TILE=key_tile,
        VALUE_TILE=value_tile,
        KEYS_PER_TILE=min(max(_TILE_BYTES // (key_tile * query.itemsize), 16), 64),
        BLOCK_SIZE=BLOCK_SIZE,
        HAS_SOFTCAP=bool(options.softcap),
        HAS_SINKS=sinks is not None,
        IS_SPARSE=selected is not None,
        IS_SPLIT=num_splits > 1,
        num_warps=_NUM_WARPS,
        num_stages=_NUM_STAGES,
    )
    if num_splits > 1:
        _merge_splits_kernel[(num_tokens * num_heads,)](
            output, partials, num_splits, V_HEAD_DIM=v_head_dim, SPLIT_TILE=_MAX_SPLITS, VALUE_TILE=value_tile
        )
    return output


def _round_up_to_tile(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)  # The smallest size that `tl.dot` takes.


@triton.jit(do_not_specialize=["max_blocks", "window", "chunk_size", "top_k"])
def _paged_attention_kernel(
    output: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_tables: tl.tensor,
    seq_indices: tl.tensor,
    context_lens: tl.tensor,
    sinks: tl.tensor,
    selected_keys: tl.tensor,
    token_stride: int,
    head_stride: int,
    num_slots: int,
    max_blocks: int,
    scale: float,
    window: int,
    chunk_size: int,
    top_k: int,
    softcap: float,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    KEYS_PER_TILE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    IS_SPARSE: tl.constexpr,
    IS_SPLIT: tl.constexpr,
) -> None:
    """Attend one token's GQA group to one split of its keys, by online softmax.

    A prompt's samples are neighbours in the grid, so they find its keys in the L2 cache.
    """
    token, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    num_splits = tl.num_programs(2)
    context_len = tl.load(context_lens + token).to(tl.int32)
    if IS_SPARSE:  # The loop then runs over the entries of the selection, whose -1s come last.
        context_len = tl.minimum(context_len, top_k)
    window_start = tl.where(window > 0, tl.maximum(context_len - window, 0), 0)
    chunk_start = tl.where(chunk_size > 0, (context_len - 1) // tl.maximum(chunk_size, 1) * chunk_size, 0)
    first_key = tl.maximum(window_start, chunk_start)
    keys_per_split = tl.cdiv(context_len - first_key, num_splits * KEYS_PER_TILE) * KEYS_PER_TILE
    start = first_key + split * keys_per_split
    end = tl.minimum(start + keys_per_split, context_len)

    group_index, key_dims, value_dims = tl.arange(0, GROUP_TILE), tl.arange(0, KEY_TILE), tl.arange(0, VALUE_TILE)
    heads = kv_head * GROUP_SIZE + group_index
    is_head = group_index < GROUP_SIZE
    in_key, in_value = key_dims[None, :] < HEAD_DIM, value_dims[None, :] < V_HEAD_DIM
    query_offsets = token * token_stride + heads[:, None] * head_stride + key_dims[None, :]
    query = tl.load(queries + query_offsets, is_head[:, None] & in_key, 0.0)
    block_table = block_tables + tl.load(seq_indices + token) * max_blocks

    running_max = tl.full([GROUP_TILE], -1e30, tl.float32)
    sum_exp = tl.zeros([GROUP_TILE], tl.float32)
    if HAS_SINKS:  # A sink is the first split's first key, with a value of zero.
        running_max = tl.where(split == 0, tl.load(sinks + heads, is_head, 0.0).to(tl.float32), running_max)
        sum_exp += tl.where(split == 0, 1.0, 0.0)
    acc = tl.zeros([GROUP_TILE, VALUE_TILE], tl.float32)
    for tile in range(start, end, KEYS_PER_TILE):
        positions = tile + tl.arange(0, KEYS_PER_TILE)
        is_visible = positions < end
        if IS_SPARSE:
            positions = tl.load(selected_keys + token * top_k + positions, is_visible, -1)
            is_visible = positions >= 0
        slot = tl.load(block_table + positions // BLOCK_SIZE, is_visible, 0) * BLOCK_SIZE + positions % BLOCK_SIZE
        slot = (kv_head.to(tl.int64) * num_slots + slot)[:, None]
        key = tl.load(keys + slot * HEAD_DIM + key_dims[None, :], is_visible[:, None] & in_key, 0.0)
        value = tl.load(values + slot * V_HEAD_DIM + value_dims[None, :], is_visible[:, None] & in_value, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if HAS_SOFTCAP:
            scores = (2 * tl.sigmoid(2 * scores / softcap) - 1) * softcap
        scores = tl.where(is_visible[None, :], scores, -float("inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        probs = tl.exp(scores - new_max[:, None])
        rescale = tl.exp(running_max - new_max)
        running_max = new_max
        sum_exp = sum_exp * rescale + tl.sum(probs, 1)
        acc = acc * rescale[:, None] + tl.dot(probs.to(value.dtype), value, input_precision="ieee")

    sum_exp = tl.maximum(sum_exp, 1e-30)  # A split may be empty.
    output_offsets = (token * tl.num_programs(1) * GROUP_SIZE + heads) * num_splits + split
    if IS_SPLIT:
        output_offsets *= V_HEAD_DIM + 1
        tl.store(output + output_offsets + V_HEAD_DIM, running_max + tl.log(sum_exp), is_head)
    else:
        output_offsets *= V_HEAD_DIM
    tl.store(
        output + output_offsets[:, None] + value_dims[None, :], acc / sum_exp[:, None], is_head[:, None] & in_value
    )


@triton.jit(do_not_specialize=["num_splits"])
def _merge_splits_kernel(
    output: tl.tensor,
    partials: tl.tensor,
    num_splits: int,
    V_HEAD_DIM: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
) -> None:
    """Merge the splits' outputs of one head of one token, weighted by their log-sum-exp."""
    head = tl.program_id(0)
    split, dims = tl.arange(0, SPLIT_TILE), tl.arange(0, VALUE_TILE)
    partial = partials + (head * num_splits + split) * (V_HEAD_DIM + 1)
    is_split = split < num_splits
    lse = tl.load(partial + V_HEAD_DIM, is_split, -float("inf"))
    split_weights = tl.exp(lse - tl.max(lse))
    values = tl.load(partial[:, None] + dims[None, :], is_split[:, None] & (dims[None, :] < V_HEAD_DIM), 0.0)
    tl.store(
        output + head * V_HEAD_DIM + dims,
        tl.sum(values * split_weights[:, None], 0) / tl.sum(split_weights),
        dims < V_HEAD_DIM,
    )
