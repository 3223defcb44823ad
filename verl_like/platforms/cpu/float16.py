"""Float16 matmuls on a CPU that has no instructions for them. Torch's own then take up to 25 times float32's time."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from verl_like.compat.torch import intercept_operators

_MATMULS = {"mm", "addmm", "bmm", "baddbmm", "_grouped_mm"}


def upcast_matmuls() -> AbstractContextManager[Any]:
    """Return a context in which a float16 matmul is computed in float32 and then rounded, as a GPU's is."""
    return intercept_operators(_run_operator)


def _run_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_matmul = operator.overloadpacket.__name__ in _MATMULS and operator is operator.overloadpacket.default
    if not (is_matmul and all(map(_is_float16, args[:2]))):
        return operator(*args, **kwargs)
    return operator(*(each.float() if _is_float16(each) else each for each in args), **kwargs).half()


def _is_float16(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float16
