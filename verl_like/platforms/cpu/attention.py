"""Flash attention on the CPU: the Python side of attention.cpp."""

import ctypes
from dataclasses import dataclass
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


@dataclass(frozen=True)
class CompiledAttention:
    """The two passes of attention.cpp. `dtype` is the library's, to which the inputs are cast."""

    library: NativeLibrary
    dtype: torch.dtype

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, options: AttentionOptions
    ) -> tuple[Tensor, Tensor]:
        """Compute `Platform.attention_with_lse`. It records no gradient."""
        qkv = self._cast(query, key, value)
        output = query.new_empty(*query.shape[:2], value.shape[2], dtype=self.dtype)
        lse = query.new_empty(query.shape[:2], dtype=torch.float)
        self.library.call("attention", _build_params(varlen, options, *qkv, output, lse))
        return output.to(query.dtype), lse

    def backward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        varlen: VarlenMetadata,
        options: AttentionOptions,
        *merged: Tensor,
    ) -> tuple[Tensor, ...]:
        """Compute `Platform.attention_with_lse_backward`."""
        query, key, value, output, grad_output = self._cast(query, key, value, *merged[::2])
        lse = merged[1].float().contiguous()
        grad_query = torch.empty_like(query)
        grad_key, grad_value = (torch.zeros_like(tensor, dtype=torch.float) for tensor in (key, value))
        params = _build_params(varlen, options, query, key, value, output, lse)
        self.library.call("attention_backward", params, grad_output, grad_query, grad_key, grad_value)
        return grad_query, grad_key, grad_value

    def _cast(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor.detach().to(self.dtype).contiguous() for tensor in tensors]


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, options: AttentionOptions
) -> Tensor | None:
    """Compute `Platform.dense_attention` with the compiled kernel, or return None where that does not apply."""
    if not (kernel := select_kernel(query, key, value, varlen)):
        return None
    return _FlashAttention.apply(kernel, varlen, options, query.contiguous(), key.contiguous(), value.contiguous())


def select_kernel(query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata) -> CompiledAttention | None:
    """Return the compiled kernel for these inputs, or None if it does not apply to them."""
    dtypes = [torch.float32, torch.float16]  # Float16 is cast to float32, in which the scores cannot overflow.
    if not cpu_has_amx():  # AMX's matmuls would outrun it.
        dtypes.append(torch.bfloat16)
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
    return CompiledAttention(library, dtype)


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
    actual = CompiledAttention(library, dtype).forward(query, key, value, varlen, options)[0]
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
    @staticmethod
    def forward(
        ctx: Any, kernel: CompiledAttention, varlen: VarlenMetadata, options: AttentionOptions, *qkv: Tensor
    ) -> Tensor:
        query, key, value = qkv
        output, lse = kernel.forward(query, key, value, varlen, options)
        ctx.kernel, ctx.varlen, ctx.options = kernel, varlen, options
        ctx.save_for_backward(*qkv, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        qkv_grads = ctx.kernel.backward(query, key, value, ctx.varlen, ctx.options, output, lse, grads[0])
        return None, None, None, *qkv_grads  # Autograd rounds them to their inputs' dtype.
