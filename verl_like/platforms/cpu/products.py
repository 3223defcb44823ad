"""The Python side of products.cpp, and oneDNN's packed weights where that does not apply."""

import ctypes
import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.platforms.cpu.native import Checked, Library, load_checked

logger = logging.getLogger(__name__)

_MOST_PACKED = 2**30  # C counts the words in an int.


class _Side(ctypes.Structure):
    _fields_ = (("entries", ctypes.c_void_p), ("sizes", ctypes.c_long * 4))


def library_for(first: Tensor, second: Tensor) -> Library | None:
    """Both have their depth last. C checks nothing, and knows no subclass."""
    are_plain = all(
        type(each) in (Tensor, torch.nn.Parameter) and each.is_cpu and each.numel() for each in (first, second)
    )
    fits = are_plain and first.dtype == second.dtype and second.shape[1:] == first.shape[-1:]
    return checked_library(first.dtype)[0] if fits else None


def by_transposed(call: Library, left: Tensor, right: Tensor, packed: Tensor | int = 0) -> Tensor:
    """left @ right.T"""
    output = left.new_empty(*left.shape[:-1], len(right))
    left, right = _strided(left if left.ndim == 2 else left.reshape(-1, left.shape[-1])), _strided(right)
    call("product", output, _side(left), _side(right), packed)
    return output


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Library, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return by_transposed(call, inputs, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), grad = ctx.saved_tensors, grads[0]
        input_grad = by_transposed(ctx.call, grad, weight.T) if ctx.needs_input_grad[1] else None
        if inputs is None:
            return None, input_grad, None
        return (
            None,
            input_grad,
            by_transposed(ctx.call, *(each.reshape(-1, each.shape[-1]).T for each in (grad, inputs))),
        )


def frozen_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    """The weight is laid out for its kernel once, rather than in every call."""
    if weight.numel() > _MOST_PACKED or not (call := library_for(weight, weight)):
        return _for_onednn(weight, bias) if _onednn_packs(weight.dtype) else None
    packed = weight.new_empty(call("packed_words", side := _side(weight := _strided(weight))), dtype=torch.float)
    call("pack", packed, side)

    def product(inputs: Tensor) -> Tensor:
        if inputs.dtype != weight.dtype or inputs.shape[-1] != weight.shape[1] or not inputs.numel():
            return F.linear(inputs, weight, bias)
        output = by_transposed(call, inputs, weight, packed)
        return output if bias is None else output.add_(bias)

    return product


def _strided(matrix: Tensor) -> Tensor:
    return matrix if 1 in matrix.stride() else matrix.clone(memory_format=torch.contiguous_format)


def _side(matrix: Tensor) -> _Side:
    return _Side(matrix.data_ptr(), (*matrix.shape, *matrix.stride()))


def pays(dtype: torch.dtype) -> bool:
    """Where it has been timed. With AMX, oneDNN has instructions that this does not use."""
    if dtype == torch.bfloat16:
        return torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
    return dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@cache
def checked_library(dtype: torch.dtype) -> Checked:
    def trial(call: Library) -> None:
        _assert_agrees(lambda inputs, weight: by_transposed(call, inputs, weight), dtype)

    return load_checked(dtype, "products.cpp", trial) if pays(dtype) else (None, None)


@cache
def _onednn_packs(dtype: torch.dtype) -> bool:
    try:
        _assert_agrees(lambda inputs, weight: _for_onednn(weight, None)(inputs), dtype)
    except (AssertionError, AttributeError, RuntimeError) as error:
        logger.warning("oneDNN's packed matmul is not used, since it failed its trial: %s", str(error).splitlines()[0])
        return False
    return True


def _for_onednn(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 64)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: product(inputs, packed, bias, "none", [], "")


def _assert_agrees(linear: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype) -> None:
    inputs, weight = torch.linspace(-1, 1, 512, dtype=dtype, device="cpu").view(2, 16, 16)
    torch.testing.assert_close(linear(inputs, weight), F.linear(inputs, weight), rtol=0.02, atol=0.02)
