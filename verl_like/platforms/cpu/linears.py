"""Products with a weight that is laid out for its kernel once, rather than in every call."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.platforms.cpu.native import Library

logger = logging.getLogger(__name__)

Product = Callable[[Tensor], Tensor]
Packer = Callable[[Tensor, Tensor | None], Product]


@cache
def packer(dtype: torch.dtype) -> Packer | None:
    """The fastest that works here."""
    if dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):  # Timed on no other.
        with suppress(OSError):  # The fused kernels say that there is no compiler.
            _library()
            if _works(_in_panels, dtype):
                return _in_panels
    return _for_onednn if _works(_for_onednn, dtype) else None


@cache
def _library() -> Library:
    return Library(torch.float32, "products.cpp")


def _in_panels(weight: Tensor, bias: Tensor | None) -> Product:
    call, (words, size) = _library(), weight.shape
    panel = call("panel_width")
    whole = F.pad(weight.detach(), (0, 0, 0, -words % panel)) if words % panel else weight.detach()
    packed, width = whole.unflatten(0, (-1, panel)).mT.contiguous(), len(whole)

    def product(inputs: Tensor) -> Tensor:
        if inputs.dtype != packed.dtype or inputs.shape[-1] != size or not inputs.numel():  # C checks nothing.
            return F.linear(inputs, weight, bias)
        outputs = inputs.new_empty(*inputs.shape[:-1], width)
        call("packed_product", outputs, inputs.contiguous(), packed, inputs.numel() // size, width, size)
        outputs = outputs if width == words else outputs[..., :words].contiguous()
        return outputs if bias is None else outputs.add_(bias)

    return product


def _for_onednn(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 64)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: product(inputs, packed, bias, "none", [], "")


def _works(pack: Packer, dtype: torch.dtype) -> bool:
    weight, inputs = torch.linspace(-1, 1, 512, dtype=dtype, device="cpu").view(2, 16, 16)
    try:
        torch.testing.assert_close(pack(weight, None)(inputs), F.linear(inputs, weight), rtol=0.02, atol=0.02)
    except (AssertionError, AttributeError, RuntimeError) as error:
        logger.warning("Decoding without a kernel for packed weights: %s", str(error).splitlines()[0])
        return False
    return True
