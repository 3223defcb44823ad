"""Builds the spec of a pipeline stage's decoder layers, each from the kinds of module in Transformers' layer."""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor, nn

from verl_like.compat.megatron import mark_sequence_parallel, with_norms_from_spec
from verl_like.training.megatron.layers.attention import PackedCoreAttention
from verl_like.training.megatron.layers.gated_delta_net import GatedDeltaNet
from verl_like.training.megatron.micro_batches import MicroBatchTable

_NORM_FIELDS = ("layer_norm", "input_layernorm", "pre_mlp_layernorm", "q_layernorm", "k_layernorm", "kv_layernorm")


def build_decoder_spec(
    config: Any, hf_decoder: Any, micro_batches: MicroBatchTable, vp_stage: int | None, use_te: bool
) -> Any:
    """Build Megatron's own spec for GPT, with this package's modules in it."""
    block = get_gpt_decoder_block_spec(config, use_te, "RMSNorm", vp_stage=vp_stage)
    hf_layers = hf_decoder.layers[get_transformer_layer_offset(config, vp_stage) :]
    layer_specs = []
    for layer, hf_layer in zip(block.layer_specs, hf_layers, strict=False):
        if hasattr(hf_layer, "linear_attn"):
            modules = _with_gated_delta_net(layer.submodules, hf_layer.linear_attn, micro_batches)
        else:
            modules = _with_packed_attention(layer.submodules, hf_layer.self_attn, micro_batches, config, use_te)
        layer_specs.append(replace(layer, submodules=_replace_norms(modules, use_te)))
    return _replace_norms(replace(block, layer_specs=layer_specs), use_te)


def _with_packed_attention(
    modules: Any, hf_attention: Any, micro_batches: MicroBatchTable, config: Any, use_te: bool
) -> Any:
    # The spec holds a class here, not an instance, so a subclass carries what the constructor cannot be given.
    attributes = {"micro_batches": micro_batches, "hf_attention": hf_attention}
    core_attention = type("PackedCoreAttention", (PackedCoreAttention,), attributes)
    attention = modules.self_attention
    submodules = _replace_norms(replace(attention.submodules, core_attention=core_attention), use_te)
    attention_class = with_norms_from_spec(attention.module) if config.multi_latent_attention else attention.module
    return replace(modules, self_attention=replace(attention, module=attention_class, submodules=submodules))


def _with_gated_delta_net(modules: Any, hf_mixer: Any, micro_batches: MicroBatchTable) -> Any:
    """Put a gated delta net in the place of attention. It takes the same classes of linear layer."""
    attention = modules.self_attention.submodules
    params = {
        "hf_mixer": hf_mixer,
        "micro_batches": micro_batches,
        "column_parallel_linear": attention.linear_qkv,
        "row_parallel_linear": attention.linear_proj,
    }
    # Transformer Engine fuses the input norm with the first GEMM, and a checkpoint has it under that name either way.
    keys_map = modules.sharded_state_dict_keys_map | {"input_layernorm.": "self_attention.in_proj.layer_norm_"}
    mixer = ModuleSpec(module=GatedDeltaNet, params=params)
    return replace(modules, self_attention=mixer, sharded_state_dict_keys_map=keys_map)


def _replace_norms(modules: Any, use_te: bool) -> Any:
    """Copy a dataclass of module classes, with our norm for each of its norms unless they are Transformer Engine's."""
    norms = [name for name in _NORM_FIELDS if getattr(modules, name, None) not in (None, IdentityOp)]
    return modules if use_te else replace(modules, **dict.fromkeys(norms, _RMSNorm))


class _RMSNorm(nn.RMSNorm):
    """An RMSNorm with sequence parallelism and zero-centred weights, which Megatron's own has only through TE."""

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self._is_zero_centered = config.layernorm_zero_centered_gamma
        mark_sequence_parallel(self.weight, config.sequence_parallel)

    def forward(self, inputs: Tensor) -> Tensor:
        if not self._is_zero_centered:
            return super().forward(inputs)
        scale = 1 + self.weight.float()  # In bfloat16 the sum would lose most of the weight's digits.
        return F.rms_norm(inputs.float(), self.normalized_shape, scale, self.eps).to(inputs.dtype)
