"""Tiny models that between them have every kind of layer, and every option of one, that the Megatron backend builds."""

import torch
import transformers

from tests.support import tiny

_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
_GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
_DEEP_HYBRID = {"num_hidden_layers": 4, "layer_types": ("linear_attention",) * 3 + ("full_attention",)}
_WIDE_VALUES = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_value_head_dim": 8}
_QWEN2_EXPERTS = {"num_experts": 6, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 24}

# By name: the family of `tiny.ALL_FAMILIES`, and the changes to its config.
VARIANTS = {
    **{name: (name, {}) for name in ("glm4_moe", "glm4_moe_lite", "gpt_oss", "mistral", "mixtral", "qwen3_next")},
    "glm4_moe with every option": (
        "glm4_moe",
        {**_GROUPS, "attention_bias": True, "use_qk_norm": True, "n_shared_experts": 2, "num_hidden_layers": 3},
    ),
    "deepseek_v3": ("deepseek_v3", {}),
    "deepseek_v3 with every option": (
        "deepseek_v3",
        {**_GROUPS, "q_lora_rank": None, "rope_interleave": False, "rms_norm_eps": 0.1, "num_experts_per_tok": 6},
    ),
    "deepseek_v3 with one expert a token": (
        "deepseek_v3",
        {"num_experts_per_tok": 1, "norm_topk_prob": False, "rms_norm_eps": 0.1, "first_k_dense_replace": 0},
    ),
    "gpt_oss that clamps often": ("gpt_oss", {"swiglu_limit": 0.5, "rope_parameters": _YARN}),
    "qwen2_moe": ("qwen2", {**_QWEN2_EXPERTS, "model_type": "qwen2_moe"}),
    "qwen3_5_text": ("qwen3_5_text", {**_DEEP_HYBRID, **_WIDE_VALUES, "tie_word_embeddings": True}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", {}),
    "qwen3_5": ("qwen3_5_text", {"model_type": "qwen3_5", "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"model_type": "qwen3_5_moe"}),
}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}


def save_variant(path, name, seed=0):
    """Save a variant. One with a `model_type` has that class, around or in the place of its family's."""
    family, changes = VARIANTS[name]
    changes = dict(changes)
    model_type = changes.pop("model_type", None)
    tiny.save_model(path, family, seed, **changes)
    config, auto_class = transformers.AutoConfig.from_pretrained(path), transformers.AutoModelForCausalLM
    if model_type:
        settings = {key: value for key, value in config.to_dict().items() if key != "model_type"}
        if model_type.startswith("qwen3_5"):
            tower = _TOWER | {"out_hidden_size": config.hidden_size, "patch_size": 2}
            is_tied = config.tie_word_embeddings
            settings = {"text_config": settings, "vision_config": tower, "tie_word_embeddings": is_tied}
            auto_class = transformers.AutoModelForImageTextToText
        config = transformers.AutoConfig.for_model(model_type, **settings)
    torch.manual_seed(seed)
    model = auto_class.from_config(config)
    with torch.no_grad():
        model.get_input_embeddings().weight[tiny.EOS].normal_(std=0.1)
        for key, value in model.state_dict().items():  # Norms of 1 and biases of 0 could be swapped unnoticed.
            if value.ndim == 1 or key.endswith("bias"):
                value.add_(torch.randn_like(value), alpha=0.1)
            if key.endswith("A_log"):  # Slow decay, so that a state which leaks or is lost shows.
                value.sub_(4)
    model.save_pretrained(path)
    return str(path)
