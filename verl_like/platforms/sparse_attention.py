"""The selection of keys for sparse attention, as in DeepSeek-V3.2: an indexer scores them, and the best are kept.

Scores are computed for a bounded number of (query, key) pairs at a time, and only within a sequence. Of keys with equal
scores the earliest is kept, so the selection does not depend on what else is in the batch.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.platforms.attention import BlockSizes, VarlenMetadata
from verl_like.platforms.kernels import BLOCK_SIZE


class Indexer(NamedTuple):
    """One layer's indexer, applied to the tokens of one pass."""

    compute_keys: Callable[[], Tensor]  # Returns `[num_tokens, index_head_dim]`.
    # Maps indices of the pass's tokens, `[num_blocks, num_queries]`, and the keys of each block,
    # `[num_blocks, num_keys, index_head_dim]`, to scores of `[num_blocks, num_queries, num_keys]`.
    score: Callable[[Tensor, Tensor], Tensor]
    top_k: int


def select_varlen_keys(
    indexer: Indexer, keys: Tensor, varlen: VarlenMetadata, sizes: BlockSizes, first_token: int = 0
) -> Tensor:
    """Return `AttentionOptions.selected_keys` for the queries of `varlen`, the pass's tokens from `first_token` on.

    `keys`, `[num_kv_tokens, index_head_dim]`, are the indexer's keys that `varlen` indexes.
    """
    buckets, output_rows = varlen.plan_buckets(None, sizes)
    parts = []
    for bucket in buckets:
        scores = indexer.score(bucket.query_index + first_token, keys[bucket.key_index])
        parts.append(_take_top_k(scores, bucket.diagonal, indexer.top_k))
    return torch.cat(parts).index_select(0, output_rows)


def select_paged_keys(
    indexer: Indexer, keys: Tensor, block_tables: Tensor, context_lens: Tensor, sizes: BlockSizes
) -> Tensor:
    """Return `AttentionOptions.selected_keys` for the pass's first tokens, with no host sync or data-dependent shape.

    `keys` is the paged cache, `[num_slots, index_head_dim]`. Each token has its own row of `block_tables`.
    """
    blocks = keys.unflatten(0, (-1, BLOCK_SIZE))
    tokens = torch.arange(len(block_tables), device=keys.device)[:, None]
    step = max(sizes.max_pairs // (block_tables.shape[1] * BLOCK_SIZE), 1)
    parts = []
    for start in range(0, len(tokens), step):
        rows = slice(start, start + step)
        scores = indexer.score(tokens[rows], blocks[block_tables[rows]].flatten(1, 2))
        parts.append(_take_top_k(scores, context_lens[rows, None] - 1, indexer.top_k))
    return torch.cat(parts)


def _take_top_k(scores: Tensor, diagonal: Tensor, top_k: int) -> Tensor:
    """Return each query's best columns up to its `diagonal`, as `[num_blocks * num_queries, top_k]`, padded with -1."""
    diagonal = diagonal[..., None]
    is_later = torch.arange(scores.shape[-1], device=scores.device) > diagonal
    best = scores.masked_fill(is_later, -torch.inf).argsort(dim=-1, descending=True, stable=True)[..., :top_k]
    best = best.masked_fill(best > diagonal, -1).int().flatten(0, 1)
    return F.pad(best, (0, top_k - best.shape[1]), value=-1)
