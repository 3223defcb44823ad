"""`TritonKernels`. Each kernel is compared with plain torch at its first call, and is not used if it fails."""

import importlib
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from verl_like.errors import describe_error
from verl_like.platforms.attention import AttentionOptions, VarlenMetadata, blocked_attention
from verl_like.platforms.kernels import (
    BLOCK_SIZE,
    Kernels,
    PagedKVCache,
    describe_mismatch,
    isolated_autograd,
    supports_fused_rope,
)

logger = logging.getLogger(__name__)

# The module of this package that holds each kernel.
_MODULES = {
    "rms_norm": "layers",
    "swiglu": "layers",
    "apply_rope": "layers",
    "logsumexp_stats": "head",
    "logit_gradient": "head",
    "paged_attention": "attention",
}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MAX_RMS_NORM_WIDTH = 2**14  # A row lies in one program's registers.
_MAX_RELATIVE_ERROR = 0.02
_REFERENCE = Kernels()

_Kernel = Callable[..., Tensor]


class _AttentionCase(NamedTuple):
    """The heads and options for which paged attention is checked, once each."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    v_head_dim: int
    has_window: bool = False
    has_softcap: bool = False
    has_chunks: bool = False
    has_sinks: bool = False
    is_sparse: bool = False


class TritonKernels(Kernels):
    """The Triton kernels, for tensors on `device_type`. Triton's interpreter runs them on `cpu`."""

    def __init__(self, device_type: str = "cuda") -> None:
        self._device_type = device_type
        self._checked_kernels: dict[tuple[object, ...], _Kernel | None] = {}

    def traceable(self) -> Kernels:
        """Return these. On an H100 they were faster than what `torch.compile` made of the reference."""
        return self

    def rms_norm(self, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        is_supported = weight.shape == inputs.shape[-1:] and len(weight) <= _MAX_RMS_NORM_WIDTH
        if is_supported and (kernel := self._select_kernel("rms_norm", inputs, weight)):
            return kernel(inputs, weight, eps)
        return super().rms_norm(inputs, weight, eps)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if gate.shape == up.shape and (kernel := self._select_kernel("swiglu", gate, up)):
            return kernel(gate, up)
        return super().swiglu(gate, up)

    def apply_rope(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if supports_fused_rope(heads, cos, sin) and (kernel := self._select_kernel("apply_rope", heads, cos, sin)):
            return kernel(heads, cos, sin)
        return super().apply_rope(heads, cos, sin)

    def logsumexp_stats(self, logits: Tensor, inv_temperature: Tensor) -> Tensor:
        kernel = self._select_kernel("logsumexp_stats", logits) or super().logsumexp_stats
        return kernel(logits, inv_temperature)

    def logit_gradient(self, logits: Tensor, token_stats: Tensor, targets: Tensor) -> Tensor:
        kernel = self._select_kernel("logit_gradient", logits) or super().logit_gradient
        return kernel(logits, token_stats, targets)

    def paged_attention(self, query: Tensor, cache: PagedKVCache, options: AttentionOptions) -> Tensor | None:
        case = _AttentionCase(
            num_heads=query.shape[1],
            num_kv_heads=len(cache.keys),
            head_dim=query.shape[2],
            v_head_dim=cache.values.shape[2],
            has_window=bool(options.window),
            has_softcap=bool(options.softcap),
            has_chunks=bool(options.chunk_size),
            has_sinks=options.sinks is not None,
            is_sparse=options.selected_keys is not None,
        )
        kernel = self._select_kernel("paged_attention", query, cache.keys, cache.values, case=case)
        return kernel(query, cache, options) if kernel else None

    def check(self, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, str | None]]:
        """Yield each kernel's name, with the reason if it fails its check, and else None."""
        case = _AttentionCase(num_heads=4, num_kv_heads=2, head_dim=128, v_head_dim=128)
        for name in _MODULES:
            yield f"Triton's {name}", _check_kernel(name, device, dtype, case)

    def _select_kernel(
        self, name: str, first: Tensor, *others: Tensor, case: _AttentionCase | None = None
    ) -> _Kernel | None:
        """Return the named kernel if it supports these tensors and passes its check, which runs once for each dtype."""
        is_supported = first.device.type == self._device_type and first.dtype in _DTYPES and first.numel()
        if not is_supported or any(other.dtype != first.dtype for other in others):
            return None
        if (key := (name, first.dtype, case)) not in self._checked_kernels:
            if error := _check_kernel(name, first.device, first.dtype, case):
                logger.warning("The Triton kernel %s failed its check, so torch does its work, slower: %s", name, error)
            self._checked_kernels[key] = None if error else _import_kernel(name)
        return self._checked_kernels[key]


def _import_kernel(name: str) -> _Kernel:
    return getattr(importlib.import_module(f"{__package__}.{_MODULES[name]}"), name)


def _check_kernel(name: str, device: torch.device, dtype: torch.dtype, case: _AttentionCase | None) -> str | None:
    """Compare a kernel with plain torch in float32, on a tiny input. Returns why it failed, or None."""
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    try:
        if name == "paged_attention":
            assert case
            actual, expected = _run_paged_attention_and_reference(randn, case)
        else:
            actual, expected = _run_kernel_and_reference(name, randn)
    except torch.OutOfMemoryError:  # That says nothing of the kernel.
        raise
    except Exception as error:  # Triton may be missing, or lack a C compiler, or not support this GPU.
        return describe_error(error).splitlines()[0]
    return describe_mismatch(actual, expected, _MAX_RELATIVE_ERROR)


def _run_kernel_and_reference(name: str, randn: Callable[..., Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Return a kernel's output and gradients, and the reference's."""
    angles = randn(3, 64).repeat(1, 2)
    ones = torch.ones_like(randn(3, 1), dtype=torch.float)
    # The arguments that get a gradient, and the others.
    args_by_kernel: dict[str, tuple[Sequence[Tensor], Sequence[Any]]] = {
        "rms_norm": ([randn(3, 128), randn(128)], [1e-6]),
        "swiglu": ([randn(3, 128), randn(3, 128)], []),
        "apply_rope": ([randn(3, 8, 128)], [angles.cos(), angles.sin()]),
        "logsumexp_stats": ([], [randn(3, 256), ones / 2]),
        "logit_gradient": ([], [randn(3, 256), torch.cat([ones, randn(3, 4).float()], 1), ones[:, 0].long()]),
    }
    differentiable, others = args_by_kernel[name]

    def compute_output_and_grads(kernel: _Kernel, cast: Callable[[Any], Any]) -> list[Tensor]:
        leaves = [cast(tensor).detach().requires_grad_() for tensor in differentiable]
        output = kernel(*leaves, *map(cast, others)).float()
        grads = torch.autograd.grad(output, leaves, output.detach().flip(0)) if leaves else ()
        return [output, *grads]

    def to_float32(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

    with isolated_autograd():
        actual = compute_output_and_grads(_import_kernel(name), lambda x: x)
        return actual, compute_output_and_grads(getattr(_REFERENCE, name), to_float32)


def _run_paged_attention_and_reference(
    randn: Callable[..., Tensor], case: _AttentionCase
) -> tuple[list[Tensor], list[Tensor]]:
    """Return both outputs for the last two tokens of a sequence whose KV cache blocks are in reverse order."""
    kernel = _import_kernel("paged_attention")
    length = BLOCK_SIZE + 3
    query = randn(2, case.num_heads, case.head_dim)
    keys, values = (randn(case.num_kv_heads, 2 * BLOCK_SIZE, dim) for dim in (case.head_dim, case.v_head_dim))
    to_tensor = partial(torch.tensor, device=query.device)
    options = AttentionOptions(
        scale=case.head_dim**-0.5,
        window=5 if case.has_window else None,
        softcap=1.0 if case.has_softcap else None,
        chunk_size=6 if case.has_chunks else None,
        sinks=randn(case.num_heads) + 2 if case.has_sinks else None,
        selected_keys=to_tensor([[17, 2, 9, -1], [0, 18, 16, 5]]).int() if case.is_sparse else None,
    )
    cache = PagedKVCache(
        keys,
        values,
        block_tables=to_tensor([[1, 0]]).int(),
        seq_indices=to_tensor([0, 0]),
        context_lens=to_tensor([length - 1, length]),
    )
    varlen = VarlenMetadata([2], [length], to_tensor([*range(BLOCK_SIZE, 2 * BLOCK_SIZE), 0, 1, 2]))
    keys, values = (tensor.transpose(0, 1).float() for tensor in (keys, values))
    return [kernel(query, cache, options)], [blocked_attention(query.float(), keys, values, varlen, options)]
