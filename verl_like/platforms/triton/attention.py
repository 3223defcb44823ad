"""Paged attention for decoding. With few tokens, several programs split each one's keys (flash-decoding)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from verl_like.platforms.attention import AttentionOptions
from verl_like.platforms.kernels import BLOCK_SIZE, PagedKV

_PROGRAMS, _MOST_SPLITS = 1024, 16
_TILE_BYTES = 2**14  # Of the keys that a program reads at once.
_WARPS, _STAGES = 4, 2


def paged_attention(query: Tensor, cache: PagedKV, options: AttentionOptions) -> Tensor:
    (tokens, heads, key_size), (key_heads, slots, value_size) = query.shape, cache.values.shape
    query = query if query.stride(2) == 1 else query.contiguous()
    # The lengths are not known on the host, and a CUDA graph keeps its grid.
    splits = min(triton.next_power_of_2(triton.cdiv(_PROGRAMS, tokens * key_heads)), _MOST_SPLITS)
    key_tile, value_tile = _tile(key_size), _tile(value_size)
    output = query.new_empty(tokens, heads, value_size)
    # Each split's output, and after it the log of its softmax's sum.
    parts = query.new_empty(tokens, heads, splits, value_size + 1, dtype=torch.float) if splits > 1 else output
    _attend[tokens, key_heads, splits](
        *(parts, query, *cache, query.stride(0), query.stride(1), slots, cache.block_tables.shape[1]),
        *(options.scale, options.window or 0, options.softcap or 0.0),
        GROUP=heads // key_heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        GROUP_TILE=_tile(heads // key_heads),
        KEY_TILE=key_tile,
        VALUE_TILE=value_tile,
        POSITIONS=min(max(_TILE_BYTES // (key_tile * query.itemsize), 16), 64),
        BLOCK_SIZE=BLOCK_SIZE,
        HAS_SOFTCAP=bool(options.softcap),
        IS_SPLIT=splits > 1,
        num_warps=_WARPS,
        num_stages=_STAGES,
    )
    if splits > 1:
        _merge[(tokens * heads,)](output, parts, splits, value_size, _MOST_SPLITS, value_tile)
    return output


def _tile(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)  # The least that `tl.dot` takes.


@triton.jit(do_not_specialize=["table_width", "window"])
def _attend(
    output: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_tables: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    token_stride: int,
    head_stride: int,
    slots: int,
    table_width: int,
    scale: float,
    window: int,
    softcap: float,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    POSITIONS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr,
    IS_SPLIT: tl.constexpr,
) -> None:
    """One token's GQA group over one split, by online softmax. A prompt's samples are neighbours, and share L2."""
    token, key_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    length = tl.load(lengths + token).to(tl.int32)
    first = tl.where(window > 0, tl.maximum(length - window, 0), 0)
    share = tl.cdiv(length - first, splits * POSITIONS) * POSITIONS
    start = first + split * share
    end = tl.minimum(start + share, length)

    members, key_dims, value_dims = tl.arange(0, GROUP_TILE), tl.arange(0, KEY_TILE), tl.arange(0, VALUE_TILE)
    heads, is_head = key_head * GROUP + members, members < GROUP
    in_key, in_value = key_dims[None, :] < KEY_SIZE, value_dims[None, :] < VALUE_SIZE
    at = token * token_stride + heads[:, None] * head_stride + key_dims[None, :]
    query = tl.load(queries + at, is_head[:, None] & in_key, 0.0)
    table = block_tables + tl.load(rows + token) * table_width

    running_max, sum_exp = tl.full([GROUP_TILE], -1e30, tl.float32), tl.zeros([GROUP_TILE], tl.float32)
    total = tl.zeros([GROUP_TILE, VALUE_TILE], tl.float32)
    for tile in range(start, end, POSITIONS):
        positions = tile + tl.arange(0, POSITIONS)
        is_seen = positions < end
        slot = tl.load(table + positions // BLOCK_SIZE, is_seen, 0) * BLOCK_SIZE + positions % BLOCK_SIZE
        slot = (key_head.to(tl.int64) * slots + slot)[:, None]
        key = tl.load(keys + slot * KEY_SIZE + key_dims[None, :], is_seen[:, None] & in_key, 0.0)
        value = tl.load(values + slot * VALUE_SIZE + value_dims[None, :], is_seen[:, None] & in_value, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if HAS_SOFTCAP:
            scores = (2 * tl.sigmoid(2 * scores / softcap) - 1) * softcap
        scores = tl.where(is_seen[None, :], scores, -float("inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(running_max - new_max)
        running_max, sum_exp = new_max, sum_exp * rescale + tl.sum(weights, 1)
        total = total * rescale[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")

    sum_exp = tl.maximum(sum_exp, 1e-30)  # A split may be empty.
    place = (token * tl.num_programs(1) * GROUP + heads) * splits + split
    if IS_SPLIT:
        place *= VALUE_SIZE + 1
        tl.store(output + place + VALUE_SIZE, running_max + tl.log(sum_exp), is_head)
    else:
        place *= VALUE_SIZE
    tl.store(output + place[:, None] + value_dims[None, :], total / sum_exp[:, None], is_head[:, None] & in_value)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    output: tl.tensor,
    parts: tl.tensor,
    splits: int,
    VALUE_SIZE: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
) -> None:
    head, split, dims = tl.program_id(0), tl.arange(0, SPLIT_TILE), tl.arange(0, VALUE_TILE)
    own, is_split = parts + (head * splits + split) * (VALUE_SIZE + 1), split < splits
    log_sums = tl.load(own + VALUE_SIZE, is_split, -float("inf"))
    weights = tl.exp(log_sums - tl.max(log_sums))
    values = tl.load(own[:, None] + dims[None, :], is_split[:, None] & (dims[None, :] < VALUE_SIZE), 0.0)
    tl.store(
        output + head * VALUE_SIZE + dims, tl.sum(values * weights[:, None], 0) / tl.sum(weights), dims < VALUE_SIZE
    )
