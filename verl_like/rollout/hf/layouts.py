"""The two kinds of forward pass: prefill over new sequences, and decode over the latest tokens of every sequence."""

from collections.abc import Iterable
from functools import cached_property
from itertools import count, groupby

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.models.packing import Packed
from verl_like.models.vision.embeddings import Vision
from verl_like.platforms import Platform
from verl_like.platforms.attention import AttentionOptions, Spans
from verl_like.platforms.kernels import BLOCK_SIZE, PagedKV
from verl_like.rollout.hf.cache import KVCache


class Prefill(Packed):
    """Whole sequences. It keeps each layer's keys and values."""

    def __init__(self, sequences: list[tuple[int, ...]], platform: Platform) -> None:
        super().__init__(Batch.of(sequences, [[0]] * len(sequences)), platform, platform.device)
        self.layers: list[tuple[Tensor, Tensor]] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        self.layers.append((key, value))
        return super().attend(query, key, value, options)

    def store(self, cache: KVCache, tails: Iterable[tuple[tuple[int, ...], list[int]]]) -> None:
        """Write each sequence's last tokens to the slots that are given with it."""
        places, slots = [], []
        for sequence, own in tails:
            places += self._places_of[sequence][-len(own) :]
            slots += own
        sources, targets = self._on_device([places, slots])
        for layer, (key, value) in enumerate(self.layers):
            cache.write(layer, targets, key.index_select(0, sources), value.index_select(0, sources))


class Decode:
    """Each sequence's last token, and perhaps a draft after it. With a paged kernel it never waits for the device.

    `tokens` is [5, tokens]: each one's id, row of the block tables, position, slot, and rotary position's shift.
    """

    may_have_images = False

    def __init__(self, tokens: Tensor, block_tables: Tensor, cache: KVCache, platform: Platform) -> None:
        self.token_ids, self._rows, self.positions, self._slots, self._shifts = tokens
        self._lengths, self._tables = self.positions + 1, block_tables
        self._cache, self._platform, self._layers = cache, platform, count()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        self._cache.write(layer := next(self._layers), self._slots, key, value)
        keys, values = self._cache.layers[layer]
        paged = PagedKV(keys, values, self._tables, self._rows, self._lengths)
        if (output := self._platform.kernels.paged_attention(query, paged, options)) is not None:
            return output
        slots, spans = self._gathering
        keys, values = (each.index_select(1, slots).transpose(0, 1) for each in (keys, values))
        return self._platform.attention(query, keys, values, spans, options)

    @cached_property
    def _gathering(self) -> tuple[Tensor, Spans]:
        """The slots that are read, and each sequence's among them."""
        pairs = zip(self._rows.tolist(), self._lengths.tolist(), strict=True)
        sequences = [list(tokens) for _, tokens in groupby(pairs, key=lambda pair: pair[0])]
        rows, lengths = self._rows.new_tensor([tokens[-1] for tokens in sequences]).T
        positions = torch.arange(max(tokens[-1][1] for tokens in sequences), device=rows.device)
        seen = self._tables[rows][:, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        slots, key_index = seen[positions < lengths[:, None]].unique(return_inverse=True)
        return slots, Spans(list(map(len, sequences)), lengths.tolist(), key_index)

    def grid_positions(self, vision: Vision) -> Tensor:
        return (self.positions + self._shifts).expand(3, -1)
