"""vLLM and SGLang on a CPU."""

import os
import sys
import types
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_like.platforms.engines import EngineNeeds, EngineSetup

_CACHE_BLOCK = 128  # vLLM's, in tokens.
_HAS_ADAPTER = "VERL_LIKE_ENGINE_HAS_ADAPTER"
# By Qwen3.5's module, which SGLang imports for every Qwen model that reads images.
_LOOKED_UP_ON_IMPORT = (
    "fused_sigmoid_mul",
    "fused_qk_gemma_rmsnorm",
    "fused_qk_gemma_rmsnorm_with_gate",
    "fused_qkvzba_split_reshape_cat_contiguous",
)


def setup(engine: str, needs: EngineNeeds, memory: int) -> EngineSetup:
    # Left alone, both would claim a share of the whole machine for a cache that no batch can fill.
    one = (needs.longest_sequence // _CACHE_BLOCK + 2) * _CACHE_BLOCK
    affordable = int(memory * needs.memory_share - needs.weight_bytes) // needs.cache_bytes_per_token
    tokens = max(min(affordable, needs.sequences * one), 2 * one)
    common = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "TORCHDYNAMO_DISABLE": "1"}
    if engine == "vllm":
        return EngineSetup(
            {"enforce_eager": True, "kv_cache_memory_bytes": tokens * needs.cache_bytes_per_token},
            {
                **common,
                "VLLM_TARGET_DEVICE": "cpu",
                "VLLM_CPU_OMP_THREADS_BIND": "nobind",
                "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # A lone rank then needs no process beside the scheduler's.
            },
        )
    if engine == "sglang":
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
        return EngineSetup(
            {
                "device": "cpu",
                "attention_backend": "torch_native",
                "sampling_backend": "pytorch",
                "disable_overlap_schedule": True,
                "max_total_tokens": tokens,
                **({"lora_backend": "torch_native"} if needs.has_adapter else {}),
            },
            {
                **common,
                "SGLANG_USE_CPU_ENGINE": "1",
                "SGLANG_CPU_OMP_THREADS_BIND": "|".join([cores] * len(needs.devices)),
                **({_HAS_ADAPTER: "1"} if needs.has_adapter else {}),
            },
        )
    return EngineSetup(environment=common)


def repack_experts(model: Any) -> None:
    """vLLM's CPU kernel reads experts in a layout of its own, and it packs only the first that it gets."""
    for module in model.modules():
        if (kernel := getattr(getattr(module, "quant_method", None), "moe_kernel", None)) is not None:
            kernel.fused_experts.process_weights_after_loading(module)


class _MissingKernels(types.ModuleType):
    """SGLang imports its compiled kernels by name, even on the paths that use plain torch."""

    __path__ = ()  # type: ignore[assignment]

    def __getattr__(self, kernel: str) -> Any:
        if kernel.startswith("__"):
            raise AttributeError(kernel)

        def refuse(*_: Any, **__: Any) -> None:
            raise NotImplementedError(f"SGLang's kernel {kernel} has no build for a CPU")

        return refuse


def prepare_sglang() -> None:
    """Stand in for SGLang's compiled kernels, whose wheel is for CUDA only."""
    from importlib.util import find_spec

    if "sgl_kernel" in sys.modules or find_spec("sgl_kernel"):
        return
    sys.modules["sgl_kernel"] = _MissingKernels("sgl_kernel")
    torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", _sampling_noise, mutates_args=())
    for kernel in _LOOKED_UP_ON_IMPORT:
        torch.library.define(f"sgl_kernel::{kernel}_cpu", "() -> ()")
    if os.environ.get(_HAS_ADAPTER):
        _never_pin_memory()


def _never_pin_memory() -> None:
    """SGLang's LoRA layers ask for pinned memory, which torch has only beside an accelerator."""

    def unpinned(make: Any) -> Any:
        return wraps(make)(lambda *arguments, pin_memory=False, **options: make(*arguments, **options))

    for name in ("tensor", "zeros"):
        setattr(torch, name, unpinned(getattr(torch, name)))
    Tensor.pin_memory = lambda self, *_: self  # type: ignore[method-assign]


def _sampling_noise(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """32 uniform bits for each request and token, fixed by the request's seed and position."""
    streams = (np.random.default_rng(key) for key in zip(seeds.tolist(), positions.tolist(), strict=True))
    return torch.from_numpy(np.stack([stream.integers(2**32, size=len(tokens), dtype=np.uint32) for stream in streams]))
