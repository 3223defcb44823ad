"""RMSNorm, SwiGLU and RoPE, with their gradients. They compute in float32, and read strided inputs in place."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 2048  # Entries that a program holds at once.
_TILES_TO_A_PART = 16  # Of a norm's weight's gradient. The parts are then summed, with no atomics.


def rms_norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _RMSNorm.apply(inputs, weight.contiguous(), eps)


def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate, up)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _RoPE.apply(heads, cos.contiguous(), sin.contiguous(), 1.0)


def _strided(tensor: Tensor, *shape: int) -> Tensor:
    """In that shape, with dense rows. A slice of a fused QKV or gate-up projection is not copied."""
    view = tensor.reshape(shape)
    return view if view.stride(-1) == 1 else view.contiguous()


def _norm_arguments(inputs: Tensor, weight: Tensor, eps: float) -> tuple[int, tuple[Any, ...], dict[str, int]]:
    """How many tiles there are, and the arguments that both directions take."""
    heads, width = inputs.shape[-2] if inputs.ndim == 4 else 1, len(weight)
    view, columns = _strided(inputs, -1, heads, width), triton.next_power_of_2(width)
    rows, height = len(view) * heads, max(_TILE // columns, 1)
    sizes = {"WIDTH": width, "ROWS": height, "COLUMNS": columns, "num_warps": min(max(columns // 512, 4), 16)}
    return triton.cdiv(rows, height), (view, weight, view.stride(0), view.stride(1), heads, rows, eps), sizes


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        output, (tiles, given, sizes) = inputs.new_empty(inputs.shape), _norm_arguments(inputs, weight, eps)
        _norm[(tiles,)](output, *given, **sizes)
        ctx.save_for_backward(inputs, weight)
        ctx.eps = eps
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs, weight = ctx.saved_tensors
        input_grad, (tiles, given, sizes) = inputs.new_empty(inputs.shape), _norm_arguments(inputs, weight, ctx.eps)
        parts = weight.new_empty(triton.cdiv(tiles, _TILES_TO_A_PART), len(weight), dtype=torch.float)
        _norm_backward[(len(parts),)](input_grad, parts, grads[0].contiguous(), *given, **sizes, TILES=_TILES_TO_A_PART)
        return input_grad, parts.sum(0).to(weight.dtype), None


@triton.jit(do_not_specialize=["heads", "rows"])
def _norm(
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
    inside = (row < rows) & (column < WIDTH)
    start = (row // heads).to(tl.int64) * token_stride + row % heads * head_stride
    values = tl.load(inputs + start + column, inside, 0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    tl.store(output + row.to(tl.int64) * WIDTH + column, normed * tl.load(weight + column, column < WIDTH), inside)


@triton.jit(do_not_specialize=["heads", "rows"])
def _norm_backward(
    input_grad: tl.tensor,
    weight_grads: tl.tensor,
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
    part, column = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    gain, by_weight = (
        tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32),
        tl.zeros([ROWS, COLUMNS], tl.float32),
    )
    for tile in range(TILES):
        row = (part * TILES + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        inside, dense = (row < rows) & (column < WIDTH), row.to(tl.int64) * WIDTH + column
        start = (row // heads).to(tl.int64) * token_stride + row % heads * head_stride
        values = tl.load(inputs + start + column, inside, 0.0).to(tl.float32)
        grad = tl.load(grads + dense, inside, 0.0).to(tl.float32)
        inv_rms = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
        normed, by_normed = tl.where(inside, values * inv_rms, 0.0), grad * gain
        along = tl.sum(by_normed * normed, 1, keep_dims=True) / WIDTH
        tl.store(input_grad + dense, (by_normed - normed * along) * inv_rms, inside)
        by_weight += grad * normed
    tl.store(weight_grads + part * WIDTH + column, tl.sum(by_weight, 0, keep_dims=True), column < WIDTH)


def _swiglu_arguments(gate: Tensor, up: Tensor) -> tuple[tuple[int, int], tuple[Any, ...]]:
    """The grid, and the arguments that both directions take."""
    gate, up = (_strided(each, -1, each.shape[-1]) for each in (gate, up))
    (rows, width), tile = gate.shape, _TILE // 2
    return (rows, triton.cdiv(width, tile)), (gate, up, gate.stride(0), up.stride(0), width, tile)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        output, (grid, given) = gate.new_empty(gate.shape), _swiglu_arguments(gate, up)
        _swiglu[grid](output, *given)
        ctx.save_for_backward(gate, up)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        both, (grid, given) = (gate.new_empty(gate.shape), up.new_empty(up.shape)), _swiglu_arguments(gate, up)
        _swiglu_backward[grid](*both, grads[0].contiguous(), *given)
        return both


@triton.jit
def _swiglu(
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
def _swiglu_backward(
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
    inside, dense = columns < width, row * width + columns
    gate = tl.load(gates + row * gate_stride + columns, inside).to(tl.float32)
    up = tl.load(ups + row * up_stride + columns, inside).to(tl.float32)
    grad, sigmoid = tl.load(grads + dense, inside).to(tl.float32), tl.sigmoid(gate)
    tl.store(gate_grad + dense, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
    tl.store(up_grad + dense, grad * gate * sigmoid, inside)


class _RoPE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
        (tokens, count, size), output, heads = heads.shape, heads.new_empty(heads.shape), _strided(heads, *heads.shape)
        half = triton.next_power_of_2(size // 2)
        height = min(triton.next_power_of_2(count), max(_TILE // (2 * half), 1))
        given = output, heads, cos, sin, heads.stride(0), heads.stride(1), direction
        _rope[tokens, triton.cdiv(count, height)](*given, HEADS=count, HALF=size // 2, ROWS=height, COLUMNS=half)
        ctx.save_for_backward(cos, sin)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return _RoPE.apply(grads[0], *ctx.saved_tensors, -1.0), None, None, None


@triton.jit
def _rope(
    output: tl.tensor,
    heads: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    token_stride: int,
    head_stride: int,
    direction: float,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    head = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    inside, angle = (head < HEADS) & (column < HALF), token * 2 * HALF + column
    cos = tl.load(cosines + angle, column < HALF).to(tl.float32)
    sin = tl.load(sines + angle, column < HALF).to(tl.float32) * direction
    source = heads + token * token_stride + head * head_stride + column
    first, second = tl.load(source, inside).to(tl.float32), tl.load(source + HALF, inside).to(tl.float32)
    target = output + (token * HEADS + head) * 2 * HALF + column
    tl.store(target, first * cos - second * sin, inside)
    tl.store(target + HALF, second * cos + first * sin, inside)
