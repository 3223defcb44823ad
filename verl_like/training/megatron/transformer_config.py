"""Builds Megatron's TransformerConfig from the kinds of layer in a Transformers model, and the parallel dims."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from verl_like.errors import ConfigError
from verl_like.models.config_fields import get_declared
from verl_like.parallel.dims import ParallelDims
from verl_like.training.megatron.hf_layout import get_text_decoder, has_output_gate

# These overrides choose kernels that exist only with Transformer Engine, and change no result.
_TE_ONLY_OVERRIDES = (
    "moe_permute_fusion",
    "moe_router_fusion",
    "moe_grouped_gemm",
    "moe_enable_deepep",
    "moe_token_dispatcher_type",
)
_FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def build_transformer_config(skeleton: Any, parallel: ParallelDims, dtype: torch.dtype, use_te: bool) -> Any:
    """Build the config of a meta Transformers model, with the user's `override_transformer_config` applied last.

    `use_te` says that the layers are Transformer Engine's.
    """
    decoder, hf_config = get_text_decoder(skeleton), skeleton.config.get_text_config()
    attentions = [layer.self_attn for layer in decoder.layers if hasattr(layer, "self_attn")]
    is_mla = any(hasattr(attention, "kv_b_proj") for attention in attentions)
    settings: dict[str, Any] = {
        "num_layers": hf_config.num_hidden_layers,
        "hidden_size": hf_config.hidden_size,
        "ffn_hidden_size": getattr(hf_config, "intermediate_size", None),
        "num_attention_heads": hf_config.num_attention_heads,
        "num_query_groups": hf_config.num_key_value_heads,  # GQA
        "kv_channels": getattr(hf_config, "head_dim", None),
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf_config.rms_norm_eps,
        "layernorm_zero_centered_gamma": _is_zero_centered(decoder.norm),
        "gated_linear_unit": True,  # With SiLU, this is SwiGLU.
        "activation_func": F.silu,
        "add_bias_linear": False,
        # A checkpoint otherwise stacks the layers' weights, which needs them to be of one kind.
        "hetereogenous_dist_checkpoint": len(attentions) < len(decoder.layers),
        "transformer_impl": "transformer_engine" if use_te else "local",
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method": _skip_init,
        "output_layer_init_method": _skip_init,
        "embedding_init_method": _skip_init,
        "bf16": dtype == torch.bfloat16,
        "params_dtype": dtype,
        "bias_activation_fusion": use_te,
        "calculate_per_token_loss": True,  # Megatron then only sums: the loss is already divided by global counts.
        "fp8": parallel.megatron.fp8,
        **_parallelism_settings(parallel, hf_config.num_hidden_layers, dtype),
    }
    if parallel.resolve_recompute(False):
        settings |= _FULL_RECOMPUTE
    if attentions:
        settings |= _mla_settings(hf_config) if is_mla else _gqa_settings(attentions[0])
    if any(hasattr(layer.mlp, "experts") for layer in decoder.layers):
        settings |= _moe_settings(decoder, hf_config, use_te)
    for name, value in parallel.megatron.override_transformer_config.items():
        if use_te or name not in _TE_ONLY_OVERRIDES:
            settings[name] = value
    config_class = MLATransformerConfig if is_mla else TransformerConfig
    try:
        return config_class(**settings)
    except (AssertionError, TypeError, ValueError) as error:
        raise ConfigError(
            f"Megatron refuses {parallel.role}.megatron or its override_transformer_config: {error}"
        ) from None


def set_activation_recomputation(config: Any, parallel: ParallelDims, num_layers: int) -> None:
    """Recompute the activations of at least this many of the model's layers. The user's overrides stay.

    Each pipeline stage takes its share. Megatron reads these fields at each forward pass, so nothing is rebuilt.
    """
    overrides = parallel.megatron.override_transformer_config
    if "recompute_granularity" in overrides:
        return
    settings = _FULL_RECOMPUTE if num_layers else dict.fromkeys(_FULL_RECOMPUTE)
    if 0 < num_layers < config.num_layers and not overrides.keys() & _FULL_RECOMPUTE.keys():
        per_stage = math.ceil(num_layers * max(parallel.layers_per_stage(config.num_layers)) / config.num_layers)
        settings = _FULL_RECOMPUTE | {"recompute_method": "block", "recompute_num_layers": per_stage}
    for name, value in settings.items():
        setattr(config, name, overrides.get(name, value))


def _skip_init(tensor: torch.Tensor) -> torch.Tensor:
    """Leave a weight uninitialized, since it is about to be loaded."""
    return tensor


def _parallelism_settings(parallel: ParallelDims, num_layers: int, dtype: torch.dtype) -> dict[str, Any]:
    stages = [["decoder"] * count for count in parallel.layers_per_stage(num_layers)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    is_interleaved = parallel.vpp > 1
    return {
        "tensor_model_parallel_size": parallel.tp,
        "sequence_parallel": parallel.megatron.sequence_parallel and parallel.tp > 1,
        "context_parallel_size": parallel.cp,
        "expert_model_parallel_size": parallel.ep,
        "expert_tensor_parallel_size": parallel.etp,
        "pipeline_model_parallel_size": parallel.pp,
        "virtual_pipeline_model_parallel_size": parallel.vpp if is_interleaved else None,
        "pipeline_model_parallel_layout": stages if parallel.pp > 1 else None,
        "pipeline_dtype": dtype,
        # With pp=2 the previous rank is also the next one, and Megatron would mix up the shapes that it sends.
        "variable_seq_lengths": not (is_interleaved and parallel.pp == 2),
        "batch_p2p_comm": not is_interleaved,
        "moe_token_dispatcher_type": "alltoall",
    }


def _is_zero_centered(norm: Any) -> bool:
    """Return whether a norm scales by `1 + weight`, which shows in that a new one has a weight of zero."""
    with torch.device("cpu"):
        return not type(norm)(1).weight.item()


def _gqa_settings(attention: Any) -> dict[str, Any]:
    return {
        "add_qkv_bias": attention.q_proj.bias is not None,
        "qk_layernorm": hasattr(attention, "q_norm"),
        "attention_output_gate": has_output_gate(attention),
    }


def _mla_settings(hf_config: Any) -> dict[str, Any]:
    """Return the settings of multi-head latent attention (MLA)."""
    return {
        "q_lora_rank": hf_config.q_lora_rank,
        "kv_lora_rank": hf_config.kv_lora_rank,
        "qk_head_dim": hf_config.qk_nope_head_dim,
        "qk_pos_emb_head_dim": hf_config.qk_rope_head_dim,
        "v_head_dim": hf_config.v_head_dim,
        "qk_layernorm": True,
        "rope_type": "rope",
    }


def _moe_settings(decoder: Any, hf_config: Any, use_te: bool) -> dict[str, Any]:
    is_moe = [hasattr(layer.mlp, "experts") for layer in decoder.layers]
    mlp = decoder.layers[is_moe.index(True)].mlp
    shared_expert = getattr(mlp, "shared_experts", None) or getattr(mlp, "shared_expert", None)
    settings = {
        "num_moe_experts": len(mlp.experts.down_proj),
        "moe_ffn_hidden_size": getattr(hf_config, "moe_intermediate_size", None) or hf_config.intermediate_size,
        "moe_layer_freq": list(map(int, is_moe)),
        "moe_router_topk": hf_config.num_experts_per_tok,
        "moe_router_pre_softmax": get_declared(hf_config, "norm_topk_prob") is False,
        "moe_router_load_balancing_type": "none",
        "moe_router_dtype": "fp32",
        "moe_grouped_gemm": use_te,
        "moe_shared_expert_intermediate_size": shared_expert and shared_expert.down_proj.in_features,
        "moe_shared_expert_gate": hasattr(mlp, "shared_expert_gate"),
    }
    if hasattr(getattr(mlp, "gate", None), "e_score_correction_bias"):
        settings |= _sigmoid_router_settings(hf_config)
    if hasattr(mlp.experts, "limit"):  # gpt-oss's clamped SwiGLU.
        settings |= {
            "activation_func": quick_gelu,
            "activation_func_clamp_value": mlp.experts.limit,
            "glu_linear_offset": 1.0,
        }
    return settings | {"add_bias_linear": hasattr(mlp.experts, "down_proj_bias")}


def _sigmoid_router_settings(hf_config: Any) -> dict[str, Any]:
    """Return the settings of DeepSeek-V3's router, which chooses by biased scores within the best groups of experts."""
    has_groups = hf_config.n_group > 1
    return {
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_bias_update_rate": 0.0,  # Frozen, as under Transformers.
        "moe_router_num_groups": hf_config.n_group if has_groups else None,
        "moe_router_group_topk": hf_config.topk_group if has_groups else None,
        "moe_router_topk_scaling_factor": hf_config.routed_scaling_factor,
    }
