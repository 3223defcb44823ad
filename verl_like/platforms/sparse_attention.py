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

    compute_keys: Callable[[], Tensor]  # Returns `[num_tokens, key_size]`.
    # Maps indices of the pass's tokens, `[num_blocks, num_queries]`, and the keys of each block,
    # `[num_blocks, num_keys, key_size]`, to scores of `[num_blocks, num_queries, num_keys / group_size]`.
    score: Callable[[Tensor, Tensor], Tensor]
    top_k: int
    # As in Qwen4, this many consecutive keys may have one score. A token then also sees its own unfinished group.
    group_size: int = 1


def select_varlen_keys(
    indexer: Indexer, keys: Tensor, varlen: VarlenMetadata, sizes: BlockSizes, first_token: int = 0
) -> Tensor:
    """Return `AttentionOptions.selected_keys` for the queries of `varlen`, the pass's tokens from `first_token` on.

    `keys`, `[num_kv_tokens, key_size]`, are the indexer's keys that `varlen` indexes.
    """
    buckets, output_rows = varlen.plan_buckets(None, sizes)
    parts = []
    for bucket in buckets:
        scores = indexer.score(bucket.query_index + first_token, keys[bucket.key_index])
        parts.append(_take_top_k(scores, bucket.diagonal, indexer))
    return torch.cat(parts).index_select(0, output_rows)


def select_paged_keys(
    indexer: Indexer, keys: Tensor, block_tables: Tensor, context_lens: Tensor, sizes: BlockSizes
) -> Tensor:
    """Return `AttentionOptions.selected_keys` for the pass's first tokens, with no host sync or data-dependent shape.

    `keys` is the paged cache, `[num_slots, key_size]`. Each token has its own row of `block_tables`.
    """
    blocks = keys.unflatten(0, (-1, BLOCK_SIZE))
    tokens = torch.arange(len(block_tables), device=keys.device)[:, None]
    step = max(sizes.max_pairs // (block_tables.shape[1] * BLOCK_SIZE), 1)
    parts = []
    for start in range(0, len(tokens), step):
        rows = slice(start, start + step)
        scores = indexer.score(tokens[rows], blocks[block_tables[rows]].flatten(1, 2))
        parts.append(_take_top_k(scores, context_lens[rows, None] - 1, indexer))
    return torch.cat(parts)


def _take_top_k(scores: Tensor, diagonal: Tensor, indexer: Indexer) -> Tensor:
    """Return each query's best columns up to its `diagonal`: `[num_blocks * num_queries, top_k + group_size - 1]`."""
    size, diagonal = indexer.group_size, diagonal.reshape(-1, 1)
    num_groups = (diagonal + 1) // size
    is_later = torch.arange(scores.shape[-1], device=scores.device) >= num_groups
    ranked = scores.flatten(0, 1).masked_fill(is_later, -torch.inf).argsort(dim=-1, descending=True, stable=True)
    best = ranked[:, : indexer.top_k // size]
    best = best.masked_fill(best >= num_groups, -1)
    if size > 1:
        offsets = torch.arange(size, device=scores.device)
        unfinished = num_groups * size + offsets[:-1]
        parts = (best[..., None] * size + offsets).flatten(1), unfinished.masked_fill(unfinished > diagonal, -1)
        best = torch.cat(parts, 1).clamp(min=-1).sort(descending=True).values  # So that the -1s come last.
    return F.pad(best.int(), (0, indexer.top_k + size - 1 - best.shape[1]), value=-1)
