"""The Python side of attention.cpp."""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor

from verl_like.platforms.attention import AttentionOptions, Spans, blocked_attention
from verl_like.platforms.cpu.native import Checked, Library, load_checked


class _Problem(ctypes.Structure):
    _fields_ = (("tensors", ctypes.c_void_p * 8), ("sizes", ctypes.c_long * 6), ("factors", ctypes.c_float * 2))


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions
) -> Tensor | None:
    """None where it does not apply. It computes in float32, which AMX's bfloat16 products would outrun."""
    dtypes = [torch.float32, *[torch.bfloat16] * (not torch.cpu._is_amx_tile_supported())]
    fits = all(each.dtype in dtypes and each.is_cpu and each.numel() for each in (query, key, value))
    if not fits or not (call := checked_library()[0]):
        return None
    if len(query) != sum(spans.queries) or not int(spans.key_index.max()) < len(key) == len(value):  # C checks nothing.
        raise ValueError("the spans are not those of these queries and keys")
    return _Attention.apply(call, spans, options, query.contiguous(), key.contiguous(), value.contiguous())


@cache
def checked_library() -> Checked:
    return load_checked(torch.float32, "attention.cpp", _trial)


def _trial(call: Library) -> None:
    given = torch.arange(3 * 9 * 2 * 8, device="cpu").sin().view(3, 9, 2, 8)
    case = Spans([4, 5], [4, 7], given.new_tensor([0, 1, 2, 3, 0, 1, 4, 5, 6, 7, 8]).long()), AttentionOptions(0.5)
    found = _Attention.apply(call, *case, *given)
    torch.testing.assert_close(found, blocked_attention(given[0], given[1], given[2], *case), atol=1e-4, rtol=1e-5)


def _problem(spans: Spans, options: AttentionOptions, *tensors: Tensor) -> _Problem:
    query, key, value = tensors[:3]
    heads = key.shape[1], query.shape[1] // key.shape[1]
    return _Problem(
        tuple(each.data_ptr() for each in (*tensors, spans.key_index, *spans.offsets)),
        (len(spans.queries), *heads, key.shape[2], value.shape[2], options.window or 0),
        (options.scale, options.softcap or 0),
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Library, spans: Spans, options: AttentionOptions, *given: Tensor) -> Tensor:
        query, _, value = wide = [each.float() for each in given]
        output, normalizers = query.new_empty(*query.shape[:2], value.shape[2]), query.new_empty(query.shape[:2])
        call("attention", _problem(spans, options, *wide, output, normalizers))
        ctx.call, ctx.case = call, (spans, options)
        ctx.save_for_backward(*given, output := output.to(given[0].dtype), normalizers)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = [each.float() for each in ctx.saved_tensors]
        results = torch.empty_like(saved[0]), torch.zeros_like(saved[1]), torch.zeros_like(saved[2])
        ctx.call("attention_backward", _problem(*ctx.case, *saved), grads[0].float().contiguous(), *results)
        return None, None, None, *results  # Autograd rounds them to their inputs' dtype.
