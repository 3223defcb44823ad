"""RMSNorm, SwiGLU and RoPE, with their gradients. They compute in float32, and read strided inputs in place."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 2048  # Elements that a program holds at once.
# Tiles that add to one partial sum of RMSNorm's weight gradient. Summing those afterwards needs no atomics.
_TILES_PER_PARTIAL_GRAD = 16


def rms_norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Compute `Kernels.rms_norm`."""
    return _RMSNorm.apply(inputs, weight.contiguous(), eps)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Compute `Kernels.swiglu`."""
    return _SwiGLU.apply(gate, up)


def apply_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Compute `Kernels.apply_rope`."""
    return _RoPE.apply(heads, cos.contiguous(), sin.contiguous())


def _opaque(shapes: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a kernel's launcher a custom operator under `torch.compile`. `shapes` builds its outputs, empty.

    An eager call goes straight to the launcher, since an operator's dispatch takes longer than the launch.
    """

    def decorate(launch: Callable[..., Any]) -> Callable[..., Any]:
        operator = torch.library.custom_op(f"verl_like::{launch.__name__.lstrip('_')}", launch, mutates_args=())
        operator.register_fake(shapes)
        return lambda *args: operator(*args) if torch.compiler.is_dynamo_compiling() else launch(*args)

    return decorate


def _like_first(first: Tensor, *_: Any) -> Tensor:
    return first.new_empty(first.shape)


def _like_first_two(first: Tensor, second: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _like_first(first), _like_first(second)


def _reshape_dense_rows(tensor: Tensor, *shape: int) -> Tensor:
    """Reshape, with a last stride of 1. A slice of a fused QKV or gate-up projection is not copied."""
    view = tensor.reshape(shape)
    return view if view.stride(-1) == 1 else view.contiguous()


def _build_rms_norm_args(inputs: Tensor, weight: Tensor, eps: float) -> tuple[int, tuple[Any, ...], dict[str, int]]:
    """Return the number of tiles, and the arguments and constants that the forward and backward kernels share."""
    heads = inputs.shape[-2] if inputs.ndim == 4 else 1  # A QK norm's input has heads.
    width = len(weight)
    view = _reshape_dense_rows(inputs, -1, heads, width)
    rows = len(view) * heads
    columns = triton.next_power_of_2(width)
    tile_rows = max(_TILE // columns, 1)
    constants = {"WIDTH": width, "ROWS": tile_rows, "COLUMNS": columns, "num_warps": min(max(columns // 512, 4), 16)}
    return triton.cdiv(rows, tile_rows), (view, weight, view.stride(0), view.stride(1), heads, rows, eps), constants


@_opaque(shapes=_like_first)
def _rms_norm_forward(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    output = inputs.new_empty(inputs.shape)
    num_tiles, args, constants = _build_rms_norm_args(inputs, weight, eps)
    _rms_norm_kernel[(num_tiles,)](output, *args, **constants)
    return output


@_opaque(shapes=_like_first_two)
def _rms_norm_backward(inputs: Tensor, weight: Tensor, eps: float, grad: Tensor) -> tuple[Tensor, Tensor]:
    input_grad = inputs.new_empty(inputs.shape)
    num_tiles, args, constants = _build_rms_norm_args(inputs, weight, eps)
    partial_grads = weight.new_empty(triton.cdiv(num_tiles, _TILES_PER_PARTIAL_GRAD), len(weight), dtype=torch.float)
    _rms_norm_backward_kernel[(len(partial_grads),)](
        input_grad, partial_grads, grad.contiguous(), *args, **constants, TILES=_TILES_PER_PARTIAL_GRAD
    )
    return input_grad, partial_grads.sum(0).to(weight.dtype)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.eps = eps
        return _rms_norm_forward(inputs, weight, eps)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        input_grad, weight_grad = _rms_norm_backward(*ctx.saved_tensors, ctx.eps, grads[0])
        return input_grad, weight_grad, None


@triton.jit(do_not_specialize=["heads", "rows"])
def _rms_norm_kernel(
    output: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    token_stride: int,
    head_stride: int,
    heads: int,
    rows: int,
    eps: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    start = (row // heads).to(tl.int64) * token_stride + row % heads * head_stride
    values = tl.load(inputs + start + column, mask, 0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    tl.store(output + row.to(tl.int64) * WIDTH + column, normed * tl.load(weight + column, column < WIDTH), mask)


@triton.jit(do_not_specialize=["heads", "rows"])
def _rms_norm_backward_kernel(
    input_grad: tl.tensor,
    partial_grads: tl.tensor,
    grads: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    token_stride: int,
    head_stride: int,
    heads: int,
    rows: int,
    eps: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    partial, column = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    grad_weight = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tile in range(TILES):
        row = (partial * TILES + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        mask = (row < rows) & (column < WIDTH)
        offsets = row.to(tl.int64) * WIDTH + column
        start = (row // heads).to(tl.int64) * token_stride + row % heads * head_stride
        values = tl.load(inputs + start + column, mask, 0.0).to(tl.float32)
        grad = tl.load(grads + offsets, mask, 0.0).to(tl.float32)
        inv_rms = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
        normed = tl.where(mask, values * inv_rms, 0.0)
        grad_normed = grad * gain
        projection = tl.sum(grad_normed * normed, 1, keep_dims=True) / WIDTH
        tl.store(input_grad + offsets, (grad_normed - normed * projection) * inv_rms, mask)
        grad_weight += grad * normed
    tl.store(partial_grads + partial * WIDTH + column, tl.sum(grad_weight, 0, keep_dims=True), column < WIDTH)


def _build_swiglu_args(gate: Tensor, up: Tensor) -> tuple[tuple[int, int], tuple[Any, ...]]:
    """Return the grid, and the arguments that the forward and backward kernels share."""
    gate, up = (_reshape_dense_rows(tensor, -1, tensor.shape[-1]) for tensor in (gate, up))
    rows, width = gate.shape
    tile = _TILE // 2
    return (rows, triton.cdiv(width, tile)), (gate, up, gate.stride(0), up.stride(0), width, tile)


@_opaque(shapes=_like_first)
def _swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    output = gate.new_empty(gate.shape)
    grid, args = _build_swiglu_args(gate, up)
    _swiglu_kernel[grid](output, *args)
    return output


@_opaque(shapes=_like_first_two)
def _swiglu_backward(gate: Tensor, up: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    input_grads = (gate.new_empty(gate.shape), up.new_empty(up.shape))
    grid, args = _build_swiglu_args(gate, up)
    _swiglu_backward_kernel[grid](*input_grads, grad.contiguous(), *args)
    return input_grads


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _swiglu_forward(gate, up)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        return _swiglu_backward(*ctx.saved_tensors, grads[0])


@triton.jit
def _swiglu_kernel(
    output: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    gate_stride: int,
    up_stride: int,
    width: int,
    TILE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = tl.load(gates + row * gate_stride + columns, columns < width).to(tl.float32)
    up = tl.load(ups + row * up_stride + columns, columns < width).to(tl.float32)
    tl.store(output + row * width + columns, gate * tl.sigmoid(gate) * up, columns < width)


@triton.jit
def _swiglu_backward_kernel(
    gate_grad: tl.tensor,
    up_grad: tl.tensor,
    grads: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    gate_stride: int,
    up_stride: int,
    width: int,
    TILE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < width
    offsets = row * width + columns
    gate = tl.load(gates + row * gate_stride + columns, mask).to(tl.float32)
    up = tl.load(ups + row * up_stride + columns, mask).to(tl.float32)
    grad = tl.load(grads + offsets, mask).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(gate_grad + offsets, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), mask)
    tl.store(up_grad + offsets, grad * gate * sigmoid, mask)


@_opaque(shapes=_like_first)
def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    """Apply RoPE with a `direction` of 1. Its gradient is the opposite rotation, with -1."""
    num_tokens, num_heads, head_dim = heads.shape
    output = heads.new_empty(heads.shape)
    heads = _reshape_dense_rows(heads, *heads.shape)
    tile_columns = triton.next_power_of_2(head_dim // 2)
    tile_rows = min(triton.next_power_of_2(num_heads), max(_TILE // (2 * tile_columns), 1))
    args = output, heads, cos.contiguous(), sin.contiguous(), heads.stride(0), heads.stride(1), direction
    _rope_kernel[num_tokens, triton.cdiv(num_heads, tile_rows)](
        *args, NUM_HEADS=num_heads, HALF_DIM=head_dim // 2, ROWS=tile_rows, COLUMNS=tile_columns
    )
    return output


class _RoPE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(heads, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _rotate(grads[0], *ctx.saved_tensors, -1.0), None, None


@triton.jit
def _rope_kernel(
    output: tl.tensor,
    heads: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    token_stride: int,
    head_stride: int,
    direction: float,
    NUM_HEADS: tl.constexpr,
    HALF_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    head = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    mask = (head < NUM_HEADS) & (column < HALF_DIM)
    angle_offsets = token * 2 * HALF_DIM + column
    cos = tl.load(cosines + angle_offsets, column < HALF_DIM).to(tl.float32)
    sin = tl.load(sines + angle_offsets, column < HALF_DIM).to(tl.float32) * direction
    source = heads + token * token_stride + head * head_stride + column
    first, second = tl.load(source, mask).to(tl.float32), tl.load(source + HALF_DIM, mask).to(tl.float32)
    target = output + (token * NUM_HEADS + head) * 2 * HALF_DIM + column
    tl.store(target, first * cos - second * sin, mask)
    tl.store(target + HALF_DIM, second * cos + first * sin, mask)
