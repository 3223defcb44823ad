"""`ScanMetadata`: which token of a packed row follows which, and the plans by which a scan visits them."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch

_Plan = TypeVar("_Plan")


class Segment(NamedTuple):
    """An edge of the prefix tree: consecutive tokens of the packed row, which continue a prefix."""

    path: np.ndarray  # The indices in the row of the prefix's tokens, and then of its own.
    prefix_length: int


class ScanMetadata:
    """The segments of a packed row, in the row's order. A segment's prefix lies in earlier segments."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.segments = segments
        self.device = device
        self.num_tokens = sum(len(path) - prefix_length for path, prefix_length in segments)
        self._plans: dict[tuple[object, ...], Any] = {}

    @classmethod
    def from_lengths(cls, lengths: Sequence[int], device: torch.device) -> Self:
        """Describe sequences, none of them empty, that lie one after another and share nothing."""
        ends = accumulate(lengths)
        return cls(
            [Segment(np.arange(end - length, end), 0) for length, end in zip(lengths, ends, strict=True)], device
        )

    def plan(self, build: Callable[..., _Plan], *settings: object) -> _Plan:
        """Return `build(self, *settings)`. It is cached, since every layer uses the same."""
        if (case := (build, *settings)) not in self._plans:
            self._plans[case] = build(self, *settings)
        return self._plans[case]


class ChunkTree:
    """The row cut into chunks that start at positions 0, `size`, 2 * `size` and so on of each sequence, on the host.

    A segment that branches off inside a chunk has its own copy of that chunk, which repeats the tokens before the
    branch. So states are handed over only between chunks, and the tree is as high as the longest sequence has chunks,
    however often it branches. Chunks are sorted by level, which is their position over `size`.
    """

    def __init__(self, metadata: ScanMetadata, size: int) -> None:
        slots = np.empty(metadata.num_tokens, np.int64)
        tokens, levels, parents, last_chunks = [], [], [], []
        num_chunks = 0
        for path, prefix_length in metadata.segments:
            first_level, num_repeated = divmod(prefix_length, size)
            start = first_level * size
            count = -(-(len(path) - start) // size)
            tokens += [path[start:], np.full(-len(path) % size, -1)]
            levels.append(first_level + np.arange(count))
            first_parent = slots[path[start - 1]] // size if start else -1
            parents.append(np.append(first_parent, num_chunks + np.arange(count - 1)))
            slots[path[prefix_length:]] = num_chunks * size + num_repeated + np.arange(len(path) - prefix_length)
            num_chunks += count
            last_chunks.append(num_chunks - 1)

        order = np.argsort(np.concatenate(levels), kind="stable")
        renumber = np.append(np.argsort(order), -1)  # So that -1 stays.
        self.tokens = np.concatenate(tokens).reshape(-1, size)[order]  # Indices in the row, or -1 for padding.
        self.parents = renumber[np.concatenate(parents)[order]]  # The chunk before each, or -1.
        self.level_sizes: list[int] = np.bincount(np.concatenate(levels)).tolist()
        self.slots = renumber[slots // size] * size + slots % size  # Where each token is in the flattened `tokens`.
        self.last_chunks = renumber[last_chunks]  # Of each segment.
