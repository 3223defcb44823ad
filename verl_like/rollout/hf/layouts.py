"""The two kinds of forward pass: over new prompts, and over the latest tokens of every sequence."""

from collections import Counter
from functools import partial

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.models.packing import Packed
from verl_like.models.vision import Vision
from verl_like.platforms import Platform
from verl_like.platforms.attention import AttentionOptions, attention_scores
from verl_like.platforms.kernels import Cached
from verl_like.rollout.hf.cache import KVCache


class Prefill(Packed):
    """Whole prompts. It keeps each layer's keys and values."""

    def __init__(self, prompts: list[tuple[int, ...]], platform: Platform) -> None:
        super().__init__(Batch.of(prompts, [[0]] * len(prompts)), platform, platform.device)
        self.layers: list[tuple[Tensor, Tensor]] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        self.layers.append((key, value))
        return super().attend(query, key, value, options)

    def store(self, prompt: tuple[int, ...], cache: KVCache, row: int) -> None:
        places = self._on_device(self._places_of[prompt])
        for computed, cached in zip(self.layers, cache.layers, strict=True):
            for source, target in zip(computed, cached, strict=True):
                target[row, :, : len(prompt)] = source.index_select(0, places).transpose(0, 1)


class Decode:
    """Each sequence's last token, and perhaps a draft after it. All the tokens of a prompt's sequences attend to it in
    one product, which reads it once.
    """

    def __init__(
        self,
        fed: list[list[int]],
        cached: list[int],
        prompt_rows: list[int],
        prompt_lengths: list[int],
        caches: tuple[KVCache, KVCache],
        platform: Platform,
    ) -> None:
        device, self._kernels = platform.device, platform.kernels
        on_device = partial(torch.tensor, dtype=torch.long, device=device)
        rows = [row for row, tokens in enumerate(fed) for _ in tokens]
        self._prompt_width, self._response_width = caches[0].width, caches[1].width
        self._layers = zip(caches[0].layers, caches[1].layers, strict=True)
        self._biases: dict[int | None, Tensor] = {}
        self.shifts = [0] * len(rows)

        self.token_ids, self._rows = on_device([token for tokens in fed for token in tokens]), on_device(rows)
        self._place = on_device([first + at for first, own in zip(cached, fed, strict=True) for at in range(len(own))])
        self._prompt_length = on_device([prompt_lengths[prompt_rows[row]] for row in rows])
        self.positions = self._prompt_length + self._place
        self._prompt_rows, self._length = on_device([prompt_rows[row] for row in rows]), self._place + 1
        self._by_prompt = _Table([prompt_rows[row] for row in rows], len(prompt_lengths), device)
        self._by_sequence = _Table(rows, len(fed), device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        shared, own = next(self._layers)
        own[0][self._rows, :, self._place], own[1][self._rows, :, self._place] = key, value
        seen = Cached(shared[0], shared[1], self._prompt_rows, self._prompt_length)
        output = self._kernels.cached_attention(query, seen, Cached(own[0], own[1], self._rows, self._length), options)
        if output is not None:
            return output
        sides = (self._by_prompt, shared), (self._by_sequence, own)

        query = query.unflatten(1, (key.shape[1], -1))  # [tokens, key heads, sharing heads, size]
        scores = torch.cat(
            [
                table.tokens(attention_scores(table.of(query), keys[: table.rows], options))
                for table, (keys, _) in sides
            ],
            -1,
        )
        probs = scores.add_(self._bias(options.window, scores)).softmax(-1)
        parts = probs.split([self._prompt_width, self._response_width], -1)
        on_prompt, on_own = (
            table.tokens(table.of(part) @ values[: table.rows])
            for part, (table, (_, values)) in zip(parts, sides, strict=True)
        )
        return (on_prompt + on_own).flatten(1, 2)

    def grid_positions(self, vision: Vision) -> Tensor:
        return (self.positions + self.positions.new_tensor(self.shifts)).expand(3, -1)

    def _bias(self, window: int | None, like: Tensor) -> Tensor:
        if window not in self._biases:
            length, position = self._prompt_length[:, None], self.positions[:, None]
            in_prompt = torch.arange(self._prompt_width, device=like.device).expand(len(like), -1)
            in_response = torch.arange(self._response_width, device=like.device) + length
            visible = torch.cat([in_prompt < length, in_response <= position], 1)
            if window:
                visible &= torch.cat([in_prompt, in_response], 1) > position - window
            self._biases[window] = like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)[:, None, None]
        return self._biases[window]


class _Table:
    """Tokens, seated by the row of a cache that each reads. Empty seats are never read back."""

    def __init__(self, row_of_token: list[int], rows: int, device: torch.device) -> None:
        seen, ranks = Counter[int](), []
        for row in row_of_token:
            ranks.append(seen[row])
            seen[row] += 1
        self.rows, self._width = rows, max(seen.values())
        self._is_plain = row_of_token == list(range(rows))
        if not self._is_plain:
            seats = [row * self._width + rank for row, rank in zip(row_of_token, ranks, strict=True)]
            self._seat, tokens = torch.tensor(seats, device=device), torch.arange(len(seats), device=device)
            self._seated = tokens.new_zeros(rows * self._width).index_copy(0, self._seat, tokens)

    def of(self, tokens: Tensor) -> Tensor:
        """[tokens, key heads, sharing heads, n] to [rows, key heads, seats * sharing heads, n]."""
        if self._is_plain:
            return tokens
        return tokens.index_select(0, self._seated).unflatten(0, (self.rows, -1)).transpose(1, 2).flatten(2, 3)

    def tokens(self, table: Tensor) -> Tensor:
        if self._is_plain:
            return table
        return table.unflatten(2, (self._width, -1)).transpose(1, 2).flatten(0, 1).index_select(0, self._seat)
