"""Torch's private API that the platforms use: the allocator, CUDA IPC, NCCL's options and some kernels."""

from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import Tensor

from verl_like.compat.guard import Library

TORCH = Library("torch")

_last_allocator_settings = ""


@cache
def _resolve(path: str) -> Any:
    """A private attribute of torch, looked up once and only when needed: a build may lack what it never runs."""
    return TORCH.get(torch, path)


def get_allocator_settings() -> str:
    """Return the caching allocator's current settings, in the syntax of PYTORCH_ALLOC_CONF.

    There is no public getter. Torch 2.11 has no private one either, so there this is what was last set.
    """
    getter = getattr(torch._C, "_accelerator_getAllocatorSettings", None)
    return getter() if getter else _last_allocator_settings


def set_allocator_settings(settings: str) -> None:
    """Reconfigure the caching allocator. The public way, an environment variable, is read only at start-up."""
    global _last_allocator_settings
    _resolve("_C._accelerator_setAllocatorSettings")(settings)
    _last_allocator_settings = settings


def export_cuda_ipc_handle(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    """Return a picklable CUDA IPC handle of `storage`, without its device index.

    The public way, `torch.multiprocessing`, fixes the sender's index, and the receiver may number its GPUs otherwise.
    """
    return TORCH.get(storage, "_share_cuda_")()[1:]


def open_cuda_ipc_handle(handle: tuple[Any, ...], device_index: int) -> torch.UntypedStorage:
    """Map the memory of an `export_cuda_ipc_handle` into this process, where its GPU has this index."""
    return TORCH.get(torch.UntypedStorage, "_new_shared_cuda")(device_index, *handle)


def set_collective_timeout(options: Any, timeout: timedelta) -> None:
    """Set the timeout in a backend's `Options`. Only `new_group` does so publicly, and it needs the default group."""
    TORCH.replace(options, "_timeout", timeout)


def flash_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    cu_seqlens: tuple[Tensor, Tensor],
    max_seqlens: tuple[int, int],
    scale: float,
    window_size_left: int,
) -> tuple[Tensor, Tensor]:
    """Run torch's variable-length causal flash attention, and return the output and the log-sum-exp.

    The inputs and the output are `[num_tokens, num_heads, head_dim]`, and the log-sum-exp is `[num_heads, num_tokens]`.
    Each pair holds the queries' value, then the keys'. `scaled_dot_product_attention` takes no `cu_seqlens` or sliding
    window, and returns no log-sum-exp.
    """
    dropout_p, is_causal, return_debug_mask = 0.0, True, False
    output, lse, *_ = _resolve("ops.aten._flash_attention_forward")(
        *(query, key, value, *cu_seqlens, *max_seqlens, dropout_p, is_causal, return_debug_mask),
        scale=scale,
        window_size_left=window_size_left,
        window_size_right=0,
    )
    return output, lse


def flash_attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    output: Tensor,
    lse: Tensor,
    grad_output: Tensor,
    cu_seqlens: tuple[Tensor, Tensor],
    max_seqlens: tuple[int, int],
    scale: float,
    window_size_left: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `flash_attention_forward`'s query, key and value.

    Ring attention passes the output and log-sum-exp merged over all KV blocks, which autograd would not allow.
    """
    dropout_p, is_causal = 0.0, True
    rng_state = torch.zeros(2, dtype=torch.uint64, device=query.device), torch.empty(0, device=query.device)
    return _resolve("ops.aten._flash_attention_backward")(
        *(grad_output, query, key, value, output, lse, *cu_seqlens, *max_seqlens, dropout_p, is_causal, *rng_state),
        scale=scale,
        window_size_left=window_size_left,
        window_size_right=0,
    )


def softmax_backward(grad_output: Tensor, output: Tensor) -> Tensor:
    """Return the gradient of a softmax over the last dimension, in one pass. Torch exposes it only to autograd."""
    return _resolve("_softmax_backward_data")(grad_output, output, -1, output.dtype)


def prepack_onednn_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Return `F.linear` with `weight` reordered once for oneDNN. Publicly, only `torch.compile` does that."""
    expected_batch_size = 64
    packed = _resolve("ops.mkldnn._reorder_linear_weight")(weight.detach(), expected_batch_size)
    linear = _resolve("ops.mkldnn._linear_pointwise.default")
    return lambda inputs: linear(inputs, packed, bias, "none", [], "")  # No activation is fused.


def cpu_has_avx512_bf16() -> bool:
    """Whether the CPU has AVX-512's bfloat16 dot product. `get_cpu_capability` says only AVX512."""
    return _resolve("cpu._is_avx512_bf16_supported")()


def cpu_has_amx() -> bool:
    """Whether the CPU has Intel's AMX matrix units. `get_cpu_capability` says only AVX512."""
    return _resolve("cpu._is_amx_tile_supported")()


def force_num_threads(num_threads: int) -> None:
    """Set torch's number of threads, even in a vLLM worker, which replaces `torch.set_num_threads` by a no-op."""
    _resolve("_C.set_num_threads")(num_threads)
