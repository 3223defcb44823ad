"""The decoders, which continue many sequences by one token each: from Transformers' cache, or else from their start."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from verl_like.platforms.transfer import upload
from verl_like.rollout.hf.unpacked.cache_layout import CacheLayout, map_leaves
from verl_like.rollout.hf.unpacked.forward import ModelForward

PassHook = Callable[[dict[Any, tuple[int, int]]], None]
"""Is told after each forward pass where each key's tokens were: in which row, and how many from its start."""


class Batching(Enum):
    """Which sequences may share a cache, and so a forward pass."""

    ANY_LENGTHS = "all sequences together"
    EQUAL_LENGTHS = "only sequences of equal length together"
    NONE = "one sequence at a time"


class Decoder(Protocol):
    """Keeps sequences by the caller's keys."""

    batching: Batching
    on_pass: PassHook | None

    def prefill(self, keys: Sequence[Hashable], token_ids: Sequence[int]) -> Tensor:
        """Start a sequence of these tokens for each key. They run once. Returns the next logits, `[vocab_size]`."""

    def decode(self, token_by_key: Mapping[Any, int], paused: Collection[Hashable] = ()) -> dict[Any, Tensor]:
        """Append a token to each of these sequences, and return their next logits.

        All others are forgotten, but for the `paused`. Those must not share a pass with these, as `batching` tells.
        """

    def count_bytes(self, length: int, dtype: torch.dtype) -> int:
        """Return how much memory a sequence of this length may take, if the model computes in `dtype`."""


@dataclass
class _Row:
    key: Hashable
    length: int  # The tokens that the cache has.
    mrope_delta: int


@dataclass
class _Cohort:
    """Sequences that share a cache, in the order of its rows."""

    rows: list[_Row]
    cache: Any
    is_batchable: bool

    @property
    def width(self) -> int:
        return max(row.length for row in self.rows)


class CachedDecoder:
    """The `Decoder` that prefills each prompt alone, and then joins the caches.

    So no padding ever runs through a layer, where a recurrence would take it in. Padding exists only as masked keys.
    """

    def __init__(self, forward: ModelForward, layout: CacheLayout, batching: Batching, gives_positions: bool) -> None:
        """Without `gives_positions`, the model derives the positions from its cache."""
        self.batching = batching
        self.on_pass: PassHook | None = None
        self._forward = forward
        self._layout = layout
        self._gives_positions = gives_positions
        self._cohorts: list[_Cohort] = []

    def prefill(self, keys: Sequence[Hashable], token_ids: Sequence[int]) -> Tensor:
        logits, cache = self._forward.prefill([token_ids])
        if self.on_pass:
            self.on_pass(dict.fromkeys(keys, (0, len(token_ids))))
        mrope_delta = self._forward.read_mrope_delta()
        rows = [_Row(key, len(token_ids), mrope_delta) for key in keys]
        if self.batching is not Batching.NONE and self._layout.describes(cache):
            self._cohorts.append(_Cohort(rows, self._select(cache, [0] * len(rows), 1), is_batchable=True))
        else:
            self._cohorts += [_Cohort([row], map_leaves(cache, _clone), is_batchable=False) for row in rows]
        return logits[0].clone()  # A view might keep the logits of the whole prompt alive.

    def decode(self, token_by_key: Mapping[Any, int], paused: Collection[Hashable] = ()) -> dict[Any, Tensor]:
        self._drop_other_rows({*token_by_key, *paused})
        if len(self._cohorts) > 1:
            self._join_cohorts()
        logits_by_key: dict[Any, Tensor] = {}
        for cohort in self._cohorts:
            keys = [row.key for row in cohort.rows]
            if keys[0] not in token_by_key:
                continue
            positions = [row.length + row.mrope_delta for row in cohort.rows] if self._gives_positions else None
            for row in cohort.rows:
                row.length += 1
            token_ids, lengths = [token_by_key[key] for key in keys], [row.length for row in cohort.rows]
            logits, cohort.cache = self._forward.decode(
                token_ids, lengths, cohort.cache, positions, is_masked=self._layout.has_length
            )
            if self.on_pass:
                self.on_pass({key: (row, 1) for row, key in enumerate(keys)})
            logits_by_key.update(zip(keys, logits, strict=True))
        return logits_by_key

    def count_bytes(self, length: int, dtype: torch.dtype) -> int:
        # While rows are joined or dropped, the old cache and the new one both exist.
        return 2 * (self._layout.bytes_per_row + length * self._layout.numel_per_token * dtype.itemsize)

    def _drop_other_rows(self, keys: Collection[Hashable]) -> None:
        self._cohorts = [cohort for cohort in self._cohorts if any(row.key in keys for row in cohort.rows)]
        for cohort in self._cohorts:
            kept = [index for index, row in enumerate(cohort.rows) if row.key in keys]
            if len(kept) < len(cohort.rows):
                old_width = cohort.width
                cohort.cache = self._select(cohort.cache, kept, len(cohort.rows))
                cohort.rows = [cohort.rows[index] for index in kept]
                # Or else new rows could keep the padding alive, until the width passes the model's last position.
                if cohort.width < old_width:
                    cohort.cache = self._layout.trim(cohort.cache, old_width, cohort.width)

    def _join_cohorts(self) -> None:
        ignore_width = self.batching is Batching.ANY_LENGTHS
        candidates: dict[int, list[_Cohort]] = {}
        for cohort in sorted(self._cohorts, key=lambda each: -each.width):
            if cohort.is_batchable:
                candidates.setdefault(0 if ignore_width else cohort.width, []).append(cohort)
        self._cohorts = [cohort for cohort in self._cohorts if not cohort.is_batchable]
        for cohorts in candidates.values():
            self._cohorts += cohorts if len(cohorts) == 1 else self._join_alike(cohorts, ignore_width)

    def _join_alike(self, cohorts: list[_Cohort], ignore_width: bool) -> list[_Cohort]:
        alike: dict[tuple[Any, ...], list[_Cohort]] = {}
        for cohort in cohorts:
            alike.setdefault(self._layout.signature(cohort.cache, ignore_width), []).append(cohort)
        joined = []
        for group in alike.values():
            cache = group[0].cache if len(group) == 1 else self._layout.join([cohort.cache for cohort in group])
            joined.append(_Cohort([row for cohort in group for row in cohort.rows], cache, is_batchable=True))
        return joined

    def _select(self, cache: Any, rows: list[int], num_rows: int) -> Any:
        return self._layout.select(cache, upload([np.array(rows)], self._forward.device)[0], num_rows)


class UncachedDecoder:
    """The `Decoder` for a model that has no cache that works: each step runs the whole sequences again."""

    batching = Batching.ANY_LENGTHS

    def __init__(self, forward: ModelForward, max_tokens_per_pass: int) -> None:
        self._forward = forward
        self._max_tokens_per_pass = max_tokens_per_pass
        self.on_pass: PassHook | None = None
        self._sequences: dict[Hashable, tuple[int, ...]] = {}

    def prefill(self, keys: Sequence[Hashable], token_ids: Sequence[int]) -> Tensor:
        self._sequences |= dict.fromkeys(keys, tuple(token_ids))
        logits = self._compute_last_logits([token_ids])[0]
        if self.on_pass:
            self.on_pass(dict.fromkeys(keys, (0, len(token_ids))))
        return logits

    def decode(self, token_by_key: Mapping[Any, int], paused: Collection[Hashable] = ()) -> dict[Any, Tensor]:
        self._sequences = sequences = {key: (*self._sequences[key], token) for key, token in token_by_key.items()}
        remaining = sorted(sequences, key=lambda key: -len(sequences[key]))
        logits_by_key: dict[Any, Tensor] = {}
        while remaining:
            batch_size = max(self._max_tokens_per_pass // len(sequences[remaining[0]]), 1)
            keys, remaining = remaining[:batch_size], remaining[batch_size:]
            logits_by_key.update(zip(keys, self._compute_last_logits([sequences[key] for key in keys]), strict=True))
            if self.on_pass:
                self.on_pass({key: (row, len(sequences[key])) for row, key in enumerate(keys)})
        return logits_by_key

    def count_bytes(self, length: int, dtype: torch.dtype) -> int:
        return 0

    def _compute_last_logits(self, sequences: list[Sequence[int]]) -> Tensor:
        last_tokens = np.array([range(len(sequences)), [len(ids) - 1 for ids in sequences]])
        rows, columns = upload([last_tokens], self._forward.device)[0]
        return self._forward.run_uncached(sequences)[rows, columns].float()


def _clone(_: Any, leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
