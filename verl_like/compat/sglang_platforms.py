"""Running SGLang on a CPU without its compiled kernels, whose wheel is for CUDA only."""

import importlib.util
import sys
import types
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_like.compat.guard import Library

TORCH = Library("torch")

# Qwen3.5's module looks these up when it is imported, which SGLang does for every Qwen model that reads images.
_OPS_LOOKED_UP_ON_IMPORT = (
    "fused_sigmoid_mul",
    "fused_qk_gemma_rmsnorm",
    "fused_qk_gemma_rmsnorm_with_gate",
    "fused_qkvzba_split_reshape_cat_contiguous",
)


def has_sgl_kernel() -> bool:
    """Whether `sgl_kernel`, or the stub of it, can be imported."""
    return "sgl_kernel" in sys.modules or importlib.util.find_spec("sgl_kernel") is not None


def install_sgl_kernel_stub() -> None:
    """Register a stub `sgl_kernel` package and its torch ops. Call it once, before SGLang is imported.

    SGLang imports its compiled kernels by name even on the paths that use plain torch, and has no option not to.
    """
    sys.modules["sgl_kernel"] = _SglKernelStub("sgl_kernel")
    torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", _draw_sampling_noise, mutates_args=())
    for name in _OPS_LOOKED_UP_ON_IMPORT:
        torch.library.define(f"sgl_kernel::{name}_cpu", "() -> ()")


def disable_pinned_memory() -> None:
    """Make torch ignore requests for pinned memory, for the rest of the process.

    SGLang's LoRA layers always ask for it, and torch has it only beside an accelerator.
    """

    def drop_pin_memory(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return wraps(factory)(lambda *args, pin_memory=False, **kwargs: factory(*args, **kwargs))

    for name in ("tensor", "zeros"):
        TORCH.replace(torch, name, drop_pin_memory(getattr(torch, name)))
    TORCH.replace(Tensor, "pin_memory", lambda self, *_: self)


class _SglKernelStub(types.ModuleType):
    """A package from which any kernel can be imported, and raises when it is called."""

    __path__ = ()  # type: ignore[assignment]

    def __getattr__(self, kernel: str) -> Any:
        if kernel.startswith("__"):
            raise AttributeError(kernel)

        def refuse(*_: Any, **__: Any) -> None:
            raise NotImplementedError(f"SGLang's kernel {kernel} has no build for a CPU")

        return refuse


def _draw_sampling_noise(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """Return uniform uint32 of `[num_requests, len(tokens)]`, fixed by each request's seed and position."""
    streams = (np.random.default_rng(key) for key in zip(seeds.tolist(), positions.tolist(), strict=True))
    return torch.from_numpy(np.stack([stream.integers(2**32, size=len(tokens), dtype=np.uint32) for stream in streams]))
