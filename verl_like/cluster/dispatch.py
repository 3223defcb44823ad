"""Dispatch decorators: how a call on a worker group is scattered to its ranks, and how their results are collected.

They play the part of verl's `@register(dispatch_mode=...)`.
"""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from verl_like.cluster.group import PlannedBatch, WorkerGroup
from verl_like.cluster.shares import Column

Method = TypeVar("Method", bound=Callable[..., Any])
Arguments = tuple[Any, ...]


def _dispatch_mode(dispatch: Callable[[WorkerGroup, str, Arguments], Awaitable[Any]]) -> Callable[[Method], Method]:
    """Turn a way to call a group into a decorator, which stores it on a worker's method for `WorkerGroup` to find."""

    def decorate(method: Method) -> Method:
        vars(method)["dispatch_mode"] = dispatch
        return method

    return decorate


@_dispatch_mode
async def broadcast(group: WorkerGroup, method: str, arguments: Arguments) -> list[Any]:
    """Run the method on every rank with the same arguments (verl's ONE_TO_ALL). The caller gets a list of results."""
    return await group.on_all_ranks(method, *arguments)


@_dispatch_mode
async def rank_zero(group: WorkerGroup, method: str, arguments: Arguments) -> Any:
    """Run the method on rank 0 only. The caller gets that rank's result."""
    return await group.on_rank(0, method, *arguments)


@_dispatch_mode
async def split_by_tokens(group: WorkerGroup, method: str, arguments: Arguments) -> dict[str, Column]:
    """Run the method on each data-parallel rank's micro-batches (verl's DP_COMPUTE_PROTO).

    The caller passes (batch, spec, ...), or in place of those two what `WorkerGroup.plan` has made of them. The method
    gets (micro_batches, ...), and returns a dict of columns for each micro-batch. The caller gets whole columns in the
    batch's order, with zeros where a micro-batch lacks a column.
    """
    if not isinstance(arguments[0], PlannedBatch):
        arguments = (group.plan(*arguments[:2]), *arguments[2:])
    return await group.on_shares(method, *arguments)
