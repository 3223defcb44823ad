"""bitsandbytes' NF4 operators, which lie below its documented functions, and its import."""

import importlib
import importlib.util
import logging
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

BLOCK_SIZE = 64  # Consecutive weights that share a scale. This is bitsandbytes' default.


def has_bitsandbytes() -> bool:
    """Return whether bitsandbytes is installed."""
    return importlib.util.find_spec("bitsandbytes") is not None


@cache
def import_bitsandbytes() -> Any:
    """Import bitsandbytes with no web request, and return its operators.

    On some CPUs its import downloads a kernel from the Hub if the package `kernels` is there, and warns if it is not.
    Nothing here calls that kernel.
    """
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    modules: dict[str, Any] = sys.modules
    kernels, was_disabled = modules.get("kernels"), logger.disabled
    modules["kernels"], logger.disabled = None, True
    try:
        importlib.import_module("bitsandbytes")
    finally:
        logger.disabled = was_disabled
        del modules["kernels"]
        if kernels:
            modules["kernels"] = kernels
    return torch.ops.bitsandbytes


def quantize_nf4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes, two in a byte, and each block's float32 absolute maximum. Both are flat."""
    codes, absmax = import_bitsandbytes().quantize_4bit(weight.contiguous(), BLOCK_SIZE, "nf4", torch.uint8)
    return codes.flatten(), absmax


def dequantize_nf4(codes: Tensor, absmax: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the weights that `quantize_nf4`'s results stand for, `[num_blocks, BLOCK_SIZE]`."""
    shape = (len(absmax), BLOCK_SIZE)
    return import_bitsandbytes().dequantize_4bit(codes[:, None], absmax, BLOCK_SIZE, "nf4", shape, dtype)


def matmul_nf4(inputs: Tensor, codes: Tensor, absmax: Tensor, shape: Sequence[int]) -> Tensor:
    """Compute `inputs @ weight.T`. For few tokens on a GPU, one kernel does so with no dequantized copy."""
    return import_bitsandbytes().gemm_4bit(inputs, codes[:, None], shape, absmax, BLOCK_SIZE, "nf4")
