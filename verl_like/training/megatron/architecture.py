"""A Transformers model's shape and a layout, as Megatron's config."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from verl_like.errors import ConfigError
from verl_like.parallel.dims import Layout, expert_count

# They choose kernels that exist only beside Transformer Engine, and change no result.
_KERNELS = ("moe_permute_fusion", "moe_grouped_gemm", "moe_enable_deepep", "moe_token_dispatcher_type")
_FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def transformer_config(skeleton: Any, layout: Layout, dtype: torch.dtype, fused: bool) -> Any:
    """`fused` says that the layers are Transformer Engine's."""
    model, family = skeleton.config, skeleton.config.model_type
    settings: dict[str, Any] = {
        "num_layers": model.num_hidden_layers,
        "hidden_size": model.hidden_size,
        "ffn_hidden_size": model.intermediate_size,
        "num_attention_heads": model.num_attention_heads,
        "num_query_groups": model.num_key_value_heads,
        "kv_channels": getattr(model, "head_dim", None),
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "add_qkv_bias": family == "qwen2",
        "qk_layernorm": family not in ("llama", "qwen2"),
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method": _leave,
        "output_layer_init_method": _leave,
        "embedding_init_method": _leave,
        "bf16": dtype == torch.bfloat16,
        "params_dtype": dtype,
        "bias_activation_fusion": fused,
        "calculate_per_token_loss": True,  # So that it only sums: the loss's weights hold every divisor.
        "fp8": layout.megatron.fp8,
        **_parallelism(layout, model.num_hidden_layers, dtype),
    }
    if layout.recompute(False):
        settings |= _FULL_RECOMPUTE
    if expert_count(model):
        settings |= _experts(skeleton, fused)
    if family == "deepseek_v3":
        settings |= _deepseek(model)
    overrides = {
        name: value
        for name, value in layout.megatron.override_transformer_config.items()
        if fused or name not in _KERNELS
    }
    try:
        kind = MLATransformerConfig if family == "deepseek_v3" else TransformerConfig
        return kind(**settings | overrides)
    except (AssertionError, TypeError, ValueError) as error:
        raise ConfigError(
            f"Megatron refuses {layout.role}.megatron or its override_transformer_config: {error}"
        ) from None


def set_recompute(config: Any, layout: Layout, recompute: bool) -> None:
    """Megatron reads these at each forward pass. The user's overrides stay."""
    overrides = layout.megatron.override_transformer_config
    if "recompute_granularity" not in overrides:
        for name, value in _FULL_RECOMPUTE.items():
            setattr(config, name, overrides.get(name, value if recompute else None))


def _leave(tensor: torch.Tensor) -> torch.Tensor:
    """Every weight is about to be loaded."""
    return tensor


def _parallelism(layout: Layout, layers: int, dtype: torch.dtype) -> dict[str, Any]:
    stages = [["decoder"] * count for count in layout.layers_by_stage(layers)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    is_virtual = layout.virtual_stages > 1
    return {
        "tensor_model_parallel_size": layout.tensor,
        "sequence_parallel": layout.megatron.sequence_parallel and layout.tensor > 1,
        "context_parallel_size": layout.context,
        "expert_model_parallel_size": layout.experts,
        "expert_tensor_parallel_size": layout.expert_tensor,
        "pipeline_model_parallel_size": layout.stages,
        "virtual_pipeline_model_parallel_size": layout.virtual_stages if is_virtual else None,
        "pipeline_model_parallel_layout": stages if layout.stages > 1 else None,
        "pipeline_dtype": dtype,
        # With two stages, the rank before is also the rank after, and Megatron would mix up the shapes that it sends.
        "variable_seq_lengths": not (is_virtual and layout.stages == 2),
        "batch_p2p_comm": not is_virtual,
        "moe_token_dispatcher_type": "alltoall",
    }


def _experts(skeleton: Any, fused: bool) -> dict[str, Any]:
    model = skeleton.config
    return {
        "num_moe_experts": expert_count(model),
        "moe_ffn_hidden_size": model.moe_intermediate_size,
        "moe_layer_freq": [int(hasattr(layer.mlp, "experts")) for layer in skeleton.model.layers],
        "moe_router_topk": model.num_experts_per_tok,
        "moe_router_pre_softmax": not model.norm_topk_prob,
        "moe_router_load_balancing_type": "none",
        "moe_router_dtype": "fp32",
        "moe_grouped_gemm": fused,
    }


def _deepseek(model: Any) -> dict[str, Any]:
    grouped = model.n_group > 1
    return {
        "q_lora_rank": model.q_lora_rank,
        "kv_lora_rank": model.kv_lora_rank,
        "qk_head_dim": model.qk_nope_head_dim,
        "qk_pos_emb_head_dim": model.qk_rope_head_dim,
        "v_head_dim": model.v_head_dim,
        "rope_type": "rope",
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_bias_update_rate": 0.0,  # Frozen, as under Transformers.
        "moe_router_num_groups": model.n_group if grouped else None,
        "moe_router_group_topk": model.topk_group if grouped else None,
        "moe_router_topk_scaling_factor": model.routed_scaling_factor,
        "moe_shared_expert_intermediate_size": model.n_shared_experts * model.moe_intermediate_size or None,
    }
