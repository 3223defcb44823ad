"""Torch's FP8 matmul, whose form for row scales is the same in every supported version only under its private name."""

import torch
from torch import Tensor

from verl_like.compat.torch import TORCH


def scaled_mm(left: Tensor, right: Tensor, row_scales: Tensor, column_scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute `(left * row_scales) @ (right * column_scales)` in `dtype`. `right` is column-major."""
    return TORCH.get(torch, "_scaled_mm")(left, right, scale_a=row_scales, scale_b=column_scales, out_dtype=dtype)
