"""Flash attention on the CPU: the Python side of attention.cpp."""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor

from verl_like.compat.torch import cpu_has_amx
from verl_like.platforms.attention import AttentionOptions, VarlenMetadata, blocked_attention
from verl_like.platforms.cpu.native import LoadResult, NativeLibrary, compile_and_check


class _AttentionParams(ctypes.Structure):
    """attention.cpp's `AttentionParams`: its pointers, its integers and its floats."""

    _fields_ = (("pointers", ctypes.c_void_p * 8), ("sizes", ctypes.c_long * 6), ("factors", ctypes.c_float * 2))


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, options: AttentionOptions
) -> Tensor | None:
    """Compute `Platform.attention` with the compiled kernel, or return None where that does not apply."""
    # The kernel computes in float32, which AMX's bfloat16 matmuls would outrun.
    dtypes = (torch.float32,) if cpu_has_amx() else (torch.float32, torch.bfloat16)
    is_supported = all(tensor.dtype in dtypes and tensor.is_cpu and tensor.numel() for tensor in (query, key, value))
    if not is_supported or not (library := load_library().library):
        return None
    # The C++ checks no bounds.
    if len(query) != sum(varlen.seqlens_q) or not int(varlen.key_index.max()) < len(key) == len(value):
        raise ValueError("the sequence lengths or the key index do not match these queries and keys")
    return _FlashAttention.apply(library, varlen, options, query.contiguous(), key.contiguous(), value.contiguous())


@cache
def load_library() -> LoadResult:
    """Compile attention.cpp, and check it against `blocked_attention`."""
    return compile_and_check("attention.cpp", torch.float32, _check)


def _check(library: NativeLibrary) -> None:
    """Assert that the kernel is right on two sequences, which share their first two keys."""
    query, key, value = torch.arange(3 * 9 * 2 * 8, device="cpu").sin().view(3, 9, 2, 8)
    varlen = VarlenMetadata([4, 5], [4, 7], torch.tensor([0, 1, 2, 3, 0, 1, 4, 5, 6, 7, 8], device="cpu"))
    options = AttentionOptions(scale=0.5)
    actual = _FlashAttention.apply(library, varlen, options, query, key, value)
    torch.testing.assert_close(actual, blocked_attention(query, key, value, varlen, options), atol=1e-4, rtol=1e-5)


def _build_params(varlen: VarlenMetadata, options: AttentionOptions, *tensors: Tensor) -> _AttentionParams:
    """`tensors` are the query, key, value, output and log-sum-exp, in float32. The caller keeps them alive."""
    query, key, value = tensors[:3]
    _, num_kv_heads, head_dim = key.shape
    group_size = query.shape[1] // num_kv_heads
    return _AttentionParams(
        pointers=tuple(tensor.data_ptr() for tensor in (*tensors, varlen.key_index, *varlen.cu_seqlens)),
        sizes=(len(varlen.seqlens_q), num_kv_heads, group_size, head_dim, value.shape[2], options.window or 0),
        factors=(options.scale, options.softcap or 0),
    )


class _FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, library: NativeLibrary, varlen: VarlenMetadata, options: AttentionOptions, *qkv: Tensor
    ) -> Tensor:
        query, key, value = (tensor.float() for tensor in qkv)
        num_tokens, num_heads, _ = query.shape
        output = query.new_empty(num_tokens, num_heads, value.shape[2])
        lse = query.new_empty(num_tokens, num_heads)
        library.call("attention", _build_params(varlen, options, query, key, value, output, lse))
        output = output.to(qkv[0].dtype)
        ctx.library = library
        ctx.varlen = varlen
        ctx.options = options
        ctx.save_for_backward(*qkv, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = [tensor.float() for tensor in ctx.saved_tensors]
        query, key, value = saved[:3]
        qkv_grads = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        params = _build_params(ctx.varlen, ctx.options, *saved)
        ctx.library.call("attention_backward", params, grads[0].float().contiguous(), *qkv_grads)
        return None, None, None, *qkv_grads  # Autograd rounds them to their inputs' dtype.
