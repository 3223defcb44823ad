"""Which Transformers models the Megatron backend computes exactly. It needs only their config."""

from typing import Any

# The backend builds each layer from the kinds of module that it finds in Transformers' model. Those do not show what a
# `forward` does with them, as Granite's multipliers prove, so a family is listed once its gradient has been compared.
MEGATRON_FAMILIES = (
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_5",
    "qwen3_5_text",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "deepseek_v3",
    "glm4_moe",
    "glm4_moe_lite",
    "gpt_oss",
)
# Megatron has a bias on the QKV projection alone, or on every linear layer. These are the values of `attention_bias`
# that give one of those, where it is not just false.
_ATTENTION_BIASES = {"glm4_moe": (False, True), "gpt_oss": (True,)}
_QUICK_GELU_ALPHA = 1.702


def megatron_unsupported_reason(hf_config: Any) -> str | None:
    """Say why the Megatron backend cannot run a model, naming the field of its config, or return None if it can."""
    if hf_config.model_type not in MEGATRON_FAMILIES:
        return f"it is a {hf_config.model_type}, not one of {', '.join(MEGATRON_FAMILIES)}"
    config = hf_config.get_text_config()
    has_sigmoid_router = hasattr(type(config), "n_routed_experts")
    is_supported = {
        "attention_bias": lambda value: bool(value) in _ATTENTION_BIASES.get(config.model_type, (False,)),
        "mlp_bias": lambda value: not value,
        "hidden_act": lambda value: value == "silu",
        "swiglu_alpha": lambda value: value == _QUICK_GELU_ALPHA,
        "n_shared_experts": lambda value: value != 0,
        "shared_expert_intermediate_size": lambda value: value != 0,
        # Megatron normalizes sigmoid scores always if a token takes several experts, and never if it takes one.
        "norm_topk_prob": lambda value: not has_sigmoid_router or bool(value) == (config.num_experts_per_tok > 1),
    }
    for name, accepts in is_supported.items():
        # By the class, since a config also keeps those of its file's fields that Transformers ignores.
        if hasattr(type(config), name) and not accepts(value := getattr(config, name)):
            return f"its config has {name}={value}, which Megatron would compute differently"
    return None


def has_expert_biases(text_config: Any) -> bool:
    """Return whether the linear layers of a supported model's experts have biases."""
    return text_config.model_type == "gpt_oss"
