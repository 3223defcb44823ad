"""CUDA graphs: a function's kernels, recorded once and launched again as one."""

import gc
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


class NotCapturable(Exception):
    """Its message says why. The function can still be called."""


class GraphPool:
    """Graphs that share their memory, so an output lasts until any of them is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._memory = _capture_stream(device), torch.cuda.graph_pool_handle()

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """The function is called several times, and must give the same each time."""
        graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream):
                # A kernel's first call compiles and checks it, which waits for the device.
                if (expected := _without_waiting(function)) is None and (
                    expected := _without_waiting(function)
                ) is None:
                    raise NotCapturable("the model's forward pass waits for the device")
                output = _record(graph, self._memory, function)
                graph.replay()
                if (output - expected).float().norm() > 0.05 * expected.float().norm():
                    raise NotCapturable("a graph's result differed from the model's")
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # If it is the model's own, the pass without a graph raises it again.
            raise NotCapturable(f"a capture failed: {str(error).splitlines()[0]}") from None
        finally:
            caller.wait_stream(self._stream)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@cache
def _capture_stream(device: torch.device) -> Any:
    """One for the process, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def _without_waiting(function: Callable[[], Tensor]) -> Tensor | None:
    """Its result, or None if it synchronized. That would break a capture, and leave torch unable to start another."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = function()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return None if any("called a synchronizing" in str(each.message) for each in caught) else result


def _record(graph: Any, memory: Any, function: Callable[[], Tensor]) -> Tensor:
    """`torch.cuda.graph` would also empty the allocator's cache, each time."""
    was_collecting = gc.isenabled()
    gc.disable()  # A finalizer might call CUDA.
    graph.capture_begin(memory, capture_error_mode="thread_local")
    try:
        return function()
    finally:
        if was_collecting:
            gc.enable()
        graph.capture_end()
