"""The methods of torch's ProcessGroup, through which every function of `torch.distributed` reaches a backend."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from typing import Any

import torch.distributed as dist

from verl_like.compat.torch import TORCH

# The older names of the methods that torch has renamed, with the names that this package knows them by.
_RENAMED = {
    "_allgather_base": "all_gather_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "_reduce_scatter_base": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
    "_start_coalescing": "start_coalescing",
}
_METHODS = (
    *_RENAMED,
    *_RENAMED.values(),
    *("allreduce", "allreduce_coalesced", "allgather", "allgather_coalesced", "reduce_scatter", "alltoall"),
    *("broadcast", "reduce", "gather", "scatter", "barrier", "send", "recv", "recv_anysource"),
)


@contextmanager
def intercept_collectives(on_call: Callable[..., Any], on_batch: Callable[..., Any]) -> Iterator[None]:
    """Replace each communicating method by `on_call(name, method, group, *arguments)`, until the block ends.

    `dist.batch_isend_irecv` becomes `on_batch(function, operations)`. Torch's own hooks on a process group exist only
    for NCCL, run after a collective has ended, and cannot refuse one.
    """

    def call(group: Any, name: str, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return on_call(name, method, group, *arguments, **keywords)

    with ExitStack() as stack:
        for name in _METHODS:
            if method := getattr(dist.ProcessGroup, name, None):
                replacement = partialmethod(call, _RENAMED.get(name, name), method)
                stack.enter_context(TORCH.patched(dist.ProcessGroup, name, replacement))
        stack.enter_context(TORCH.patched(dist, "batch_isend_irecv", partial(on_batch, dist.batch_isend_irecv)))
        yield


def get_collective_method(group: Any, name: str) -> Callable[..., Any]:
    """Return a group's method by the name that `intercept_collectives` gave it."""
    older = next((old for old, new in _RENAMED.items() if new == name), name)
    return getattr(group, name, None) or TORCH.get(group, older)


def find_process_group(name: str) -> Any:
    """Return this process's group of that `group_name`."""
    return TORCH.get(dist.distributed_c10d, "_resolve_process_group")(name)


def is_native_thread() -> bool:
    """Whether a library's C++ started this thread, as it does those that run the backward pass on an accelerator."""
    return isinstance(threading.current_thread(), threading._DummyThread)
