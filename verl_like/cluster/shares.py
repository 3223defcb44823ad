"""A batch cut into data-parallel shares: dividing it on the way to the ranks, and joining their results."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, count, islice, pairwise
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from verl_like.batch import Batch, cpu_tensor

T = TypeVar("T")

DPAssignments = tuple[tuple[int, bool], ...]
"""Each rank's (dp_rank, is_output_rank). The ranks of one DP rank get the same share, and one of them outputs."""
Column = Tensor | list[Any]
PartialColumns = dict[str, tuple[Tensor, Column]]
"""Results for some rows of a batch. Each name has those rows' indices, and their per-sequence or per-token values."""


@dataclass(frozen=True)
class Shares:
    """The micro-batches of consecutive data-parallel ranks."""

    batch: Batch
    plan: list[list[list[int]]]  # For each share and micro-batch, its rows of `batch`.
    origins: Tensor  # The index that each row of `batch` has in the caller's batch.

    def divide(self, max_parts: int) -> list[Self]:
        """Divide the shares as `divide_evenly` does. Each part has only its own rows."""
        return [self] if len(self.plan) == 1 else [self._take(plan) for plan in divide_evenly(self.plan, max_parts)]

    def _take(self, plan: list[list[list[int]]]) -> Self:
        index = cpu_tensor([row for share in plan for rows in share for row in rows], torch.long)
        new_rows = count()
        renumbered = [[list(islice(new_rows, len(rows))) for rows in share] for share in plan]
        return type(self)(self.batch.select(index), renumbered, self.origins[index])

    def select_micro_batches(self) -> list[Batch]:
        """The micro-batches of a single share."""
        [share] = self.plan
        return [self.batch.select(cpu_tensor(rows, torch.long)) for rows in share]

    def join_results(self, results: list[Mapping[str, Column]]) -> PartialColumns:
        """Join the columns that were computed for each micro-batch of a single share."""
        [share] = self.plan
        origins = (self.origins[cpu_tensor(rows, torch.long)] for rows in share)
        return join_columns(
            {name: (rows, values) for name, values in columns.items()}
            for rows, columns in zip(origins, results, strict=True)
        )


def count_shares(assignments: DPAssignments) -> int:
    """The data-parallel size."""
    return sum(is_output_rank for _, is_output_rank in assignments)


def divide_evenly(items: list[T], max_parts: int) -> list[list[T]]:
    """Cut a list into as many consecutive parts as it can fill, up to `max_parts`. Their sizes differ by at most 1."""
    num_parts = min(len(items), max_parts)
    bounds = (len(items) * part // num_parts for part in range(num_parts + 1))
    return [items[start:stop] for start, stop in pairwise(bounds)]


def join_columns(results: Iterable[PartialColumns]) -> PartialColumns:
    """Concatenate results for different rows."""
    parts_by_name: dict[str, list[tuple[Tensor, Column]]] = {}
    for columns in results:
        for name, part in columns.items():
            parts_by_name.setdefault(name, []).append(part)
    return {name: _concatenate(parts) for name, parts in parts_by_name.items()}


def _concatenate(parts: list[tuple[Tensor, Column]]) -> tuple[Tensor, Column]:
    if len(parts) == 1:
        return parts[0]
    rows, values = zip(*parts, strict=True)
    return torch.cat(rows), torch.cat(values) if isinstance(values[0], Tensor) else list(chain.from_iterable(values))


def assemble_column(batch: Batch, rows: Tensor, values: Column) -> Column:
    """Build a whole column of a batch from some rows' values. The others get zeros, or None in a list."""
    if not isinstance(values, Tensor):
        return list(map(dict(zip(rows.tolist(), values, strict=True)).get, range(len(batch))))
    if len(values) == len(rows):
        return values.new_zeros(len(batch), *values.shape[1:]).index_copy_(0, rows, values)
    return batch.tokens_of(rows).scatter(values, values.new_zeros(batch.token_count, *values.shape[1:]))
