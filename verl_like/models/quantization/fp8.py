"""FP8 weights for generation: e4m3, with a scale for each output channel."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from verl_like.platforms.fp8 import FP8_DTYPE, MATMUL_ALIGNMENT, fp8_linear, quantize_rows

_SCALE_BYTES = torch.float32.itemsize


class FP8:
    """The `WeightFormat` of devices with FP8 matmuls. A packed matrix holds all its values and then all its scales."""

    def packed_shape(self, shape: Sequence[int], dtype: torch.dtype) -> tuple[int, int] | None:
        rows, columns = shape
        is_aligned = rows % MATMUL_ALIGNMENT == columns % MATMUL_ALIGNMENT == 0
        return (rows, (columns + _SCALE_BYTES) // dtype.itemsize) if is_aligned else None

    def quantize(self, matrix: Tensor, dtype: torch.dtype) -> Tensor:
        parts = [part.flatten().view(torch.uint8) for part in quantize_rows(matrix.to(dtype))]
        return torch.cat(parts).view(len(matrix), -1).view(dtype)

    def dequantize(self, packed: Tensor, shape: Sequence[int]) -> Tensor:
        values, scales = _unpack(packed, shape)
        return (values.float() * scales).to(packed.dtype)[None]

    def linear(self, inputs: Tensor, packed: Tensor, shape: Sequence[int]) -> Tensor:
        return fp8_linear(inputs, *_unpack(packed, shape))


def _unpack(packed: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return views of one matrix's values, `[rows, columns]`, and of its scales, `[rows, 1]`."""
    values, scales = packed.view(torch.uint8).flatten().tensor_split([math.prod(shape)])
    return values.view(FP8_DTYPE).view(*shape), scales.view(torch.float32).view(-1, 1)
