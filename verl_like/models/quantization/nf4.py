"""NF4, QLoRA's 4-bit format: 64 consecutive weights share a float32 scale. bitsandbytes has the kernels."""

import logging
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.compat.bitsandbytes import BLOCK_SIZE, dequantize_nf4, matmul_nf4, quantize_nf4
from verl_like.errors import describe_error
from verl_like.platforms.kernels import describe_mismatch

logger = logging.getLogger(__name__)

_CODE_BYTES = BLOCK_SIZE // 2
_BLOCK_BYTES = _CODE_BYTES + torch.float32.itemsize
_MATMUL_TOLERANCE = 0.02


class NF4:
    """The `WeightFormat` of QLoRA. A packed matrix has a row for each block, and holds its codes, then its scales."""

    bytes_per_weight = _BLOCK_BYTES / BLOCK_SIZE

    def packed_shape(self, shape: Sequence[int], dtype: torch.dtype) -> tuple[int, int] | None:
        num_blocks, remainder = divmod(math.prod(shape), BLOCK_SIZE)
        return None if remainder else (num_blocks, _BLOCK_BYTES // dtype.itemsize)

    def quantize(self, matrix: Tensor, dtype: torch.dtype) -> Tensor:
        codes, absmax = quantize_nf4(matrix)
        return torch.cat([codes, absmax.view(torch.uint8)]).view(len(absmax), _BLOCK_BYTES).view(dtype)

    def dequantize(self, packed: Tensor, shape: Sequence[int]) -> Tensor:
        return dequantize_nf4(*_unpack(packed, shape), packed.dtype).view(-1, *shape)

    def linear(self, inputs: Tensor, packed: Tensor, shape: Sequence[int]) -> Tensor:
        return _matmul(inputs, packed, shape, transpose=True)


def _unpack(packed: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the codes and the scales of packed matrices of this shape. For a single matrix they are views."""
    num_blocks = math.prod(shape) // BLOCK_SIZE
    matrices = packed.view(torch.uint8).view(-1, num_blocks * _BLOCK_BYTES)
    codes, absmax = matrices.tensor_split([num_blocks * _CODE_BYTES], 1)
    return codes.flatten(), absmax.flatten().view(torch.float32)


# An operator, and not an autograd function: in that, `torch.compile` would see both passes dequantize the same weight,
# and save the first result for the second.
@torch.library.custom_op("verl_like::nf4_matmul", mutates_args=())
def _matmul(inputs: Tensor, packed: Tensor, shape: Sequence[int], transpose: bool) -> Tensor:
    """Compute `inputs @ weight`, or with `transpose` `inputs @ weight.T`. The backward pass saves only `packed`."""
    codes, absmax = _unpack(packed, shape)
    if transpose and inputs.numel() and _has_working_matmul(inputs.device, inputs.dtype):
        return matmul_nf4(inputs.contiguous(), codes, absmax, shape)
    weight = dequantize_nf4(codes, absmax, inputs.dtype).view(*shape)
    return inputs @ (weight.T if transpose else weight)


@_matmul.register_fake
def _(inputs: Tensor, packed: Tensor, shape: Sequence[int], transpose: bool) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], shape[0] if transpose else shape[1])


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, packed, ctx.shape, ctx.transpose = inputs
    ctx.save_for_backward(packed)


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    return _matmul(grad_output, ctx.saved_tensors[0], ctx.shape, not ctx.transpose), None, None, None


_matmul.register_autograd(_backward, setup_context=_save_for_backward)


@cache
def _has_working_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether bitsandbytes' fused matmul equals a plain one with the dequantized weight, for one token and for many."""
    noise = torch.randn(256, 256, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype)
    codes, absmax = quantize_nf4(noise)
    weight = dequantize_nf4(codes, absmax, dtype).view(noise.shape)
    batches = [noise[:num_tokens] for num_tokens in (1, 8, 256)]
    try:
        actual = [matmul_nf4(inputs, codes, absmax, noise.shape).float() for inputs in batches]
        failure = describe_mismatch(actual, [F.linear(inputs, weight).float() for inputs in batches], _MATMUL_TOLERANCE)
    except (AttributeError, RuntimeError) as error:  # Older releases lack the operator.
        failure = describe_error(error).splitlines()[0]
    if failure:
        logger.warning("4-bit weights are dequantized for each matmul, since the fused kernel failed: %s", failure)
    return not failure
