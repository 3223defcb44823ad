"""Dispatch decorators: how a call on a worker group is scattered to its ranks, and how their results are collected.

They play the part of verl's `@register(dispatch_mode=...)`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from verl_like.batch import Batch, cpu_tensor
from verl_like.cluster.micro_batches import MicroBatchSpec, plan_micro_batches

Method = TypeVar("Method", bound=Callable[..., Any])
Arguments = tuple[Any, ...]
Dispatch = tuple[list[Arguments], Callable[[list[Any]], Any]]
"""The arguments of ranks 0, 1 and so on, and the function that collects their results into one."""


def _dispatch_mode(scatter: Callable[[int, Arguments], Dispatch]) -> Callable[[Method], Method]:
    """Turn a scatter function into a decorator, which stores it on a worker's method for `WorkerGroup` to find."""

    def decorate(method: Method) -> Method:
        vars(method)["scatter"] = scatter
        return method

    return decorate


@_dispatch_mode
def broadcast(world_size: int, arguments: Arguments) -> Dispatch:
    """Run the method on every rank with the same arguments (verl's ONE_TO_ALL). The caller gets a list of results."""
    return [arguments] * world_size, list


@_dispatch_mode
def rank_zero(world_size: int, arguments: Arguments) -> Dispatch:
    """Run the method on rank 0 only. The caller gets that rank's result."""
    return [arguments], lambda results: results[0]


@_dispatch_mode
def split_by_tokens(world_size: int, arguments: Arguments) -> Dispatch:
    """Run the method on each data-parallel rank's micro-batches (verl's DP_COMPUTE_PROTO).

    The caller passes (batch, spec, ...). The method gets (micro_batches, ...), and returns a dict of columns for each
    micro-batch. The caller gets whole columns in the batch's order, with zeros where a micro-batch lacks a column.
    """
    batch: Batch
    spec: MicroBatchSpec
    batch, spec, *other_arguments = arguments
    dp_assignments = spec.dp_assignments or [(rank, True) for rank in range(world_size)]
    dp_size = len([dp_rank for dp_rank, is_output_rank in dp_assignments if is_output_rank])
    rows_by_dp_rank = [
        [cpu_tensor(rows, torch.long) for rows in micro_batches]
        for micro_batches in plan_micro_batches(batch, dp_size, spec)
    ]

    def collect(results: list[list[dict[str, Tensor]]]) -> dict[str, Tensor]:
        parts_by_column: dict[str, list[tuple[Tensor, Tensor]]] = {}
        for (dp_rank, is_output_rank), result in zip(dp_assignments, results, strict=True):
            if not is_output_rank:
                continue
            for rows, columns in zip(rows_by_dp_rank[dp_rank], result, strict=True):
                for name, values in columns.items():
                    parts_by_column.setdefault(name, []).append((rows, values))
        return {name: _assemble_column(batch, parts) for name, parts in parts_by_column.items()}

    arguments_by_dp_rank = [
        ([batch.select(rows) for rows in micro_batches], *other_arguments) for micro_batches in rows_by_dp_rank
    ]
    return [arguments_by_dp_rank[dp_rank] for dp_rank, _ in dp_assignments], collect


def _assemble_column(batch: Batch, parts: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Build a `[num_sequences, ...]` or `[num_response_tokens, ...]` column from each micro-batch's (rows, values)."""
    rows = torch.cat([rows for rows, _ in parts])
    values = torch.cat([values for _, values in parts])
    if len(values) == len(rows):
        return values.new_zeros(len(batch), *values.shape[1:]).index_copy(0, rows, values)
    return batch.tokens_of(rows).scatter(values, values.new_zeros(batch.token_count, *values.shape[1:]))
