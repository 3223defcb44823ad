"""The copy that weight sync makes of each tensor: the Python side of weight_copy.cpp."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from verl_like.platforms.cpu.native import LoadResult, NativeLibrary, compile_and_check

_MIN_NUMEL = 2**17  # For less, torch is as fast.


def copy_weight(target: Tensor, source: Tensor) -> None:
    """Do `target.copy_(source)` on any device. On a CPU, a large float32 source is written past the cache."""
    is_supported = (
        source.numel() >= _MIN_NUMEL
        and source.dtype == torch.float32
        and target.shape == source.shape
        and all(tensor.is_cpu and tensor.is_contiguous() for tensor in (target, source))
    )
    if is_supported and (library := load_library(target.dtype).library):
        library.call("copy_weight", target, source, source.numel())
    else:
        target.copy_(source.detach())


class WeightCopyMode(TorchFunctionMode):
    """Within this context, the `copy_` calls of an engine's own weight loader become `copy_weight`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is Tensor.copy_ and len(args) == 2 and not kwargs and all(type(each) is Tensor for each in args):
            copy_weight(*args)
            return args[0]
        return func(*args, **kwargs or {})


@cache
def load_library(dtype: torch.dtype) -> LoadResult:
    """Compile weight_copy.cpp for a target's dtype, and check that it gives torch's bits."""

    def check(library: NativeLibrary) -> None:
        source = torch.logspace(-42, 38, 201, dtype=torch.float32, device="cpu")
        target = torch.zeros(202, dtype=dtype, device="cpu")[1:]
        library.call("copy_weight", target, source, len(source))
        torch.testing.assert_close(target, source.to(dtype), rtol=0, atol=0)

    is_supported = dtype in (torch.float32, torch.bfloat16)
    return compile_and_check("weight_copy.cpp", dtype, check) if is_supported else LoadResult()
