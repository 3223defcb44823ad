"""A pipeline stage: Megatron's layers around the attention and the LM head that the FSDP backend also uses.

Sequence packing and context parallelism are therefore the same code on both backends.
"""

import math
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.module import MegatronModule
from torch import Tensor, nn

from verl_like.batch.routed_experts import ROUTING_MISMATCH
from verl_like.compat.megatron import (
    allow_expert_biases,
    allow_grad_accumulation_without_apex,
    disable_mla_rope,
    mark_expert_parameter,
    patch_transformer_engine_fallbacks,
    run_decoder,
    set_latent_norm_eps,
)
from verl_like.models.lm_head.chunked import LMHeadShard, LogitTransform
from verl_like.models.lm_head.divergence import TeacherHead
from verl_like.models.lm_head.outputs import LMHead
from verl_like.parallel.collectives import all_gather
from verl_like.platforms import Platform
from verl_like.platforms.attention import round_up
from verl_like.training.megatron.hf_layout import get_text_decoder
from verl_like.training.megatron.layers.spec import build_decoder_spec
from verl_like.training.megatron.micro_batches import MicroBatchTable

_VOCAB_MULTIPLE = 128  # The same padding for every usual tensor-parallel size, so checkpoints move between them.


class PipelineStage(GPTModel):
    """One model chunk of a pipeline rank. It takes a micro-batch by its index in `micro_batches`."""

    def __init__(
        self,
        config: Any,
        skeleton: Any,
        micro_batches: MicroBatchTable,
        *,
        head: str,
        vp_stage: int | None,
        use_te: bool,
    ) -> None:
        patch_transformer_engine_fallbacks()
        hf_config, hf_decoder = skeleton.config.get_text_config(), get_text_decoder(skeleton)
        is_tied = head == "lm" and skeleton.get_output_embeddings().weight is hf_decoder.embed_tokens.weight
        vocab_size = round_up(hf_config.vocab_size, math.lcm(_VOCAB_MULTIPLE, config.tensor_model_parallel_size))
        with allow_grad_accumulation_without_apex() if use_te else nullcontext():  # The output layer is never called.
            super().__init__(
                config,
                build_decoder_spec(config, hf_decoder, micro_batches, vp_stage, use_te),
                vocab_size=vocab_size,
                max_sequence_length=hf_config.max_position_embeddings,
                pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage),
                post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage),
                share_embeddings_and_output_weights=is_tied,
                position_embedding_type="none",  # Our core attention applies RoPE.
                vp_stage=vp_stage,
            )
        self._micro_batches = micro_batches
        self._has_lm_head = head == "lm"
        self._unpadded_vocab_size = hf_config.vocab_size
        self._padding_idx = hf_decoder.embed_tokens.padding_idx
        if self.post_process and not self._has_lm_head:
            del self.output_layer
            has_bias = skeleton.score.bias is not None
            self.score = nn.Linear(config.hidden_size, 1, has_bias, dtype=config.params_dtype)
        for name, parameter in self.named_parameters():
            if ".experts." in name:
                mark_expert_parameter(parameter)
        if config.add_bias_linear:
            allow_expert_biases(self)
        if config.multi_latent_attention:
            for layer in self.decoder.layers:
                self._adapt_mla(layer.self_attention, hf_decoder.layers[layer.layer_number - 1].self_attn)

    def _adapt_mla(self, attention: Any, hf_attention: Any) -> None:
        disable_mla_rope(attention)
        set_latent_norm_eps(attention, hf_attention.kv_a_layernorm.variance_epsilon)  # It is not `rms_norm_eps`.
        # The heads of every TP rank share one rotary key. If the ranks split its projection, Megatron omits the sum of
        # their gradients for it.
        if len(attention.linear_kv_down_proj.weight) < self.config.kv_lora_rank + self.config.qk_pos_emb_head_dim:
            attention.core_attention.enable_rope_key_grad_all_reduce()

    def forward(self, index: int) -> Tensor:
        """Return a micro-batch's hidden states, `[num_tokens, 1, hidden_size]`. Sequence parallelism splits dim 0."""
        hidden = self._embed(self._micro_batches[index].packed.token_ids) if self.pre_process else None
        return run_decoder(self.decoder, hidden, index)

    def _embed(self, token_ids: Tensor) -> Tensor:
        hidden = self.embedding(token_ids[None], None)
        if self._padding_idx is None:
            return hidden
        if self.config.sequence_parallel:
            token_ids = token_ids.view(-1, len(hidden))[self.pg_collection.tp.rank()]
        # Transformers passes no gradient to the padding token's embedding.
        return torch.where((token_ids == self._padding_idx)[:, None, None], hidden.detach(), hidden)

    def run_head(
        self, index: int, hidden: Tensor, platform: Platform, *, teacher_head: TeacherHead | None, return_hidden: bool
    ) -> dict[str, Tensor]:
        """On the last stage, turn the result of `forward` into outputs of shape `[num_response_tokens]`."""
        micro_batch, tp_group = self._micro_batches[index], self.pg_collection.tp
        # The LM head is vocab-parallel, so the ranks' gradients for `hidden` are summed. A value head is replicated.
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, self._has_lm_head, tp_group)
        elif self._has_lm_head:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, tp_group)
        if not self._has_lm_head:
            return micro_batch.packed.apply_head(hidden[:, 0], self._compute_values)
        lm_head = LMHead(
            micro_batch.batch,
            self._get_vocab_shard(),
            LogitTransform(),
            platform=platform,
            teacher=teacher_head,
            return_hidden=return_hidden,
        )
        return micro_batch.packed.apply_head(hidden[:, 0], lm_head)

    def compute_routing_mismatch(self, index: int) -> dict[str, Tensor]:
        """Return the share of this stage's routers that differ from the recorded experts, `[num_response_tokens]`."""
        micro_batch = self._micro_batches[index]
        if not micro_batch.routing_differs:
            return {}
        local_share = torch.stack(list(micro_batch.routing_differs.values()), 1).float().mean(1, keepdim=True)
        share = torch.cat(all_gather(local_share, self.pg_collection.tp))
        return micro_batch.packed.apply_head(share, lambda rows, _: {ROUTING_MISMATCH: rows[:, 0]})

    def _compute_values(self, hidden: Tensor, _token_indices: Tensor) -> dict[str, Tensor]:
        bias = None if self.score.bias is None else self.score.bias.float()
        return {"values": F.linear(hidden.float(), self.score.weight.float(), bias)[:, 0]}

    def _get_vocab_shard(self) -> LMHeadShard:
        """Return this rank's rows of the vocab-parallel LM head, without the rows that pad the vocabulary."""
        tp_group = self.pg_collection.tp
        weight = self.output_layer.weight
        if weight is None:
            weight = self.shared_embedding_or_output_weight()
        vocab_start = tp_group.rank() * len(weight)
        num_rows = max(self._unpadded_vocab_size - vocab_start, 0)
        return LMHeadShard(weight[:num_rows], None, vocab_start, tp_group if tp_group.size() > 1 else None)

    def sharded_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if not self._has_lm_head:  # GPTModel would look for the output layer.
            return MegatronModule.sharded_state_dict(self, *args, **kwargs)
        return super().sharded_state_dict(*args, **kwargs)
