"""FP8 (e4m3) with a scale for each row: quantization on any device, and the matmul of those that have FP8 units."""

import logging
from functools import cache

import torch
from torch import Tensor

from verl_like.compat.torch_fp8 import scaled_mm
from verl_like.errors import describe_error
from verl_like.platforms.kernels import describe_mismatch

logger = logging.getLogger(__name__)

FP8_DTYPE = torch.float8_e4m3fn
MATMUL_ALIGNMENT = 16  # Both sizes of a weight must be multiples of this.
_LARGEST = torch.finfo(FP8_DTYPE).max
_SMALLEST_SCALE = 1e-12  # For a row of zeros.
_TOLERANCE = 0.02


def quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return FP8 values, `[..., columns]`, and the float32 scales to multiply them by, `[..., 1]`."""
    scales = (rows.abs().amax(-1, keepdim=True).float() / _LARGEST).clamp(min=_SMALLEST_SCALE)
    return (rows / scales).clamp(-_LARGEST, _LARGEST).to(FP8_DTYPE), scales


def round_rows(rows: Tensor) -> Tensor:
    """Return what `quantize_rows` leaves of a tensor, in its own dtype."""
    values, scales = quantize_rows(rows)
    return (values.float() * scales).to(rows.dtype)


def fp8_linear(inputs: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """Compute `inputs @ (weight * scales).T` in FP8. Each token of `inputs` is quantized with a scale of its own."""
    tokens, token_scales = quantize_rows(inputs.reshape(-1, inputs.shape[-1]).contiguous())
    outputs = scaled_mm(tokens, weight.T, token_scales, scales.view(1, -1), inputs.dtype)
    return outputs.view(*inputs.shape[:-1], len(weight))


@cache
def has_fp8_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `fp8_linear` pays on this device, and gives the right result for inputs of this dtype."""
    if device.type == "cpu":  # It would be emulated.
        return False
    if failure := find_matmul_failure(device, dtype):
        logger.warning("Weights are rounded to FP8, but held as %s, since FP8 matmuls fail here: %s", dtype, failure)
    return not failure


def find_matmul_failure(device: torch.device, dtype: torch.dtype) -> str | None:
    """Compare `fp8_linear` with a float32 matmul of the same rounded operands, and describe what goes wrong."""
    noise = torch.randn(2, 48, 64, generator=torch.Generator().manual_seed(0), device="cpu")
    inputs, weight = (noise * noise[:, :, :1].exp()).to(dtype)  # Rows of different sizes expose a misplaced scale.
    expected = round_rows(inputs.float()) @ round_rows(weight.float()).T
    try:
        quantized = quantize_rows(weight.to(device))
        actual = [fp8_linear(inputs[:count].to(device), *quantized).float().cpu() for count in (1, 35)]
    except (RuntimeError, TypeError, ValueError) as error:
        return describe_error(error).splitlines()[0]
    return describe_mismatch(actual, [expected[:1], expected[:35]], _TOLERANCE)
