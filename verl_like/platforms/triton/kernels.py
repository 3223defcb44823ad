"""Kernels for a GPU. Each is compared with plain torch at its first call, and gives way to that if it fails."""

import importlib
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from verl_like.errors import cause_of
from verl_like.platforms.attention import AttentionOptions, Spans, blocked_attention
from verl_like.platforms.kernels import BLOCK_SIZE, Kernels, PagedKV

logger = logging.getLogger(__name__)

_MODULES = {
    **dict.fromkeys(["rms_norm", "gated_silu", "rotate"], "layers"),
    **dict.fromkeys(["logit_sums", "logit_gradient"], "head"),
    "paged_attention": "attention",
}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_WIDEST_NORM = 2**14  # A row lies in one program's registers.
_PLAIN = Kernels()

_Heads = tuple[int, int, int, int, bool, bool]
"""Query heads, key heads, the sizes of a key and of a value, and whether there is a window and a soft cap."""


class TritonKernels(Kernels):
    def __init__(self, device_type: str = "cuda") -> None:
        """Triton's interpreter runs them on `cpu`."""
        self._device_type = device_type
        self._checked: dict[tuple[object, ...], Callable[..., Tensor] | None] = {}

    def rms_norm(self, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        fits = weight.shape == inputs.shape[-1:] and len(weight) <= _WIDEST_NORM
        return ((fits and self._kernel("rms_norm", inputs, weight)) or super().rms_norm)(inputs, weight, eps)

    def gated_silu(self, gate: Tensor, up: Tensor) -> Tensor:
        return ((gate.shape == up.shape and self._kernel("gated_silu", gate, up)) or super().gated_silu)(gate, up)

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        fits = cos.shape == sin.shape == heads.shape[::2] and not (heads.shape[2] % 2 or cos.requires_grad)
        return ((fits and self._kernel("rotate", heads, cos, sin)) or super().rotate)(heads, cos, sin)

    def logit_sums(self, logits: Tensor, sharpness: Tensor) -> Tensor:
        return (self._kernel("logit_sums", logits) or super().logit_sums)(logits, sharpness)

    def logit_gradient(self, logits: Tensor, factors: Tensor, targets: Tensor) -> Tensor:
        return (self._kernel("logit_gradient", logits) or super().logit_gradient)(logits, factors, targets)

    def paged_attention(self, query: Tensor, cache: PagedKV, options: AttentionOptions) -> Tensor | None:
        sizes = query.shape[1], len(cache.keys), query.shape[2], cache.values.shape[2]
        heads = *sizes, bool(options.window), bool(options.softcap)
        kernel = self._kernel("paged_attention", query, cache.keys, cache.values, heads=heads)
        return kernel(query, cache, options) if kernel else None

    def check(self, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, str | None]]:
        """Each kernel's name, and its fault if it has one."""
        for name in _MODULES:
            yield f"Triton's {name}", _fault_of(name, device, dtype, (4, 2, 128, 128, False, False))

    def _kernel(
        self, name: str, first: Tensor, *others: Tensor, heads: _Heads | None = None
    ) -> Callable[..., Tensor] | None:
        fits = first.device.type == self._device_type and first.dtype in _DTYPES and first.numel()
        if not fits or any(other.dtype != first.dtype for other in others):
            return None
        if (case := (name, first.dtype, heads)) not in self._checked:
            if fault := _fault_of(name, first.device, first.dtype, heads):
                logger.warning("The Triton kernel %s failed its check, so torch does its work, slower: %s", name, fault)
            self._checked[case] = None if fault else _load(name)
        return self._checked[case]


def _load(name: str) -> Callable[..., Tensor]:
    return getattr(importlib.import_module(f"{__package__}.{_MODULES[name]}"), name)


def _fault_of(name: str, device: torch.device, dtype: torch.dtype, heads: _Heads | None) -> str | None:
    """Try a kernel on a tiny input, against plain torch in float32."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    try:
        if name == "paged_attention":
            assert heads
            pairs = [_paged_trial(_load(name), noise, heads)]
        else:
            pairs = _trial(name, noise)
    except torch.OutOfMemoryError:  # That says nothing of the kernel.
        raise
    except Exception as error:  # Triton may be missing, or lack a C compiler, or this GPU.
        return cause_of(error).splitlines()[0]
    error_share = max(((got - right).norm() / right.norm()).nan_to_num(1).item() for got, right in pairs)
    return f"off by {error_share:.0%}" if error_share > 0.02 else None


def _trial(name: str, noise: Callable[..., Tensor]) -> list[tuple[Tensor, Tensor]]:
    """The kernel's output and gradients, each beside the right one."""
    angles, one = noise(3, 64).repeat(1, 2), noise(3, 1).float() ** 0
    cases: dict[str, tuple[Sequence[Tensor], Sequence[Any]]] = {  # The arguments that get a gradient, and the others.
        "rms_norm": ([noise(3, 128), noise(128)], [1e-6]),
        "gated_silu": ([noise(3, 128), noise(3, 128)], []),
        "rotate": ([noise(3, 8, 128)], [angles.cos(), angles.sin()]),
        "logit_sums": ([], [noise(3, 256), one / 2]),
        "logit_gradient": ([], [noise(3, 256), torch.cat([one, noise(3, 4).float()], 1), one[:, 0].long()]),
    }
    trained, others = cases[name]

    def results(kernel: Callable[..., Tensor], cast: Callable[[Any], Any]) -> list[Tensor]:
        leaves = [cast(each).detach().requires_grad_() for each in trained]
        output = kernel(*leaves, *map(cast, others)).float()
        return [output, *(torch.autograd.grad(output, leaves, output.detach().flip(0)) if leaves else ())]

    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

    # Its own hooks, or a recomputed layer would count what the check saves, and miss it the second time.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        return list(zip(results(_load(name), lambda x: x), results(getattr(_PLAIN, name), widened), strict=True))


def _paged_trial(kernel: Callable[..., Tensor], noise: Callable[..., Tensor], heads: _Heads) -> tuple[Tensor, Tensor]:
    """The last two tokens of a sequence whose blocks are in reverse order."""
    query_heads, key_heads, key_size, value_size, has_window, has_cap = heads
    query, length = noise(2, query_heads, key_size), BLOCK_SIZE + 3
    keys, values = (noise(key_heads, 2 * BLOCK_SIZE, size) for size in (key_size, value_size))
    on_device = partial(torch.tensor, device=query.device)
    options = AttentionOptions(key_size**-0.5, 5 if has_window else None, 1.0 if has_cap else None)
    cache = PagedKV(keys, values, on_device([[1, 0]]).int(), on_device([0, 0]), on_device([length - 1, length]))
    spans = Spans([2], [length], on_device([*range(BLOCK_SIZE, 2 * BLOCK_SIZE), 0, 1, 2]))
    keys, values = (each.transpose(0, 1).float() for each in (keys, values))
    return kernel(query, cache, options), blocked_attention(query.float(), keys, values, spans, options)
