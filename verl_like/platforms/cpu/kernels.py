"""The CPU's fused kernels, with their gradients: the Python side of kernels.cpp.

The C++ checks no bounds, so any input that a kernel does not support goes to plain torch.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from verl_like.compat.torch import softmax_backward
from verl_like.platforms.attention import AttentionOptions
from verl_like.platforms.cpu import gemm
from verl_like.platforms.cpu.native import LoadResult, NativeLibrary, compile_and_check
from verl_like.platforms.kernels import Kernels, PagedKVCache, supports_fused_rope

_ROWS_PER_PARTIAL_GRAD = 64  # Rows of RMSNorm's input that add to one partial sum of the weight's gradient.
_MAX_KEYS = 2**17  # A query's attention probabilities lie on the C stack.


class CPUKernels(Kernels):
    """The kernels of kernels.cpp and gemm.cpp, in float32, bfloat16 and float16."""

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not (library := gemm.select_library(inputs, weight)):
            return super().linear(inputs, weight, bias)
        output = gemm.Linear.apply(library, inputs, weight)
        return output if bias is None else output + bias

    def rms_norm(self, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        if weight.shape == inputs.shape[-1:] and (library := self._select_library(inputs, weight)):
            return _apply(_RMSNorm, library, inputs, weight.contiguous(), float(eps))
        return super().rms_norm(inputs, weight, eps)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if gate.shape == up.shape and (library := self._select_library(gate, up)):
            return _apply(_SwiGLU, library, gate, up)
        return super().swiglu(gate, up)

    def apply_rope(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if supports_fused_rope(heads, cos, sin) and (library := self._select_library(heads, cos, sin)):
            return _apply(_RoPE, library, heads, cos.contiguous(), sin.contiguous(), 1.0)
        return super().apply_rope(heads, cos, sin)

    def causal_softmax(self, scores: Tensor, diagonal: Tensor, window: int | None) -> Tensor:
        is_supported = scores.shape[1:3] == diagonal.shape and scores.shape[4] <= _MAX_KEYS
        if is_supported and (library := self._select_library(scores)):
            return _apply(_CausalSoftmax, library, scores, diagonal.long().contiguous(), window or 0)
        return super().causal_softmax(scores, diagonal, window)

    def accumulate(self, total: Tensor, addend: Tensor) -> None:
        is_supported = total.shape == addend.shape and total.is_contiguous() and total.dtype == torch.float
        if is_supported and (library := self._select_library(addend)):
            library.call("accumulate", total, addend.contiguous(), total.numel())
        else:
            super().accumulate(total, addend)

    def logsumexp_stats(self, logits: Tensor, inv_temperature: Tensor) -> Tensor:
        if not (library := self._select_library(logits)):
            return super().logsumexp_stats(logits, inv_temperature)
        stats = logits.new_empty(3, len(logits), 1, dtype=torch.float)
        library.call("logsumexp_stats", stats, logits.contiguous(), inv_temperature.float().contiguous(), *logits.shape)
        return stats

    def logit_gradient(self, logits: Tensor, token_stats: Tensor, targets: Tensor) -> Tensor:
        if not (library := self._select_library(logits)):
            return super().logit_gradient(logits, token_stats, targets)
        grad = logits.new_empty(logits.shape)
        inputs = (tensor.contiguous() for tensor in (logits, token_stats.float(), targets.long()))
        library.call("logit_gradient", grad, *inputs, *logits.shape)
        return grad

    def paged_attention(self, query: Tensor, cache: PagedKVCache, options: AttentionOptions) -> Tensor | None:
        library = self._select_library(query, cache.keys, cache.values)
        if not library:
            return None
        max_blocks = cache.block_tables.shape[1]
        num_tokens, num_heads, _ = query.shape
        num_kv_heads, num_slots, head_dim = cache.keys.shape
        v_head_dim = cache.values.shape[2]
        output = query.new_empty(num_tokens, num_heads, v_head_dim)
        sizes = num_slots, max_blocks, num_tokens, num_kv_heads, num_heads // num_kv_heads, head_dim, v_head_dim
        sinks = None if options.sinks is None else options.sinks.float().contiguous()
        selected = None if options.selected_keys is None else options.selected_keys.int().contiguous()
        limits = 0 if selected is None else selected.shape[1], options.window or 0, options.chunk_size or 0
        factors = float(options.scale), float(options.softcap or 0)
        library.call("paged_attention", output, query.contiguous(), *cache, sinks, selected, *sizes, *limits, *factors)
        return output

    def _select_library(self, first: Tensor, *others: Tensor) -> NativeLibrary | None:
        """Return the library for the tensors' common dtype, or None if they need plain torch."""
        is_supported = first.is_cpu and first.numel() and all(other.dtype == first.dtype for other in others)
        return load_library(first.dtype).library if is_supported else None


class _UncheckedKernels(CPUKernels):
    """The kernels of one library that has yet to pass its check."""

    def __init__(self, library: NativeLibrary) -> None:
        self._library = library

    def _select_library(self, first: Tensor, *others: Tensor) -> NativeLibrary:
        return self._library


@cache
def load_library(dtype: torch.dtype) -> LoadResult:
    """Compile kernels.cpp for a dtype, and check it against torch."""

    def check(library: NativeLibrary) -> None:
        actual = _run_on_tiny_inputs(_UncheckedKernels(library), dtype)
        torch.testing.assert_close(actual, _run_on_tiny_inputs(Kernels(), dtype), rtol=0.03, atol=0.03)

    has_f16c = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    is_supported = dtype in (torch.float32, torch.bfloat16) or (dtype == torch.float16 and has_f16c)
    return compile_and_check("kernels.cpp", dtype, check) if is_supported else LoadResult()


def _run_on_tiny_inputs(kernels: Kernels, dtype: torch.dtype) -> list[Tensor]:
    x, y = torch.arange(2 * 3 * 40, device="cpu").sin().to(dtype).view(2, 3, 40)
    angles = y[:, :20].repeat(1, 2)
    return [
        kernels.rms_norm(x, y[0], 1e-6),
        kernels.swiglu(x, y),
        kernels.apply_rope(x[:, None], angles.cos(), angles.sin()),
        kernels.logsumexp_stats(x, torch.ones(3, 1, device="cpu")),
    ]


def _apply(function: Any, *args: Any) -> Tensor:
    """Apply an autograd function, and skip autograd's overhead under no_grad: a decode step makes hundreds of calls."""
    return function.apply(*args) if torch.is_grad_enabled() else function.forward(*args)


def _as_matrix(tensor: Tensor) -> tuple[Tensor, int]:
    """Return a tensor as `[rows, width]`, and its row stride. A slice of a fused projection is not copied."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    return rows, rows.stride(0)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(library: NativeLibrary, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        output = inputs.new_empty(inputs.shape)
        rows, stride = _as_matrix(inputs)
        library.call("rms_norm", output, rows, stride, weight, *rows.shape, eps)
        return output

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.library, *tensors, ctx.eps = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        grad_input = inputs.new_empty(inputs.shape)
        rows, stride = _as_matrix(inputs)
        num_partials = -(-len(rows) // _ROWS_PER_PARTIAL_GRAD)
        partial_grads = weight.new_zeros(num_partials, len(weight), dtype=torch.float)
        args = grads[0].contiguous(), rows, stride, weight, *rows.shape, _ROWS_PER_PARTIAL_GRAD, ctx.eps
        ctx.library.call("rms_norm_backward", grad_input, partial_grads, *args)
        return None, grad_input, partial_grads.sum(0).to(weight.dtype), None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(library: NativeLibrary, gate: Tensor, up: Tensor) -> Tensor:
        output = gate.new_empty(gate.shape)
        rows, stride = _as_matrix(gate)
        library.call("swiglu", output, rows, stride, *_as_matrix(up), *rows.shape)
        return output

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.library = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
        rows, stride = _as_matrix(gate)
        args = grads[0].contiguous(), rows, stride, *_as_matrix(up), *rows.shape
        ctx.library.call("swiglu_backward", grad_gate, grad_up, *args)
        return None, grad_gate, grad_up


class _CausalSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(library: NativeLibrary, scores: Tensor, diagonal: Tensor, window: int) -> Tensor:
        output = scores.new_empty(scores.shape)
        rows = scores.contiguous().flatten(0, 3)
        group_size = scores.shape[3]
        library.call("causal_softmax", output, rows, diagonal, diagonal.numel(), group_size, window, *rows.shape)
        return output

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        [output] = ctx.saved_tensors
        return None, softmax_backward(grads[0], output), None, None


class _RoPE(torch.autograd.Function):
    """RoPE with a `direction` of 1. Its gradient is the opposite rotation, with -1."""

    @staticmethod
    def forward(library: NativeLibrary, heads: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
        output = heads.new_empty(heads.shape)
        library.call("rope", output, *_as_matrix(heads.flatten(1)), cos, sin, *heads.shape, direction)
        return output

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.library = inputs[0]
        ctx.save_for_backward(*inputs[2:4])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, _RoPE.forward(ctx.library, grads[0], cos, sin, -1.0), None, None, None
