"""Core attention over packed sequences, which takes the place of Megatron's."""

from dataclasses import replace
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from verl_like.compat.megatron import read_micro_batch_index
from verl_like.models.config_fields import get_declared
from verl_like.platforms.attention import AttentionOptions
from verl_like.training.megatron.layers.sharded_module import ShardedModule
from verl_like.training.megatron.micro_batches import MicroBatchTable, PackedMicroBatch


class PackedCoreAttention(ShardedModule):
    """Applies RoPE and then the same packed, context-parallel attention that the FSDP backend uses."""

    micro_batches: MicroBatchTable
    hf_attention: Any  # Transformers' attention module of this layer, for its scale, sliding window and sinks.

    def __init__(self, config: Any, **_: Any) -> None:
        super().__init__(config)
        hf_config = self.hf_attention.config
        self._options = AttentionOptions(self.hf_attention.scaling, _get_sliding_window(self.hf_attention))
        self._is_rope_interleaved = getattr(hf_config, "rope_interleave", True)
        self._all_reduce_rope_key_grad = False
        # Megatron's name for attention sinks.
        has_sinks = hasattr(self.hf_attention, "sinks")
        self.softmax_offset = self.new_sharded_parameter(config.num_attention_heads) if has_sinks else None

    def enable_rope_key_grad_all_reduce(self) -> None:
        """Sum the gradient of the key's rotary part over the tensor-parallel ranks."""
        self._all_reduce_rope_key_grad = True

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **_: Any) -> Tensor:
        """Map `[num_tokens, 1, num_heads or num_kv_heads, head_dim]` to `[num_tokens, 1, num_heads * head_dim]`."""
        micro_batch = self.micro_batches[read_micro_batch_index(attention_mask)]
        query, key = query[:, 0], key[:, 0]
        if self.config.multi_latent_attention:
            query = self._rotate_mla_heads(query, micro_batch, all_reduce_grad=False)
            key = self._rotate_mla_heads(key, micro_batch, self._all_reduce_rope_key_grad)
        else:
            query, key = _rotate_heads(query, micro_batch), _rotate_heads(key, micro_batch)
        options = replace(self._options, sinks=self.softmax_offset)
        return micro_batch.packed.attend(query, key, value[:, 0], options).flatten(1)[:, None]

    def _rotate_mla_heads(self, heads: Tensor, micro_batch: PackedMicroBatch, all_reduce_grad: bool) -> Tensor:
        """Rotate the last `rope_dim` entries of `[num_tokens, num_heads, head_dim]`."""
        nope, rope = heads.tensor_split([heads.shape[-1] - micro_batch.cos.shape[-1]], -1)
        if all_reduce_grad:
            rope = tensor_parallel.copy_to_tensor_model_parallel_region(rope)
        if not self._is_rope_interleaved:  # Megatron has de-interleaved the pairs regardless.
            rope = rope.unflatten(-1, (2, -1)).mT.flatten(-2)
        return torch.cat([nope, micro_batch.kernels.apply_rope(rope, micro_batch.cos, micro_batch.sin)], -1)


def _rotate_heads(heads: Tensor, micro_batch: PackedMicroBatch) -> Tensor:
    """Rotate the first `rope_dim` entries of `[num_tokens, num_heads, head_dim]`: all, except with partial RoPE."""
    rope_dim = micro_batch.cos.shape[-1]
    if rope_dim == heads.shape[-1]:
        return micro_batch.kernels.apply_rope(heads, micro_batch.cos, micro_batch.sin)
    rope, nope = heads.tensor_split([rope_dim], -1)
    return torch.cat([micro_batch.kernels.apply_rope(rope, micro_batch.cos, micro_batch.sin), nope], -1)


def _get_sliding_window(hf_attention: Any) -> int | None:
    hf_config = hf_attention.config
    layer_types = get_declared(hf_config, "layer_types")
    is_full = layer_types and layer_types[hf_attention.layer_idx] != "sliding_attention"
    return None if is_full else get_declared(hf_config, "sliding_window")
