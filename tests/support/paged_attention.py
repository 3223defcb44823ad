"""Paged attention in plain torch, for a device that has no such kernel."""

import torch

from verl_like.platforms.kernels import BLOCK_SIZE


def paged_attention(query, cache, options):
    """Compute `Kernels.paged_attention` over each token's whole row of the block tables, with no host sync."""
    positions = torch.arange(cache.block_tables.shape[1] * BLOCK_SIZE, device=query.device)
    slots = cache.block_tables[cache.seq_indices][:, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    distances = cache.context_lens[:, None] - 1 - positions
    is_hidden = (distances < 0) | (distances >= (options.window or len(positions)))
    if size := options.chunk_size:
        is_hidden = is_hidden | (positions // size != (cache.context_lens[:, None] - 1) // size)
    if options.selected_keys is not None:
        is_hidden = is_hidden | (options.selected_keys[:, :, None] != positions).all(1)
    kv_heads = torch.arange(query.shape[1], device=query.device) // (query.shape[1] // len(cache.keys))
    keys, values = (each[kv_heads][:, slots].masked_fill(is_hidden[:, :, None], 0) for each in cache[:2])
    scores = torch.einsum("thd,htkd->thk", query, keys) * options.scale
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    scores = scores.masked_fill(is_hidden[:, None], -torch.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks[:, None].expand(len(query), -1, 1).to(scores.dtype)], -1)
    return torch.einsum("thk,htkd->thd", scores.softmax(-1)[..., : len(positions)], values)
