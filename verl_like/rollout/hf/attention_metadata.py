"""The attention metadata of the two kinds of forward pass: prefill of whole sequences, and decode of latest tokens.

In `attend`, the query is `[num_tokens, num_heads, head_dim]`. The key and the value are
`[num_tokens, num_kv_heads, head_dim]`: with GQA, `num_heads // num_kv_heads` query heads share each KV head.
"""

from collections.abc import Iterable
from functools import cached_property
from itertools import count, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.models.packing import PackedBatch
from verl_like.models.vision.embeddings import VisionEmbedder
from verl_like.platforms import Platform
from verl_like.platforms.attention import AttentionOptions, VarlenMetadata
from verl_like.platforms.kernels import BLOCK_SIZE, PagedKVCache
from verl_like.rollout.hf.kv_cache import KVCache

NUM_DECODE_FIELDS = 5  # The rows of `DecodeMetadata`'s inputs.


class PrefillSequence(NamedTuple):
    """A sequence to prefill, and the KV cache slots of its last `len(slots)` tokens, which are the ones to store."""

    token_ids: tuple[int, ...]
    slots: list[int]


class PrefillMetadata(PackedBatch):
    """Whole sequences, packed as in training. It records each layer's keys and values, for `write_kv`."""

    def __init__(self, sequences: list[tuple[int, ...]], platform: Platform) -> None:
        # Each sequence is the prompt of a one-token response, so the only logits wanted are those of its last token.
        super().__init__(Batch.from_token_ids(sequences, [[0]] * len(sequences)), platform, platform.device)
        self.kv_by_layer: list[tuple[Tensor, Tensor]] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        self.kv_by_layer.append((key, value))
        return super().attend(query, key, value, options)

    def write_kv(self, kv_cache: KVCache, sequences: Iterable[PrefillSequence]) -> None:
        """After the forward pass, write the keys and values of each sequence's last tokens to its slots."""
        packed_indices, slots = [], []
        for sequence in sequences:
            packed_indices += self._indices_of[sequence.token_ids][-len(sequence.slots) :]
            slots += sequence.slots
        sources, slot_mapping = self._index_tensor([packed_indices, slots])
        for layer, (key, value) in enumerate(self.kv_by_layer):
            kv_cache.write(layer, slot_mapping, key.index_select(0, sources), value.index_select(0, sources))


class DecodeMetadata:
    """Each sequence's last token and any draft tokens, attending to the paged KV cache.

    `inputs` is `[5, num_tokens]`: each token's id, row of the block tables, position, KV cache slot and M-RoPE delta.
    With a paged attention kernel nothing here waits for the device, so a CUDA graph can capture the pass.
    """

    may_have_images = False

    def __init__(self, inputs: Tensor, block_tables: Tensor, kv_cache: KVCache, platform: Platform) -> None:
        self.token_ids, self._table_rows, self.positions, self._slot_mapping, self._rope_deltas = inputs
        self._context_lens = self.positions + 1
        self._block_tables = block_tables
        self._kv_cache = kv_cache
        self._platform = platform
        self._layer_indices = count()  # The layers attend in order.

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Write this layer's new keys and values to the cache, and run paged attention."""
        layer = next(self._layer_indices)
        self._kv_cache.write(layer, self._slot_mapping, key, value)
        keys, values = self._kv_cache.layers[layer]
        paged = PagedKVCache(keys, values, self._block_tables, self._table_rows, self._context_lens)
        if (output := self._platform.kernels.paged_attention(query, paged, options)) is not None:
            return output
        # With no paged kernel, gather the cached keys and values for ordinary variable-length attention.
        slots, varlen_metadata = self._gather_metadata
        keys, values = (cached.index_select(1, slots).transpose(0, 1) for cached in (keys, values))
        return self._platform.attention(query, keys, values, varlen_metadata, options)

    @cached_property
    def _gather_metadata(self) -> tuple[Tensor, VarlenMetadata]:
        """The distinct slots that the batch reads, and where each sequence's keys are among them."""
        tokens = zip(self._table_rows.tolist(), self._context_lens.tolist(), strict=True)
        sequences = [list(group) for _, group in groupby(tokens, key=lambda token: token[0])]
        query_lens = [len(sequence) for sequence in sequences]
        last_tokens = [sequence[-1] for sequence in sequences]
        rows, context_lens = self._table_rows.new_tensor(last_tokens).T
        positions = torch.arange(max(context_len for _, context_len in last_tokens), device=rows.device)
        padded_slots = self._block_tables[rows][:, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        slots, key_index = padded_slots[positions < context_lens[:, None]].unique(return_inverse=True)
        return slots, VarlenMetadata(query_lens, context_lens.tolist(), key_index)

    def mrope_positions(self, vision: VisionEmbedder) -> Tensor:
        """Return the M-RoPE positions, `[3, num_tokens]`. A text token has the same one on all three axes."""
        return (self.positions + self._rope_deltas).expand(3, -1)
