"""The Triton kernels of flash-linear-attention (fla), for gated delta nets and Mamba-2 on a GPU."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_DEVICE_TYPES = ("cuda",)
# In float32 its matmuls would run in TF32.
_DTYPES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class LinearAttentionKernel:
    """One of fla's operators. Its inputs are the value, query, key, log-decay and perhaps beta, `[n, heads, ...]`.

    States are `[num_sequences, num_heads, key_dim, value_dim]`, in float32.
    """

    chunk: Callable[..., Any]
    fused_recurrent: Callable[..., Any]
    options: dict[str, Any]

    def scan(
        self, inputs: Sequence[Tensor], states: Tensor | None, cu_seqlens: Tensor, host_cu_seqlens: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run over sequences that lie one after another, and return the outputs and the final states."""
        lengths = {"cu_seqlens": cu_seqlens, "cu_seqlens_cpu": host_cu_seqlens}  # Without the second, it would sync.
        return self._call(self.chunk, inputs, batch_dim=0, initial_state=states, **lengths)

    def step(self, inputs: Sequence[Tensor], states: Tensor) -> Tensor:
        """Run one token of each sequence, and update `states` in place."""
        output, next_states = self._call(self.fused_recurrent, inputs, batch_dim=1, initial_state=states)
        states.copy_(next_states)
        return output

    def _call(
        self, function: Callable[..., Any], inputs: Sequence[Tensor], batch_dim: int, **arguments: Any
    ) -> tuple[Tensor, Tensor]:
        value, query, key, *gates = inputs
        # Only some of the operators, and only in recent releases, let heads share a query and a key.
        if (repeats := value.shape[1] // query.shape[1]) > 1:
            query, key = query.repeat_interleave(repeats, 1), key.repeat_interleave(repeats, 1)
        tensors = zip(("q", "k", "v", "g", "beta"), (query, key, value.to(query.dtype), *gates), strict=False)
        arguments |= {name: tensor.unsqueeze(batch_dim) for name, tensor in tensors}
        output, states = function(**arguments, **self.options, output_final_state=True)
        return output.squeeze(batch_dim).to(value.dtype), states


def supports(query: Tensor) -> bool:
    """Return whether fla's kernels are for this device and dtype."""
    return query.device.type in _DEVICE_TYPES and query.dtype in _DTYPES


def load_kernel(operator: str, options: dict[str, Any]) -> LinearAttentionKernel | None:
    """Return the kernels of `fla.ops.<operator>`, called with `options`, or None if fla is not installed."""
    try:
        module = importlib.import_module(f"fla.ops.{operator}")
    except ModuleNotFoundError as error:
        if error.name != "fla":
            raise
        return None
    chunk, fused_recurrent = (getattr(module, f"{form}_{operator}") for form in ("chunk", "fused_recurrent"))
    return LinearAttentionKernel(chunk, fused_recurrent, options)
