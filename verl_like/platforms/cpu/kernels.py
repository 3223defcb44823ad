"""The kernels of kernels.cpp, with their gradients. C checks no bounds, so what does not fit them goes to torch."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from verl_like.platforms.attention import AttentionOptions
from verl_like.platforms.cpu import products
from verl_like.platforms.cpu.native import Checked, Library, load_checked
from verl_like.platforms.kernels import BLOCK_SIZE, Kernels, PagedKV

_ROWS_TO_A_RUN = 64
_MOST_KEYS = 2**17  # A token's weights lie on the stack.


class CPUKernels(Kernels):
    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not (call := products.library_for(inputs, weight)):
            return super().linear(inputs, weight, bias)
        output = products.Linear.apply(call, inputs, weight)
        return output if bias is None else output + bias

    def rms_norm(self, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        if weight.shape == inputs.shape[-1:] and (call := self._library(inputs, weight)):
            return _run(_Norm, call, inputs, weight.contiguous(), float(eps))
        return super().rms_norm(inputs, weight, eps)

    def gated_silu(self, gate: Tensor, up: Tensor) -> Tensor:
        if gate.shape == up.shape and (call := self._library(gate, up)):
            return _run(_Gate, call, gate, up)
        return super().gated_silu(gate, up)

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        fits = cos.shape == sin.shape == heads.shape[::2] and not (heads.shape[2] % 2 or cos.requires_grad)
        if fits and (call := self._library(heads, cos, sin)):
            return _run(_Rotation, call, heads, cos.contiguous(), sin.contiguous(), 1.0)
        return super().rotate(heads, cos, sin)

    def causal_softmax(self, scores: Tensor, own_column: Tensor, window: int | None) -> Tensor:
        if scores.shape[1:3] == own_column.shape and scores.shape[4] <= _MOST_KEYS and (call := self._library(scores)):
            return _run(_Softmax, call, scores, own_column.long().contiguous(), window or 0)
        return super().causal_softmax(scores, own_column, window)

    def accumulate(self, total: Tensor, more: Tensor) -> None:
        fits = total.shape == more.shape and total.is_contiguous() and total.dtype == torch.float
        if fits and (call := self._library(more)):
            call("accumulate", total, more.contiguous(), total.numel())
        else:
            super().accumulate(total, more)

    def logit_sums(self, logits: Tensor, sharpness: Tensor) -> Tensor:
        if not (call := self._library(logits)):
            return super().logit_sums(logits, sharpness)
        sums = logits.new_empty(3, len(logits), 1, dtype=torch.float)
        call("logit_sums", sums, logits.contiguous(), sharpness.float().contiguous(), *logits.shape)
        return sums

    def logit_gradient(self, logits: Tensor, factors: Tensor, targets: Tensor) -> Tensor:
        if not (call := self._library(logits)):
            return super().logit_gradient(logits, factors, targets)
        grad, given = logits.new_empty(logits.shape), (logits, factors.float(), targets.long())
        call("logit_gradient", grad, *(tensor.contiguous() for tensor in given), *logits.shape)
        return grad

    def paged_attention(self, query: Tensor, cache: PagedKV, options: AttentionOptions) -> Tensor | None:
        (heads, slots, key_size), value_size = cache.keys.shape, cache.values.shape[2]
        call, table_width = self._library(query, cache.keys, cache.values), cache.block_tables.shape[1]
        if not call or table_width * BLOCK_SIZE > _MOST_KEYS:
            return None
        output = query.new_empty(*query.shape[:2], value_size)
        call(
            *("paged_attention", output, query.contiguous(), *cache, slots, table_width),
            *(len(query), heads, query.shape[1] // heads, key_size, value_size, options.window or 0),
            *(float(options.scale), float(options.softcap or 0)),
        )
        return output

    def _library(self, first: Tensor, *others: Tensor) -> Library | None:
        fits = first.is_cpu and first.numel() and all(other.dtype == first.dtype for other in others)
        return checked_library(first.dtype)[0] if fits else None


class _Unchecked(CPUKernels):
    def __init__(self, library: Library) -> None:
        self._only = library

    def _library(self, first: Tensor, *others: Tensor) -> Library:
        return self._only


@cache
def checked_library(dtype: torch.dtype) -> Checked:
    def trial(library: Library) -> None:
        torch.testing.assert_close(*(_trial(k, dtype) for k in (_Unchecked(library), Kernels())), rtol=0.03, atol=0.03)

    return load_checked(dtype, "kernels.cpp", trial) if dtype in (torch.float32, torch.bfloat16) else (None, None)


def _trial(kernels: Kernels, dtype: torch.dtype) -> list[Tensor]:
    one, other = torch.arange(2 * 3 * 40, device="cpu").sin().to(dtype).view(2, 3, 40)
    angles = other[:, :20].repeat(1, 2)
    return [
        kernels.rms_norm(one, other[0], 1e-6),
        kernels.gated_silu(one, other),
        kernels.rotate(one[:, None], angles.cos(), angles.sin()),
        kernels.logit_sums(one, torch.ones(3, 1, device="cpu")),
    ]


def _run(function: Any, *arguments: Any) -> Tensor:
    """A decoding step makes hundreds of these calls, and needs no graph."""
    return function.apply(*arguments) if torch.is_grad_enabled() else function.forward(*arguments)


def _rows(tensor: Tensor) -> tuple[Tensor, int]:
    """As a matrix, and the distance between its rows. Some columns of a wider one are not copied."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    return rows, rows.stride(0)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(call: Library, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        output, (rows, stride) = inputs.new_empty(inputs.shape), _rows(inputs)
        call("rms_norm", output, rows, stride, weight, *rows.shape, eps)
        return output

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.call, *tensors, ctx.eps = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        input_grad, (rows, stride) = inputs.new_empty(inputs.shape), _rows(inputs)
        parts = weight.new_zeros(-(-len(rows) // _ROWS_TO_A_RUN), len(weight), dtype=torch.float)
        given = grads[0].contiguous(), rows, stride, weight
        ctx.call("rms_norm_backward", input_grad, parts, *given, *rows.shape, _ROWS_TO_A_RUN, ctx.eps)
        return None, input_grad, parts.sum(0).to(weight.dtype), None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(call: Library, gate: Tensor, up: Tensor) -> Tensor:
        output, (rows, stride) = gate.new_empty(gate.shape), _rows(gate)
        call("gated_silu", output, rows, stride, *_rows(up), *rows.shape)
        return output

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        both, (rows, stride) = (gate.new_empty(gate.shape), up.new_empty(up.shape)), _rows(gate)
        ctx.call("gated_silu_backward", *both, grads[0].contiguous(), rows, stride, *_rows(up), *rows.shape)
        return None, *both


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(call: Library, scores: Tensor, own_column: Tensor, window: int) -> Tensor:
        output, rows = scores.new_empty(scores.shape), scores.contiguous().flatten(0, 3)
        call("causal_softmax", output, rows, own_column, own_column.numel(), scores.shape[3], window, *rows.shape)
        return output

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        [output] = ctx.saved_tensors
        return None, torch._softmax_backward_data(grads[0], output, -1, output.dtype), None, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(call: Library, heads: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
        output = heads.new_empty(heads.shape)
        call("rotate", output, *_rows(heads.flatten(1)), cos, sin, *heads.shape, direction)
        return output

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[2:4])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, _Rotation.forward(ctx.call, grads[0], cos, sin, -1.0), None, None, None
