"""Running cascade attention on a library's flash kernel. The passes' outputs are merged by their log-sum-exp."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.compat.flash_attn import FlashArguments, FlashLibrary
from verl_like.platforms.attention import AttentionOptions, VarlenMetadata
from verl_like.platforms.flash.cascade import KernelPass, plan_cascade, plan_single_pass

_FILLER_LSE = 1e30  # Against this log-sum-exp every probability is 0, and so is every gradient.


@dataclass(frozen=True)
class FlashKernel:
    """An `AttentionKernel`, whose two passes ring attention also calls by themselves."""

    library: FlashLibrary
    uses_cascade: bool = True

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, options: AttentionOptions
    ) -> Tensor:
        """Compute `Platform.dense_attention`."""
        return _FlashAttention.apply(self, varlen, options, query.contiguous(), key.contiguous(), value.contiguous())

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, options: AttentionOptions
    ) -> tuple[Tensor, Tensor]:
        """Compute `Platform.attention_with_lse`. It records no gradient."""
        qkv = _prepare_qkv(query, key, value)
        (causal, causal_arguments), *shared = self._plan(varlen, options)
        output, lse = self.library.forward(*_select_inputs(qkv, causal), causal_arguments)
        for each, arguments in shared:
            part_output, part_lse = self.library.forward(*_select_inputs(qkv, each), arguments)
            if each.is_filler is not None:
                part_lse = part_lse.masked_fill(each.is_filler, -torch.inf)
            share = (part_lse - lse[:, each.queries]).sigmoid()  # This pass's part of the merged softmax.
            output[each.queries].lerp_(part_output, share.T[..., None].to(output.dtype))
            lse[:, each.queries] = lse[:, each.queries].logaddexp(part_lse)
        return output[..., : value.shape[-1]], lse.T

    def backward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        varlen: VarlenMetadata,
        options: AttentionOptions,
        *merged: Tensor,
    ) -> tuple[Tensor, ...]:
        """Compute `Platform.attention_with_lse_backward`. What several passes or copies add up is summed in float32."""
        qkv = _prepare_qkv(query, key, value)
        output, grad_output = (_pad_head_dim(each, qkv[0].shape[-1]) for each in merged[::2])

        def compute_grads(each: KernelPass, arguments: FlashArguments) -> tuple[Tensor, ...]:
            rows = each.queries
            lse = merged[1][rows].T
            if each.is_filler is not None:
                lse = lse.masked_fill(each.is_filler, _FILLER_LSE)
            inputs = _select_inputs(qkv, each)
            return self.library.backward(inputs, output[rows], lse.contiguous(), grad_output[rows], arguments)

        (causal, causal_arguments), *shared = self._plan(varlen, options)
        grad_query, *grad_kv = compute_grads(causal, causal_arguments)
        if shared or causal.key_index is not None or causal.num_keys < len(key):
            grad_kv = [_add_rows(grad.new_zeros(qkv[1].shape, dtype=torch.float), causal, grad) for grad in grad_kv]
        if len(shared) > 1:  # A single addition is done in float32 anyway.
            grad_query = grad_query.float()
        for each, arguments in shared:
            part_grad_query, *part_grad_kv = compute_grads(each, arguments)
            grad_query[each.queries].add_(part_grad_query)
            grad_kv = [_add_rows(total, each, grad) for total, grad in zip(grad_kv, part_grad_kv, strict=True)]
        return tuple(
            grad[..., : x.shape[-1]] for grad, x in zip((grad_query, *grad_kv), (query, key, value), strict=True)
        )

    def _plan(self, varlen: VarlenMetadata, options: AttentionOptions) -> list[tuple[KernelPass, FlashArguments]]:
        """List the causal pass and then the shared ones, each with its kernel's arguments."""
        passes = plan_cascade(varlen, options.window) if self.uses_cascade else plan_single_pass(varlen)

        def build_arguments(each: KernelPass, causal: bool) -> FlashArguments:
            left = options.window - 1 if options.window and causal else -1
            return FlashArguments(
                each.cu_seqlens, each.max_seqlens, options.scale, causal, left, options.softcap or 0.0
            )

        return [(each, build_arguments(each, causal=index == 0)) for index, each in enumerate(passes)]


class _FlashAttention(torch.autograd.Function):
    """It saves the keys and values as they were given, and none of their copies."""

    @staticmethod
    def forward(
        ctx: Any, kernel: FlashKernel, varlen: VarlenMetadata, options: AttentionOptions, *qkv: Tensor
    ) -> Tensor:
        query, key, value = qkv
        output, lse = kernel.forward(query, key, value, varlen, options)
        output = output.contiguous()
        ctx.kernel, ctx.varlen, ctx.options = kernel, varlen, options
        ctx.save_for_backward(*qkv, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        qkv_grads = ctx.kernel.backward(query, key, value, ctx.varlen, ctx.options, output, lse, grads[0])
        return None, None, None, *qkv_grads  # Autograd rounds them to their inputs' dtype.


def _prepare_qkv(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    head_dim = max(query.shape[-1], value.shape[-1])
    return tuple(_pad_head_dim(each.detach(), head_dim) for each in (query, key, value))


def _pad_head_dim(heads: Tensor, head_dim: int) -> Tensor:
    """Pad with zeros. Under MLA the values' head_dim differs from the keys', which most kernels do not allow."""
    missing = head_dim - heads.shape[-1]
    return (F.pad(heads, (0, missing)) if missing > 0 else heads).contiguous()


def _select_inputs(qkv: tuple[Tensor, ...], each: KernelPass) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = qkv
    if each.key_index is None:
        return query[each.queries], key[: each.num_keys], value[: each.num_keys]
    return query[each.queries], key.index_select(0, each.key_index), value.index_select(0, each.key_index)


def _add_rows(total: Tensor, each: KernelPass, grad: Tensor) -> Tensor:
    """Add the gradient of a pass's keys or values to their rows of the float32 `total`, in place."""
    if each.key_index is not None:
        return total.index_add_(0, each.key_index, grad.float())
    total[: each.num_keys].add_(grad)
    return total
