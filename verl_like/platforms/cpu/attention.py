"""Flash attention on the CPU: the Python side of attention.cpp."""

import ctypes
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from verl_like.compat.torch import cpu_has_amx
from verl_like.platforms.attention import AttentionOptions, VarlenMetadata, blocked_attention
from verl_like.platforms.cpu import gemm
from verl_like.platforms.cpu.native import LoadResult, NativeLibrary, compile_and_check


class _AttentionParams(ctypes.Structure):
    """attention.cpp's `AttentionParams`: its pointers, its integers and its floats."""

    _fields_ = (("pointers", ctypes.c_void_p * 8), ("sizes", ctypes.c_long * 6), ("factors", ctypes.c_float * 2))


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, options: AttentionOptions
) -> Tensor | None:
    """Compute `Platform.attention` with the compiled kernel, or return None where that does not apply."""
    dtypes = (torch.float32,) if cpu_has_amx() else (torch.float32, torch.bfloat16)  # AMX's matmuls would outrun it.
    if not all(tensor.dtype in dtypes and tensor.is_cpu and tensor.numel() for tensor in (query, key, value)):
        return None
    # The bfloat16 dot product takes two entries at a time.
    has_dot_product = gemm.is_enabled(query.dtype) and key.shape[2] % 2 == value.shape[2] % 2 == 0
    dtype = query.dtype if has_dot_product else torch.float32
    if not (library := load_library(dtype).library):
        return None
    # The C++ checks no bounds.
    if len(query) != sum(varlen.seqlens_q) or not int(varlen.key_index.max()) < len(key) == len(value):
        raise ValueError("the sequence lengths or the key index do not match these queries and keys")
    qkv = query.contiguous(), key.contiguous(), value.contiguous()
    return _FlashAttention.apply(library, dtype, varlen, options, *qkv)


@cache
def load_library(dtype: torch.dtype) -> LoadResult:
    """Compile attention.cpp for the dtype of its matmuls, and check it against `blocked_attention`."""
    return compile_and_check("attention.cpp", dtype, partial(_check, dtype=dtype))


def _check(library: NativeLibrary, dtype: torch.dtype) -> None:
    """Assert that the kernel is right on two sequences, which share their first two keys."""
    qkv = torch.arange(3 * 9 * 2 * 8, device="cpu").sin().view(3, 9, 2, 8).to(dtype).float()
    varlen = VarlenMetadata([4, 5], [4, 7], torch.tensor([0, 1, 2, 3, 0, 1, 4, 5, 6, 7, 8], device="cpu"))
    options = AttentionOptions(scale=0.5)
    query, key, value = qkv
    actual = _FlashAttention.apply(library, dtype, varlen, options, query, key, value)
    tolerance = 1e-4 if dtype == torch.float32 else 0.02
    torch.testing.assert_close(actual, blocked_attention(query, key, value, varlen, options), atol=tolerance, rtol=1e-5)


def _build_params(varlen: VarlenMetadata, options: AttentionOptions, *tensors: Tensor) -> _AttentionParams:
    """`tensors` are the query, key, value, output and log-sum-exp. The caller keeps them alive."""
    query, key, value = tensors[:3]
    _, num_kv_heads, head_dim = key.shape
    group_size = query.shape[1] // num_kv_heads
    return _AttentionParams(
        pointers=tuple(tensor.data_ptr() for tensor in (*tensors, varlen.key_index, *varlen.cu_seqlens)),
        sizes=(len(varlen.seqlens_q), num_kv_heads, group_size, head_dim, value.shape[2], options.window or 0),
        factors=(options.scale, options.softcap or 0),
    )


class _FlashAttention(torch.autograd.Function):
    """`dtype` is the library's, to which the inputs are cast."""

    @staticmethod
    def forward(
        ctx: Any,
        library: NativeLibrary,
        dtype: torch.dtype,
        varlen: VarlenMetadata,
        options: AttentionOptions,
        *qkv: Tensor,
    ) -> Tensor:
        query, key, value = (tensor.to(dtype) for tensor in qkv)
        num_tokens, num_heads, _ = query.shape
        output = query.new_empty(num_tokens, num_heads, value.shape[2])
        lse = query.new_empty(num_tokens, num_heads, dtype=torch.float)
        library.call("attention", _build_params(varlen, options, query, key, value, output, lse))
        output = output.to(qkv[0].dtype)
        ctx.library = library
        ctx.dtype = dtype
        ctx.varlen = varlen
        ctx.options = options
        ctx.save_for_backward(*qkv, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        *saved, lse = ctx.saved_tensors
        query, key, value, output = (tensor.to(ctx.dtype) for tensor in saved)
        grad_query = torch.empty_like(query)
        grad_key, grad_value = (torch.zeros_like(tensor, dtype=torch.float) for tensor in (key, value))
        params = _build_params(ctx.varlen, ctx.options, query, key, value, output, lse)
        grad_output = grads[0].to(ctx.dtype).contiguous()
        ctx.library.call("attention_backward", params, grad_output, grad_query, grad_key, grad_value)
        return None, None, None, None, grad_query, grad_key, grad_value  # Autograd rounds them to their inputs' dtype.
