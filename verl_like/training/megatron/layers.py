"""The modules that replace Megatron's in a layer spec: core attention over packed sequences, and RMSNorm."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.fusions.fused_layer_norm import FusedLayerNorm
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from torch import Tensor, nn

from verl_like.compat.megatron import mark_sequence_parallel, read_micro_batch_index
from verl_like.platforms.attention import AttentionOptions
from verl_like.training.megatron.micro_batches import MicroBatchTable, PackedMicroBatch


def build_decoder_spec(
    config: Any, skeleton: Any, micro_batches: MicroBatchTable, vp_stage: int | None, use_te: bool
) -> Any:
    """Build the spec of a pipeline stage's decoder layers: Megatron's own for GPT, with the modules below in it."""
    # A spec holds classes, not instances, so a subclass carries what the constructor cannot be given.
    class_attributes = {
        "micro_batches": micro_batches,
        "hf_attentions": [layer.self_attn for layer in skeleton.model.layers],
    }
    attention_class = type("PackedCoreAttention", (PackedCoreAttention,), class_attributes)
    spec = get_gpt_decoder_block_spec(config, use_te, "RMSNorm", vp_stage=vp_stage)
    return _replace_modules(spec, attention_class)


class PackedCoreAttention(nn.Module):
    """Applies RoPE and then the same packed, context-parallel attention that the FSDP backend uses."""

    micro_batches: MicroBatchTable
    hf_attentions: list[Any]  # Transformers' attention module of each layer, for its scale and sliding window.

    def __init__(self, config: Any, layer_number: int, **_: Any) -> None:
        super().__init__()
        hf_attention = self.hf_attentions[layer_number - 1]
        self._options = AttentionOptions(hf_attention.scaling, getattr(hf_attention, "sliding_window", None))
        self._all_reduce_rope_key_grad = False

    def enable_rope_key_grad_all_reduce(self) -> None:
        """Sum the gradient of the key's rotary part over the tensor-parallel ranks."""
        self._all_reduce_rope_key_grad = True

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **_: Any) -> Tensor:
        """Map `[num_tokens, 1, num_heads or num_kv_heads, head_dim]` to `[num_tokens, 1, num_heads * head_dim]`."""
        micro_batch = self.micro_batches[read_micro_batch_index(attention_mask)]
        query = _apply_rope(query[:, 0], micro_batch)
        key = _apply_rope(key[:, 0], micro_batch, self._all_reduce_rope_key_grad)
        return micro_batch.packed.attend(query, key, value[:, 0], self._options).flatten(1)[:, None]


def _apply_rope(heads: Tensor, micro_batch: PackedMicroBatch, all_reduce_grad: bool = False) -> Tensor:
    """Rotate the last `rope_dim` entries of `[num_tokens, num_heads, head_dim]`, which is all of them but in MLA."""
    nope_dim = heads.shape[-1] - micro_batch.cos.shape[-1]
    nope, rope = heads.tensor_split([nope_dim], -1) if nope_dim else (None, heads)
    if all_reduce_grad:
        rope = tensor_parallel.copy_to_tensor_model_parallel_region(rope)
    rotated = micro_batch.kernels.apply_rope(rope, micro_batch.cos, micro_batch.sin)
    return rotated if nope is None else torch.cat([nope, rotated], -1)


class _RMSNorm(nn.RMSNorm):
    """An RMSNorm that allows sequence parallelism, which Megatron's own refuses without Transformer Engine."""

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        mark_sequence_parallel(self.weight, config.sequence_parallel)


def _replace_modules(spec: Any, attention_class: type) -> Any:
    """Copy a tree of specs, with our core attention and norm in place of Megatron's."""
    if isinstance(spec, list):
        return [_replace_modules(child, attention_class) for child in spec]
    if spec is WrappedTorchNorm or spec is FusedLayerNorm:  # The second is Apex's, which has no RMSNorm.
        return _RMSNorm
    if not is_dataclass(spec) or isinstance(spec, type):
        return spec
    children = {field.name: _replace_modules(getattr(spec, field.name), attention_class) for field in fields(spec)}
    if "core_attention" in children:
        children["core_attention"] = attention_class
    return replace(spec, **children)
