"""A pipeline stage: Megatron's layers around our attention and head, so packing and context parallelism are FSDP's."""

import math
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.fusions.fused_layer_norm import FusedLayerNorm
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from torch import Tensor, nn

from verl_like.batch import Batch
from verl_like.models.lm_head.chunked import LogitTransform, Projection
from verl_like.models.lm_head.divergence import TeacherHead
from verl_like.models.lm_head.outputs import LanguageHead
from verl_like.models.packing import Packed
from verl_like.platforms import Platform
from verl_like.platforms.attention import AttentionOptions

_VOCABULARY_MULTIPLE = 128  # The same for every usual tensor-parallel size, so checkpoints move between them.

# Two names that Megatron 0.16 uses whether or not Transformer Engine gave them to it.
vars(moe_utils).setdefault("te_general_gemm", None)
multi_latent_attention.HAVE_TE = isinstance(multi_latent_attention.TELinear, type)


@dataclass
class Row:
    """A micro-batch on this rank."""

    batch: Batch
    layout: Packed
    rotation: tuple[Tensor, Tensor]  # Cosines and sines of its positions, by Transformers' own module.


class Stage(GPTModel):
    """Layers pass on only tensors, so a micro-batch's number travels as the mask, and attention finds it in `rows`."""

    def __init__(
        self, config: Any, skeleton: Any, head: str, rows: list[Row], virtual: int | None, fused: bool
    ) -> None:
        self.rows, self.head, self.words = rows, head, skeleton.config.vocab_size
        self.padding_id = skeleton.get_input_embeddings().padding_idx
        originals = [layer.self_attn for layer in skeleton.model.layers]
        attention = type("Attention", (_Attention,), {"rows": rows, "originals": originals})  # Specs hold classes.
        spec = _with_our_parts(get_gpt_decoder_block_spec(config, fused, "RMSNorm", vp_stage=virtual), attention)
        place = {"ignore_virtual": False, "vp_stage": virtual}
        multiple = math.lcm(_VOCABULARY_MULTIPLE, config.tensor_model_parallel_size)
        super().__init__(
            config,
            spec,
            self.words + -self.words % multiple,
            skeleton.config.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(**place),
            post_process=parallel_state.is_pipeline_last_stage(**place),
            share_embeddings_and_output_weights=head == "lm" and skeleton.config.tie_word_embeddings,
            position_embedding_type="none",
            vp_stage=virtual,
        )
        if head != "lm" and self.post_process:
            del self.output_layer
            has_bias = skeleton.score.bias is not None
            self.score = nn.Linear(config.hidden_size, 1, has_bias, dtype=config.params_dtype)
        for name, parameter in self.named_parameters():
            if ".experts." in name:
                # Their copies lie in the experts' own group. Megatron looks there only under expert parallelism.
                vars(parameter)["allreduce"] = False
        for layer in self.decoder.layers if config.multi_latent_attention else ():
            latent = layer.self_attention
            latent.rotary_pos_emb.inv_freq.zero_()  # It then only sorts the pairs, for us to rotate.
            latent.rotary_pos_emb.cp_group = None  # Or it would deal its positions out in an order that is not ours.
            # Every rank's heads use one rotary key. Where ranks split its projection, Megatron omits their sum.
            rows_held = len(latent.linear_kv_down_proj.weight)
            latent.core_attention.shares_rotary_key = rows_held < config.kv_lora_rank + config.qk_pos_emb_head_dim

    def forward(self, number: int) -> Tensor:
        hidden = self._embed(self.rows[number].layout.token_ids) if self.pre_process else None
        return self.decoder(hidden, attention_mask=torch.tensor(number, device="cpu"))

    def _embed(self, token_ids: Tensor) -> Tensor:
        hidden = self.embedding(token_ids[None], None)
        if self.padding_id is None:
            return hidden
        if self.config.sequence_parallel:
            token_ids = token_ids.view(-1, len(hidden))[self.pg_collection.tp.rank()]
        # Transformers passes no gradient to the padding token's embedding.
        return torch.where((token_ids == self.padding_id)[:, None, None], hidden.detach(), hidden)

    def outputs(
        self, number: int, hidden: Tensor, platform: Platform, teacher: TeacherHead | None
    ) -> dict[str, Tensor]:
        """On the last stage, from what `forward` gave."""
        row, group, is_split = self.rows[number], self.pg_collection.tp, self.head == "lm"
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, is_split, group)
        elif is_split:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group)

        def values(states: Tensor, _: Tensor) -> dict[str, Tensor]:
            bias = None if self.score.bias is None else self.score.bias.float()
            return {"values": F.linear(states.float(), self.score.weight.float(), bias)[:, 0]}

        if self.head != "lm":
            return row.layout.outputs(hidden[:, 0], values)
        own = self.output_layer.weight
        weight = self.shared_embedding_or_output_weight() if own is None else own
        first = group.rank() * len(weight)
        words = Projection(weight[: max(self.words - first, 0)], None, first, group if group.size() > 1 else None)
        return row.layout.outputs(hidden[:, 0], LanguageHead(row.batch, words, LogitTransform(), platform, teacher))

    def sharded_state_dict(self, *arguments: Any, **options: Any) -> Any:
        if self.head != "lm":  # GPTModel would look for the output layer.
            return MegatronModule.sharded_state_dict(self, *arguments, **options)
        return super().sharded_state_dict(*arguments, **options)


class _Attention(nn.Module):
    rows: list[Row]
    originals: list[Any]

    def __init__(self, config: Any, layer_number: int, **_: Any) -> None:
        super().__init__()
        original = self.originals[layer_number - 1]
        self._options = AttentionOptions(original.scaling, getattr(original, "sliding_window", None))
        self.shares_rotary_key = False

    def forward(self, query: Tensor, key: Tensor, value: Tensor, number: Tensor, **_: Any) -> Tensor:
        row = self.rows[int(number)]
        query, key = _rotate(query[:, 0], *row.rotation), _rotate(key[:, 0], *row.rotation, self.shares_rotary_key)
        return row.layout.attend(query, key, value[:, 0], self._options).flatten(1)[:, None]


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, sum_gradient: bool = False) -> Tensor:
    """Latent attention rotates only the end of each head."""
    still, turning = heads.split([heads.shape[-1] - cos.shape[-1], cos.shape[-1]], -1)
    if sum_gradient:
        turning = tensor_parallel.copy_to_tensor_model_parallel_region(turning)
    first, second = turning.chunk(2, -1)
    turned = turning * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
    return torch.cat([still, turned], -1) if still.numel() else turned


class _Norm(nn.RMSNorm):
    """Without Transformer Engine, Megatron's own refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel


def _with_our_parts(spec: Any, attention: Any) -> Any:
    if isinstance(spec, list):
        return [_with_our_parts(part, attention) for part in spec]
    if spec is WrappedTorchNorm or spec is FusedLayerNorm:  # Apex's, if that is installed, has no RMSNorm.
        return _Norm
    if not is_dataclass(spec) or isinstance(spec, type):
        return spec
    parts = {field.name: _with_our_parts(getattr(spec, field.name), attention) for field in fields(spec)}
    return replace(spec, **parts | ({"core_attention": attention} if "core_attention" in parts else {}))
