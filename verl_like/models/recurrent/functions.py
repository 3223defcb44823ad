"""Stand-ins for the convolutions and scans that Transformers' mixers call, which run over the current pass instead.

Each has the signature of the kernel that it replaces, and gets one packed row: a batch of one, and no cache.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.models.recurrent.context import recur
from verl_like.models.recurrent.conv import CausalConv
from verl_like.models.recurrent.linear_attention import SSD, GatedDeltaRule
from verl_like.models.recurrent.selective_scan import SelectiveScan


def _causal_conv1d(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """The input and the result are `[1, channels, num_tokens]`."""
    from transformers.activations import ACT2FN  # Not on import: the controller never loads modelling code.

    output = recur(CausalConv(weight, bias, dilation), hidden_states.squeeze(0).T)
    return (ACT2FN[activation](output) if activation else output).T[None]


def _gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool = False, **_: Any
) -> tuple[Tensor, None]:
    """The inputs and the output are `[1, num_tokens, heads, ...]`. The second result would be the final state."""
    inputs = (each.squeeze(0) for each in (value, query, key, g, beta))
    return recur(GatedDeltaRule(use_qk_l2norm_in_kernel), *inputs)[None], None


def _mamba2_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **_: Any,
) -> Tensor:
    """The input and the result, in float32, are `[1, num_tokens, num_heads, head_dim]`. A and D are `[num_heads]`."""
    x, dt = hidden_states.squeeze(0), _activate_dt(dt.squeeze(0), dt_bias, dt_softplus).clamp(*dt_limit)
    output = recur(SSD(), x * dt[..., None], C.squeeze(0), B.squeeze(0), dt * A)
    return (output if D is None else torch.addcmul(output, x, D[:, None]))[None]


def _selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Tensor:
    """The input, dt, z and the result are `[1, channels, num_tokens]`. B and C are `[1, state_size, num_tokens]`."""
    x, dt = hidden_states.squeeze(0).T, _activate_dt(dt.squeeze(0).T, delta_bias, delta_softplus)
    output = recur(SelectiveScan(A), x, dt, C.permute(2, 0, 1), B.permute(2, 0, 1))
    output = (output if D is None else torch.addcmul(output, x, D)).T[None]
    return output if z is None else output * F.silu(z)


def _activate_dt(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    """Return Mamba's time step, `[num_tokens, num_heads]`, in float32."""
    dt = dt.float() if bias is None else dt.float() + bias
    return F.softplus(dt) if softplus else dt


def _decline(*_: Any, **__: Any) -> None:
    """Stands for a kernel that is a whole mixer. Given None, the mixer calls its convolution and its scan instead."""


SCANS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
    "chunk_kimi_delta_attention": _gated_delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
    "mamba_selective_scan": _selective_scan,
}
CONVOLUTIONS: dict[str, Callable[..., Any]] = {"causal_conv1d_fn": _causal_conv1d}
FUSED_MIXERS: dict[str, Callable[..., Any]] = {
    "mamba2_split_conv1d_scan_combined": _decline,
    "mamba_inner_fn": _decline,
}
