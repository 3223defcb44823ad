"""The attention metadata of the engine's forward passes, whose tokens all attend to the paged KV cache.

In `attend`, the query is `[num_tokens, num_heads, head_dim]`. The key and the value are
`[num_tokens, num_kv_heads, head_dim]`: with GQA, `num_heads // num_kv_heads` query heads share each KV head.
"""

from dataclasses import replace
from functools import cached_property
from itertools import count

import numpy as np
import torch
from torch import Tensor

from verl_like.models.vision.embeddings import VisionEmbedder
from verl_like.platforms import Platform
from verl_like.platforms.attention import AttentionOptions, VarlenMetadata
from verl_like.platforms.graphs import GraphCaptureError
from verl_like.platforms.kernels import BLOCK_SIZE, PagedKVCache
from verl_like.platforms.sparse_attention import Indexer, select_paged_keys, select_varlen_keys
from verl_like.platforms.transfer import upload
from verl_like.rollout.hf.block_manager import count_blocks
from verl_like.rollout.hf.kv_cache import KVCache
from verl_like.rollout.hf.scheduler import Chunk

_MAX_GATHERED_KEYS = 2**16  # At once, unless one sequence has more. Many short chunks may each have a long context.


class DecodeMetadata:
    """A pass in which every token goes through the paged attention kernel. A CUDA graph can capture it.

    `inputs` is `[4, num_tokens]`: each token's id, row of the block tables, position and KV cache slot. Under M-RoPE,
    three more rows have its time, height and width.
    """

    may_have_images = False

    def __init__(self, inputs: Tensor, block_tables: Tensor, kv_cache: KVCache, platform: Platform) -> None:
        self.token_ids, self._table_rows, self.positions, self._slot_mapping = inputs[:4]
        self._mrope_positions = inputs[4:]
        self._context_lens = self.positions + 1
        self._block_tables = block_tables
        self._kv_cache = kv_cache
        self._platform = platform
        self._layer_indices = count()  # The layers attend in order.

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Write this layer's new keys and values to the cache, and then attend to the cache."""
        return self._attend_to_cache(self._write_next_layer(key, value), query, options)

    def select_keys(self, indexer: Indexer) -> Tensor | None:
        """Write the indexer's new keys to the cache, and then select among the cached ones."""
        [keys] = self._kv_cache.layers[self._write_next_layer(indexer.compute_keys()[:, None])]
        if self._block_tables.shape[1] * BLOCK_SIZE <= indexer.top_k:
            return None
        return self._select_cached_keys(indexer, keys[0])

    def mrope_positions(self, vision: VisionEmbedder) -> Tensor:
        """Return the M-RoPE positions, `[3, num_tokens]`."""
        return self._mrope_positions

    def _write_next_layer(self, *keys_and_values: Tensor) -> int:
        layer = next(self._layer_indices)
        self._kv_cache.write(layer, self._slot_mapping, *keys_and_values)
        return layer

    def _select_cached_keys(self, indexer: Indexer, keys: Tensor) -> Tensor:
        block_tables = self._block_tables[self._table_rows]
        return select_paged_keys(indexer, keys, block_tables, self._context_lens, self._platform.attention_blocks)

    def _attend_to_cache(self, layer: int, query: Tensor, options: AttentionOptions) -> Tensor:
        if (output := self._run_paged_kernel(layer, query, options)) is None:
            raise GraphCaptureError("no paged attention kernel runs for this model")
        return output

    def _run_paged_kernel(self, layer: int, query: Tensor, options: AttentionOptions) -> Tensor | None:
        keys, values = self._kv_cache.layers[layer]
        paged = PagedKVCache(keys, values, self._block_tables, self._table_rows, self._context_lens)
        return self._platform.kernels.paged_attention(query, paged, options)


class MixedMetadata(DecodeMetadata):
    """Any pass: first the tokens of `short_chunks`, by the paged kernel, then `long_chunks`, by flash attention.

    `slot_copies`, `[2, num_copies]`, has target slots and their sources, which this very pass writes.
    """

    def __init__(
        self,
        inputs: np.ndarray,
        block_tables: np.ndarray,
        kv_cache: KVCache,
        platform: Platform,
        *,
        short_chunks: list[Chunk],
        long_chunks: list[Chunk],
        slot_copies: np.ndarray,
    ) -> None:
        device_inputs, device_tables, device_copies = upload([inputs, block_tables, slot_copies], platform.device)
        super().__init__(device_inputs, device_tables, kv_cache, platform)
        self.may_have_images = bool(inputs[0].min() < 0)
        self._num_paged = num_paged = inputs.shape[1] - sum(len(chunk.token_ids) for chunk in long_chunks)
        self._table_rows, self._context_lens = self._table_rows[:num_paged], self._context_lens[:num_paged]
        self._short = _GatheredAttention(short_chunks, block_tables, platform)  # For a platform with no paged kernel.
        self._long = _GatheredAttention(long_chunks, block_tables, platform)
        self._slot_copies = device_copies.unbind() if slot_copies.size else None

    def _write_next_layer(self, *keys_and_values: Tensor) -> int:
        layer = super()._write_next_layer(*keys_and_values)
        if self._slot_copies:
            self._kv_cache.copy_slots(layer, *self._slot_copies)
        return layer

    def _select_cached_keys(self, indexer: Indexer, keys: Tensor) -> Tensor:
        paged = [super()._select_cached_keys(indexer, keys)] if self._num_paged else []
        return torch.cat(paged + self._long.select_keys(indexer, keys, first_token=self._num_paged))

    def _attend_to_cache(self, layer: int, query: Tensor, options: AttentionOptions) -> Tensor:
        keys, values = self._kv_cache.layers[layer]
        is_all_paged = self._num_paged == len(query)
        outputs = []
        if self._num_paged:
            paged = (query, options) if is_all_paged else _slice_tokens(query, options, 0, self._num_paged)
            output = self._run_paged_kernel(layer, *paged)
            outputs += self._short.attend(*paged, keys, values) if output is None else [output]
        if not is_all_paged:
            outputs += self._long.attend(*_slice_tokens(query, options, self._num_paged, len(query)), keys, values)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _slice_tokens(query: Tensor, options: AttentionOptions, start: int, stop: int) -> tuple[Tensor, AttentionOptions]:
    if options.selected_keys is not None:
        options = replace(options, selected_keys=options.selected_keys[start:stop])
    return query[start:stop], options


class _GatheredAttention:
    """The platform's variable-length attention for some chunks, over keys and values gathered from the KV cache."""

    def __init__(self, chunks: list[Chunk], block_tables: np.ndarray, platform: Platform) -> None:
        self._chunks = chunks
        self._block_tables = block_tables
        self._platform = platform

    def attend(self, query: Tensor, options: AttentionOptions, keys: Tensor, values: Tensor) -> list[Tensor]:
        """Attend the chunks' queries to one layer of the KV cache. Returns the output in consecutive parts."""
        outputs = []
        start = 0
        for slots, varlen in self._groups:
            group_query, group_options = _slice_tokens(query, options, start, start + sum(varlen.seqlens_q))
            key, value = (cached.index_select(1, slots).transpose(0, 1) for cached in (keys, values))
            outputs.append(self._platform.attention(group_query, key, value, varlen, group_options))
            start += len(group_query)
        return outputs

    def select_keys(self, indexer: Indexer, keys: Tensor, first_token: int) -> list[Tensor]:
        """Select among an indexer's cached keys for the chunks' tokens. Returns the selection in consecutive parts."""
        parts = []
        for slots, varlen in self._groups:
            parts.append(select_varlen_keys(indexer, keys[slots], varlen, self._platform.attention_blocks, first_token))
            first_token += len(parts[-1])
        return parts

    @cached_property
    def _groups(self) -> list[tuple[Tensor, VarlenMetadata]]:
        """The slots to gather for each call of attention, and the sequences that they make up."""
        groups: list[list[Chunk]] = []
        num_keys = 0
        for chunk in self._chunks:
            if not groups or num_keys + chunk.stop > _MAX_GATHERED_KEYS:
                groups.append([])
                num_keys = 0
            groups[-1].append(chunk)
            num_keys += chunk.stop
        return [self._plan_group(group) for group in groups]

    def _plan_group(self, chunks: list[Chunk]) -> tuple[Tensor, VarlenMetadata]:
        slots = np.concatenate([self._list_context_slots(chunk) for chunk in chunks])
        key_index = torch.arange(len(slots), device=self._platform.device)
        varlen = VarlenMetadata([len(each.token_ids) for each in chunks], [each.stop for each in chunks], key_index)
        return upload([slots], self._platform.device)[0], varlen

    def _list_context_slots(self, chunk: Chunk) -> np.ndarray:
        blocks = self._block_tables[chunk.row, : count_blocks(chunk.stop)]
        return (blocks[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()[: chunk.stop]


class ProbeMetadata:
    """A pass over one token that only records each layer's key and value, whose shapes the KV cache needs."""

    may_have_images = False

    def __init__(self, device: torch.device) -> None:
        self.token_ids = self.positions = torch.zeros(1, dtype=torch.long, device=device)
        self.kv_by_layer: list[tuple[Tensor, ...]] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Record the key and the value, and return zeros."""
        self.kv_by_layer.append((key, value))
        return value.new_zeros(*query.shape[:2], value.shape[2])

    def select_keys(self, indexer: Indexer) -> None:
        """Record the indexer's key."""
        self.kv_by_layer.append((indexer.compute_keys()[:, None],))

    def mrope_positions(self, vision: VisionEmbedder) -> Tensor:
        """Return the M-RoPE positions, `[3, 1]`."""
        return self.positions.expand(3, -1)
