"""Matmuls on the CPU: the GEMM of gemm.cpp, compiled at run time, and oneDNN's packed weights as its fallback.

The GEMM exists beside oneDNN because training cannot use oneDNN's fast path, which needs a weight packed ahead of time
and has no backward pass. `F.linear` in float32 goes to MKL instead, which on an AMD EPYC takes nearly three times as
long. The GEMM reads transposed operands in place, so one kernel serves the forward pass, the backward pass and, with
packed weights, decoding. It is also batch-invariant: a row's result depends on neither the other rows nor the number
of threads. Where it has not been timed (AMX, Arm) or does not compile, torch and oneDNN do the work.
Where the CPU has no float16 instructions, float16 operands are cast to float32, and the result is rounded back.
"""

import ctypes
import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.compat.guard import IncompatibleLibrary
from verl_like.compat.torch import cpu_has_amx, cpu_has_avx512_bf16, cpu_has_float16_matmul, prepack_onednn_linear
from verl_like.platforms.cpu.native import LoadResult, NativeLibrary, compile_and_check

logger = logging.getLogger(__name__)

_MAX_PACKED_ELEMENTS = 2**30  # `packed_words` returns a C int.


class _Operand(ctypes.Structure):
    """gemm.cpp's `Operand`: a matrix's address, then its shape and strides."""

    _fields_ = (("data", ctypes.c_void_p), ("sizes", ctypes.c_long * 4))


def select_library(left: Tensor, right: Tensor) -> NativeLibrary | None:
    """Return the compiled GEMM if it can compute `left @ right.T`, and else None.

    The C++ checks nothing, and cannot read a tensor subclass such as DTensor.
    """
    are_plain = all(
        type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.numel() for tensor in (left, right)
    )
    is_supported = are_plain and left.dtype == right.dtype and right.shape[1:] == left.shape[-1:]
    return load_library(_kernel_dtype(left.dtype)).library if is_supported else None


def matmul_nt(library: NativeLibrary, left: Tensor, right: Tensor, packed: Tensor | None = None) -> Tensor:
    """Compute `left @ right.T`, from `[..., k]` and `[n, k]` to `[..., n]`. `packed` is `right`, packed beforehand."""
    if left.dtype == torch.float16:
        # Once it is packed, only the shape of `right` is read.
        return matmul_nt(library, left.float(), right.float() if packed is None else right, packed).half()
    output = left.new_empty(*left.shape[:-1], len(right))
    left = _ensure_unit_stride(left if left.ndim == 2 else left.reshape(-1, left.shape[-1]))
    right = _ensure_unit_stride(right)
    library.call("gemm", output, _describe_operand(left), _describe_operand(right), packed)
    return output


class Linear(torch.autograd.Function):
    """`inputs @ weight.T` by the compiled GEMM, forward and backward."""

    @staticmethod
    def forward(ctx: Any, library: NativeLibrary, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.library = library
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return matmul_nt(library, inputs, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        grad_output = grads[0]
        grad_input = matmul_nt(ctx.library, grad_output, weight.T) if ctx.needs_input_grad[1] else None
        grad_weight = None
        if inputs is not None:
            grad_rows, input_rows = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (grad_output, inputs))
            grad_weight = matmul_nt(ctx.library, grad_rows.T, input_rows.T)
        return None, grad_input, grad_weight


def prepack_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    """Return `F.linear` with the weight packed for the GEMM or oneDNN once, not in every call. None if neither can."""
    if weight.numel() > _MAX_PACKED_ELEMENTS or not (library := select_library(weight, weight)):
        return prepack_onednn_linear(weight, bias) if _can_use_onednn(weight.dtype) else None
    source = _ensure_unit_stride(weight.to(_kernel_dtype(weight.dtype)))
    operand = _describe_operand(source)
    packed = weight.new_empty(library.call("packed_words", operand), dtype=torch.float)
    library.call("pack", packed, operand)
    weight = _ensure_unit_stride(weight)

    def linear(inputs: Tensor) -> Tensor:
        if inputs.dtype != weight.dtype or inputs.shape[-1] != weight.shape[1] or not inputs.numel():
            return F.linear(inputs, weight, bias)
        output = matmul_nt(library, inputs, weight, packed)
        return output if bias is None else output.add_(bias)

    return linear


def _kernel_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float16 and not cpu_has_float16_matmul() else dtype


def _ensure_unit_stride(matrix: Tensor) -> Tensor:
    """Copy a matrix unless it is row-major or column-major."""
    return matrix if 1 in matrix.stride() else matrix.clone(memory_format=torch.contiguous_format)


def _describe_operand(matrix: Tensor) -> _Operand:
    return _Operand(matrix.data_ptr(), (*matrix.shape, *matrix.stride()))


def is_enabled(dtype: torch.dtype) -> bool:
    """Whether the GEMM is used for this dtype on this CPU: only where it has been timed.

    With AMX, oneDNN has bfloat16 instructions that the GEMM does not use.
    """
    if dtype == torch.bfloat16:
        return cpu_has_avx512_bf16() and not cpu_has_amx()
    return dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@cache
def load_library(dtype: torch.dtype) -> LoadResult:
    """Compile gemm.cpp for a dtype, and check it against torch."""

    def check(library: NativeLibrary) -> None:
        _assert_matches_torch(lambda inputs, weight: matmul_nt(library, inputs, weight), dtype)

    return compile_and_check("gemm.cpp", dtype, check) if is_enabled(dtype) else LoadResult()


@cache
def _can_use_onednn(dtype: torch.dtype) -> bool:
    try:
        _assert_matches_torch(lambda inputs, weight: prepack_onednn_linear(weight, None)(inputs), dtype)
    except (AssertionError, AttributeError, IncompatibleLibrary, RuntimeError) as error:
        logger.warning("oneDNN's packed matmul is not used, since it failed its check: %s", str(error).splitlines()[0])
        return False
    return True


def _assert_matches_torch(linear: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype) -> None:
    inputs, weight = torch.linspace(-1, 1, 512, dtype=dtype, device="cpu").view(2, 16, 16)
    torch.testing.assert_close(linear(inputs, weight), F.linear(inputs, weight), rtol=0.02, atol=0.02)
