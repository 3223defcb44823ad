"""Names and limits of dtypes, and keeping float32 matmuls and convolutions from running in TF32 or bfloat16."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

FLOAT16_RANGE_HINT = "Some models' activations exceed 65,504, the most that float16 holds. Try model.dtype=bfloat16."


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name as configs spell it: `bfloat16`."""
    return str(dtype).removeprefix("torch.")


@contextmanager
def ieee_float32() -> Iterator[None]:
    """Turn TF32 and bfloat16 off in float32 matmuls and convolutions, whatever the user or their image has set."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        operators = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv
        for operator in operators:
            stack.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
        # Torch's older switch must agree with the per-operator ones. It cannot be read if they already disagree.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for operator in operators:
            operator.fp32_precision = "ieee"
        yield
