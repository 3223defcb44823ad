"""Decorators that say how a call on a group reaches its ranks, and how their answers become one."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from verl_like.batch import Batch, host_tensor
from verl_like.cluster.micro_batches import Split, plan

Method = TypeVar("Method", bound=Callable[..., Any])
Arguments = tuple[Any, ...]
Scattered = tuple[list[Arguments], Callable[[list[Any]], Any]]
"""The arguments of ranks 0, 1 and so on, and what joins their answers."""


def _dispatched_by(scatter: Callable[[int, Arguments], Scattered]) -> Callable[[Method], Method]:
    def mark(method: Method) -> Method:
        vars(method)["scatter"] = scatter
        return method

    return mark


@_dispatched_by
def broadcast(ranks: int, arguments: Arguments) -> Scattered:
    """Every rank gets the same arguments. Returns a list of their answers."""
    return [arguments] * ranks, list


@_dispatched_by
def rank_zero(ranks: int, arguments: Arguments) -> Scattered:
    """Only the first rank runs."""
    return [arguments], lambda answers: answers[0]


@_dispatched_by
def split_by_tokens(ranks: int, arguments: Arguments) -> Scattered:
    """Called as (batch, split, ...), it runs as (micro_batches, ...) and returns a dict of columns for each.

    The caller gets whole columns, in the batch's order. Where a micro-batch lacks a column, it is 0.
    """
    batch: Batch
    split: Split
    batch, split, *rest = arguments
    seats = split.seats or [(rank, True) for rank in range(ranks)]
    shares = plan(batch, sum(answers for _, answers in seats), split)
    schedule = [[host_tensor(rows, torch.long) for rows in share] for share in shares]

    def join(answers: list[list[dict[str, Tensor]]]) -> dict[str, Tensor]:
        pieces: dict[str, list[tuple[Tensor, Tensor]]] = {}
        for (share, counts), answer in zip(seats, answers, strict=True):
            for rows, columns in zip(schedule[share], answer, strict=True) if counts else ():
                for name, values in columns.items():
                    pieces.setdefault(name, []).append((rows, values))
        return {name: _assemble(batch, parts) for name, parts in pieces.items()}

    by_share = [([batch.select(rows) for rows in share], *rest) for share in schedule]
    return [by_share[share] for share, _ in seats], join


def _assemble(batch: Batch, parts: list[tuple[Tensor, Tensor]]) -> Tensor:
    rows, values = (torch.cat(side) for side in zip(*parts, strict=True))
    if len(values) == len(rows):
        return values.new_zeros(len(batch), *values.shape[1:]).index_copy(0, rows, values)
    return values.new_zeros(batch.token_count, *values.shape[1:]).index_copy(0, batch.tokens_of(rows), values)
