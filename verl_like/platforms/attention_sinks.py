"""Attention sinks on any kernel that returns its log-sum-exp.

A sink is one more key, whose score is a parameter and whose value is zero. So it is merged as ring attention merges a
KV block, and the kernel's own backward pass, given the merged output and log-sum-exp, yields the right gradients.
"""

from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from verl_like.platforms.attention import AttentionOptions, VarlenMetadata


class _AttentionWithLse(Protocol):
    """The two passes of `Platform` that are needed here."""

    def attention_with_lse(
        self, query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, options: AttentionOptions
    ) -> tuple[Tensor, Tensor]: ...

    def attention_with_lse_backward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        varlen: VarlenMetadata,
        options: AttentionOptions,
        *merged: Tensor,
    ) -> tuple[Tensor, ...]: ...


def attention_with_sinks(
    platform: _AttentionWithLse,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    varlen: VarlenMetadata,
    options: AttentionOptions,
) -> Tensor:
    """Compute `Platform.attention` for options that have sinks."""
    return _AttentionWithSinks.apply(platform, varlen, replace(options, sinks=None), query, key, value, options.sinks)


def merge_sinks(output: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Add the sinks to an output, `[num_tokens, num_heads, head_dim]`, and its log-sum-exp. Both come in float32."""
    return output * (lse - sinks).sigmoid()[..., None], lse.logaddexp(sinks.float())


def compute_sinks_gradient(sinks: Tensor, output: Tensor, lse: Tensor, grad_output: Tensor) -> Tensor:
    """Return the gradient of the sinks, `[num_heads]`, from what `merge_sinks` returned and the output's gradient."""
    return -((sinks - lse).exp() * (output.float() * grad_output).sum(-1)).sum(0)


class _AttentionWithSinks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, platform: _AttentionWithLse, varlen: VarlenMetadata, options: AttentionOptions, *inputs: Tensor
    ) -> Tensor:
        query, key, value, sinks = inputs
        output, lse = merge_sinks(*platform.attention_with_lse(query, key, value, varlen, options), sinks)
        output = output.to(query.dtype).contiguous()
        ctx.platform, ctx.varlen, ctx.options = platform, varlen, options
        ctx.save_for_backward(*inputs, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        *qkv, sinks, output, lse = ctx.saved_tensors
        qkv_grads = ctx.platform.attention_with_lse_backward(*qkv, ctx.varlen, ctx.options, output, lse, grads[0])
        return None, None, None, *qkv_grads, compute_sinks_gradient(sinks, output, lse, grads[0])
