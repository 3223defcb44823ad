"""`Platform.attention` by FlashAttention 4, 3 or 2, or by torch's own flash kernel.

These kernels cannot share keys between sequences, so each response gets a copy of its prompt's keys and values.
"""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from verl_like.compat.torch import flash_attention_backward, flash_attention_forward
from verl_like.platforms.attention import (
    AttentionKernel,
    AttentionOptions,
    VarlenMetadata,
    select_shared,
    sum_shared_grads,
)

TORCH_KERNEL_NAME = "torch's flash attention"

# Each library's module, and its `window_size` for no sliding window.
_LIBRARIES = {
    "FlashAttention 4": ("flash_attn.cute", (None, None)),
    "FlashAttention 3": ("flash_attn_interface", (-1, -1)),
    "FlashAttention 2": ("flash_attn", (-1, -1)),
}


def find_kernels() -> Iterator[tuple[str, AttentionKernel]]:
    """Yield the installed flash kernels with their names, the newest library first and torch's own last."""
    for name, (module, no_window) in _LIBRARIES.items():
        try:
            varlen_func = importlib.import_module(module).flash_attn_varlen_func
        except (ImportError, AttributeError):
            continue
        yield name, partial(_library_attention, varlen_func=varlen_func, no_window=no_window)
    yield TORCH_KERNEL_NAME, torch_attention


def _library_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    varlen: VarlenMetadata,
    options: AttentionOptions,
    *,
    varlen_func: Callable[..., Any],
    no_window: tuple[int | None, int | None],
) -> Tensor:
    """Compute attention with a library's `flash_attn_varlen_func`."""
    cu_seqlens_q, cu_seqlens_k = varlen.cu_seqlens
    max_seqlen_q, max_seqlen_k = varlen.max_seqlens
    output = varlen_func(
        *_prepare_qkv(query, key, value, varlen),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        softmax_scale=options.scale,
        causal=True,
        window_size=(options.window - 1, 0) if options.window else no_window,
        softcap=options.softcap or 0.0,
    )
    return (output[0] if isinstance(output, tuple) else output)[..., : value.shape[-1]]


def torch_attention(
    query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, options: AttentionOptions
) -> Tensor:
    """Compute attention with torch's own flash kernel."""
    return forward(query, key, value, varlen, options)[0]


def forward(
    query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Run torch's flash kernel, and return the output and its log-sum-exp, `[num_tokens, num_heads]`."""
    if options.softcap:
        raise NotImplementedError("it has no softcap")
    output, lse = flash_attention_forward(*_prepare_qkv(query, key, value, varlen), **_build_kwargs(varlen, options))
    return output[..., : value.shape[-1]], lse.T


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    varlen: VarlenMetadata,
    options: AttentionOptions,
    output: Tensor,
    lse: Tensor,
    grad_output: Tensor,
) -> tuple[Tensor, ...]:
    """Return the gradients of `forward`'s query, key and value. The last two are float32."""
    head_dim = query.shape[-1]
    grad_query, grad_key_copies, grad_value_copies = flash_attention_backward(
        *_prepare_qkv(query, key, value, varlen),
        output=_pad_head_dim(output, head_dim),
        lse=lse.T.contiguous(),
        grad_output=_pad_head_dim(grad_output, head_dim),
        **_build_kwargs(varlen, options),
    )
    grad_key = sum_shared_grads(grad_key_copies, varlen.key_index, key.shape)
    grad_value = sum_shared_grads(grad_value_copies[..., : value.shape[-1]], varlen.key_index, value.shape)
    return grad_query, grad_key, grad_value


def _prepare_qkv(query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata) -> tuple[Tensor, Tensor, Tensor]:
    """Return contiguous inputs, in which each sequence has its own copy of the keys and values that it shares."""
    return (
        query.contiguous(),
        select_shared(key, varlen.key_index),
        select_shared(_pad_head_dim(value, query.shape[-1]), varlen.key_index),
    )


def _pad_head_dim(values: Tensor, head_dim: int) -> Tensor:
    """Pad with zeros to the queries' head_dim. MLA's values are narrower, which most kernels do not allow."""
    missing = head_dim - values.shape[-1]
    return F.pad(values, (0, missing)) if missing > 0 else values.contiguous()


def _build_kwargs(varlen: VarlenMetadata, options: AttentionOptions) -> dict[str, Any]:
    """The arguments that torch's forward and backward kernels share."""
    return {
        "cu_seqlens": varlen.cu_seqlens,
        "max_seqlens": varlen.max_seqlens,
        "scale": options.scale,
        "window_size_left": options.window - 1 if options.window else -1,
    }
