"""The CPU's counterpart of CUDA graphs: a decode pass's kernel calls, recorded once and replayed with no model code.

A small model's decode pass otherwise spends much of its time in Python, on one core, while the others wait.
"""

import logging
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from verl_like.compat.torch import intercept_operators
from verl_like.platforms.cpu.native import record_calls
from verl_like.platforms.graphs import DryRun, GraphCaptureError

logger = logging.getLogger(__name__)

_EAGER_PASSES = 3  # Before a capture, which costs about as much as their Python. Many batch sizes last no longer.
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}  # These run no operator on a CPU.


class CPUGraphPool:
    """Graphs that share their buffers, so an output is valid only until any of them runs again."""

    def __init__(self) -> None:
        self._buffers = _BufferPool()
        self._is_capturable = True
        self._is_checked = False

    def capture(self, function: Callable[[], Tensor], dry_run: DryRun = nullcontext) -> Callable[[], Tensor]:
        """Return a function with the same results, which is a graph's replay once it has been called a few times."""
        return partial(self._run, _Graph(function, self._buffers), dry_run)

    def _run(self, graph: "_Graph", dry_run: DryRun) -> Tensor:
        graph.num_passes += 1
        if graph.num_passes <= _EAGER_PASSES or not self._is_capturable:
            return graph.function()
        if graph.output is None:
            output = graph.record()
            if graph.refusal:
                logger.debug("Decoding without graphs, since the model calls %s.", graph.refusal)
                self._is_capturable = False
            return output
        if not self._is_checked:  # On other inputs than the capture's, so that a value that was baked in shows.
            with dry_run():
                graph.replay()
                if not torch.allclose(graph.output, graph.function(), rtol=0, atol=0, equal_nan=True):
                    raise GraphCaptureError("a graph's result differed from the model's")
            self._is_checked = True
        graph.replay()
        return graph.output


class _BufferPool:
    """A caching allocator. A buffer is lent again once the tensors on it are dead, so that few stay in use."""

    def __init__(self) -> None:
        self._by_address: dict[int | None, Tensor] = {}
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def empty_like(self, tensor: Tensor) -> Tensor:
        """Return a tensor of the same layout, on one of the buffers."""
        size = 2 ** max(tensor.untyped_storage().nbytes() - 1, 63).bit_length()
        free = self._free[size]
        buffer = free.pop() if free else torch.empty(size, dtype=torch.uint8, device="cpu")
        self._by_address[buffer.data_ptr()] = buffer
        lease = buffer.numpy()  # The storage made from it keeps it alive.
        weakref.finalize(lease, free.append, buffer)
        return _view_like(torch.from_numpy(lease), tensor)

    def holds(self, value: Any) -> bool:
        """Whether the value is a tensor on one of the buffers."""
        return _address(value) in self._by_address

    def without_lease(self, value: Any) -> Any:
        """Replace each tensor on a buffer, in nested lists, by one of the same memory that lets it be lent again."""
        if type(value) in (list, tuple):
            return type(value)(map(self.without_lease, value))
        return _view_like(self._by_address[_address(value)], value) if self.holds(value) else value


class _Graph(TorchFunctionMode):
    """The calls of torch's operators and of our kernels that one pass makes, with their arguments."""

    def __init__(self, function: Callable[[], Tensor], buffers: _BufferPool) -> None:
        self.function = function
        self.num_passes = 0
        self.output: Tensor | None = None  # Once it is recorded. Each replay overwrites it.
        self.refusal: str | None = None  # A call through which the pass's course may depend on its inputs.
        self._buffers = buffers
        self._calls: list[Callable[[], object]] = []
        self._kernel_args: list[Any] = []  # Kept alive, since a kernel has only their addresses.

    def record(self) -> Tensor:
        """Run the pass, and return its output."""
        self._calls.clear()
        with record_calls(self._add_kernel_call), self, intercept_operators(self._run_operator):
            output = self.function()
        self.output = output = self._buffers.without_lease(output)
        return output

    def replay(self) -> None:
        """Make the recorded calls again, on what the inputs now hold."""
        for call in self._calls:
            call()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_READS:
            self.refusal = func.__name__
        return func(*args, **kwargs or {})

    def _add_kernel_call(self, call: Callable[[], object], args: tuple[Any, ...]) -> None:
        self._calls.append(call)
        self._kernel_args += [each for each in args if not self._buffers.holds(each)]

    def _run_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if operator.is_view:
            return result
        results = list(result) if isinstance(result, tuple | list) else [result]
        if _depends_on_values(operator, args) or not all(isinstance(each, Tensor) for each in results):
            self.refusal = str(operator)
        if self.refusal:
            return result

        given = {_address(each) for each in (*args, *kwargs.values())}
        targets = {}
        for index, tensor in enumerate(results):
            if _address(tensor) not in given:
                results[index] = self._buffers.empty_like(tensor).copy_(tensor)
                targets[index] = self._buffers.without_lease(results[index])
        if operator.overloadpacket.__name__ not in _ALLOCATIONS:
            options = {name: self._buffers.without_lease(value) for name, value in kwargs.items()}
            call = partial(operator, *self._buffers.without_lease(args), **options)
            self._calls.append(partial(_call_into, call, targets) if targets else call)
        return results[0] if isinstance(result, Tensor) else type(result)(results)


def _call_into(call: Callable[[], Any], targets: dict[int, Tensor]) -> None:
    """Call an operator, and copy its results to where the later calls read them."""
    result = call()
    for index, target in targets.items():
        target.copy_(result if isinstance(result, Tensor) else result[index])


def _depends_on_values(operator: Any, args: tuple[Any, ...]) -> bool:
    """Whether the shape of an operator's result could differ in a replay."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.dynamic_output_shape in operator.tags or torch.Tag.inplace_view in operator.tags


def _address(value: Any) -> int | None:
    """Return where a tensor's storage starts. Anything else, oneDNN's packed weights included, has none."""
    has_storage = isinstance(value, Tensor) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if has_storage else None


def _view_like(buffer: Tensor, tensor: Tensor) -> Tensor:
    return buffer.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
