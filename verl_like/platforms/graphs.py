"""CUDA graphs for decoding: a function's kernel launches, captured once and replayed as one."""

import gc
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

DryRun = Callable[[], AbstractContextManager[object]]
"""Opens a block in which a function that advances a state leaves it alone, and so can be called repeatedly."""


class GraphCaptureError(Exception):
    """A function cannot be captured in a graph, for the reason in the message. It can still run eagerly."""


class GraphPool(Protocol):
    """Graphs that share their memory, so an output is valid only until any of them is replayed."""

    def capture(self, function: Callable[[], Tensor], dry_run: DryRun = nullcontext) -> Callable[[], Tensor]:
        """Return a function that repeats `function`'s work on the same input tensors, whatever they then hold.

        Either call may raise `GraphCaptureError`. Each call of the result does the work once outside of `dry_run`.
        """


class CUDAGraphPool:
    """The `GraphPool` of CUDA graphs."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _get_capture_stream(device)
        self._mempool = torch.cuda.graph_pool_handle()

    def capture(self, function: Callable[[], Tensor], dry_run: DryRun = nullcontext) -> Callable[[], Tensor]:
        """Capture `function`, and return a function that replays it.

        `function` is called several times in a dry run, and must return the same values each time.
        """
        with dry_run():  # On the caller's stream, which a failed capture leaves usable.
            return self._capture(function)

    def _capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        caller_stream = torch.cuda.current_stream()
        self._stream.wait_stream(caller_stream)
        try:
            with torch.cuda.stream(self._stream):
                expected = _run_if_sync_free(function)
                if expected is None:  # A kernel's first call compiles and checks it, which synchronizes.
                    expected = _run_if_sync_free(function)
                if expected is None:
                    raise GraphCaptureError("the model's forward pass waits for the device")
                output = _capture_graph(graph, self._mempool, function)
                graph.replay()
                if (output - expected).float().norm() > 0.05 * expected.float().norm():
                    raise GraphCaptureError("a graph's result differed from the model's")
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # If the error is the model's own, the eager pass raises it again.
            raise GraphCaptureError(f"a capture failed: {str(error).splitlines()[0]}") from None
        finally:
            caller_stream.wait_stream(self._stream)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@cache
def _get_capture_stream(device: torch.device) -> Any:
    """Return the process's one capture stream, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def _run_if_sync_free(function: Callable[[], Tensor]) -> Tensor | None:
    """Run `function`, and return its result, or None if it made the host wait for the device.

    Such a sync would break a capture, and leave torch unable to start another.
    """
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = function()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return None if any("called a synchronizing" in str(warning.message) for warning in caught) else result


def _capture_graph(graph: Any, mempool: Any, function: Callable[[], Tensor]) -> Tensor:
    """Capture `function` as `torch.cuda.graph` does, but without emptying the allocator's cache each time."""
    was_collecting = gc.isenabled()
    gc.disable()  # A finalizer might call CUDA.
    graph.capture_begin(mempool, capture_error_mode="thread_local")
    try:
        return function()
    finally:
        if was_collecting:
            gc.enable()
        graph.capture_end()
