"""SGLang's internals, and the patches with which it runs on a CPU. They are used in SGLang's environment only."""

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
from verl_like.compat.torch import TORCH

SGLANG = Library("sglang")

_IDLE_TIMEOUT_SECONDS = 30.0
# Qwen3.5's module looks these up when it is imported, which SGLang does for every Qwen model that reads images.
_OPS_LOOKED_UP_ON_IMPORT = (
    "fused_sigmoid_mul",
    "fused_qk_gemma_rmsnorm",
    "fused_qk_gemma_rmsnorm_with_gate",
    "fused_qkvzba_split_reshape_cat_contiguous",
)


def raise_if_refused(success: bool, message: str) -> None:
    """Raise for a refusal, which SGLang only returns, while it goes on with the weights that it had."""
    if not success:
        raise RuntimeError(f"it refused: {message}")


def get_text_config(engine: Any) -> Any:
    """Return the language model's config as an `Engine` has read it, which only its tokenizer manager holds."""
    return SGLANG.get(SGLANG.get(SGLANG.get(engine, "tokenizer_manager"), "model_config"), "hf_text_config")


def load_tokenizer(path: str, trust_remote_code: bool, revision: str | None) -> Any:
    """Load a model's Transformers tokenizer, which an `Engine` under `skip_tokenizer_init` does not have."""
    get_tokenizer = SGLANG.get(SGLANG.import_module("sglang.srt.hf_transformers"), "get_tokenizer")
    return get_tokenizer(path, trust_remote_code=trust_remote_code, tokenizer_revision=revision)


def get_vocab_size(engine: Any) -> int:
    """Return the number of logits that an `Engine` samples from."""
    return SGLANG.get(engine, "tokenizer_manager.model_config.vocab_size")


def install_grammar_backend(build_backend: Callable[[int], Any]) -> None:
    """Have this process's scheduler use the backend that is built from the vocabulary's size. Call it before the start.

    SGLang has a registry of grammar backends, but builds none of them under `skip_tokenizer_init`.
    """
    manager_class = SGLANG.get(SGLANG.import_module("sglang.srt.constrained.grammar_manager"), "GrammarManager")

    def initialize(manager: Any, scheduler: Any) -> None:
        original(manager, scheduler)
        SGLANG.replace(manager, "grammar_backend", build_backend(SGLANG.get(scheduler, "model_config.vocab_size")))

    original = SGLANG.replace(manager_class, "__init__", initialize)


class AsyncEngineControl:
    """Async abort, weight sync and memory control of an SGLang `Engine`, through its tokenizer manager.

    The Engine's public methods for these are blocking, and would run an event loop inside the caller's.
    """

    def __init__(self, engine: Any) -> None:
        manager = SGLANG.get(engine, "tokenizer_manager")
        self._abort_request = SGLANG.get(manager, "abort_request")
        self._flush_cache = SGLANG.get(manager, "flush_cache")
        self._begin_update = SGLANG.get(manager, "begin_weight_update")
        self._update_weights = SGLANG.get(manager, "update_weights_from_tensor")
        self._end_update = SGLANG.get(manager, "end_weight_update")
        self._release_memory = SGLANG.get(manager, "release_memory_occupation")
        self._resume_memory = SGLANG.get(manager, "resume_memory_occupation")
        self._messages = SGLANG.import_module("sglang.srt.managers.io_struct")

    def abort(self, request_id: str) -> None:
        """Abort every request whose id starts with this one."""
        self._abort_request(request_id)

    def abort_all(self) -> None:
        """Abort every request that has reached the engine."""
        self._abort_request(abort_all=True)

    async def flush_cache(self) -> None:
        """Empty the prefix cache. This waits for the scheduler, which stays busy for a moment after an abort."""
        if not (await self._flush_cache()).success:
            flushed = await self._flush_cache(timeout_s=_IDLE_TIMEOUT_SECONDS)
            raise_if_refused(flushed.success, flushed.message)

    async def update_weights(self, payloads: list[Any], loader: str) -> None:
        """Run one weight update session, in which each rank passes its serialized payload to the custom `loader`."""
        update = self._build("UpdateWeightsFromTensorReqInput", serialized_named_tensors=payloads, load_format=loader)
        raise_if_refused(*await self._begin_update(self._build("BeginWeightUpdateReqInput")))
        try:
            raise_if_refused(*await self._update_weights(update))
        finally:
            ended = await self._end_update(self._build("EndWeightUpdateReqInput"))
        raise_if_refused(*ended)

    async def release_memory(self) -> None:
        """Give up all the engine's device memory."""
        await self._release_memory(self._build("ReleaseMemoryOccupationReqInput"))

    async def resume_memory(self, tags: list[str]) -> None:
        """Take back these parts of the engine's device memory."""
        await self._resume_memory(self._build("ResumeMemoryOccupationReqInput", tags=tags))

    def _build(self, message_class: str, **fields: Any) -> Any:
        return SGLANG.get(self._messages, message_class)(**fields)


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


def disable_host_registration() -> None:
    """Make SGLang keep its routed experts in plain memory. On a CPU too, it would register that memory with CUDA."""
    allocators = SGLANG.get(SGLANG.import_module("sglang.srt.mem_cache.pool_host.common"), "ALLOC_MEMORY_FUNCS")
    allocators["cpu"] = lambda shape, dtype, **_: torch.empty(shape, dtype=dtype)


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
