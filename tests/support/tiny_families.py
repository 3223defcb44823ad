"""Config arguments for tiny models of today's families. Windows, chunks and top-k are shorter than a test's rows."""

_BASE = {"hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 2048, "initializer_range": 0.12}
_GQA = {**_BASE, "num_attention_heads": 4, "num_key_value_heads": 2}
_HEAD_16 = {**_GQA, "head_dim": 16}
_TOP_2 = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_ROUTED = {**_TOP_2, "n_routed_experts": 4}
_WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
_GATED_DELTA_NET = {**_HEAD_16, **_HYBRID, **_DELTA, "linear_num_value_heads": 4}
_QWEN_EXPERTS = {**_TOP_2, "num_experts": 4, "shared_expert_intermediate_size": 32}
_MAMBA_2 = {**_GQA, "mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 8}
_LATENT = {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
_MLA = {**_BASE, **_LATENT, "num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 32}
_MLA_EXPERTS = {**_MLA, **_ROUTED, "n_group": 1, "topk_group": 1, "mlp_layer_types": ["dense", "sparse"]}
_INDEXER = {"first_k_dense_replace": 1, "index_topk": 16, "index_head_dim": 16, "index_n_heads": 32}
_CONV = {**_GQA, "layer_types": ["conv", "full_attention"]}

CURRENT = {
    "bamba": {**_MAMBA_2, "attn_layer_indices": [1]},
    "deepseek_v32": {**_MLA_EXPERTS, **_INDEXER},
    "falcon_h1": {**_MAMBA_2, "mamba_d_ssm": 128},
    "gemma4_text": {
        **_HEAD_16,
        **_WINDOW,
        **{"global_head_dim": 32, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 64},
    },
    "glm4_moe": {**_HEAD_16, **_ROUTED, "first_k_dense_replace": 1},
    "glm4_moe_lite": _MLA_EXPERTS,
    "glm_moe_dsa": {**_MLA_EXPERTS, **_INDEXER},
    "gpt_oss": {
        **_HEAD_16,
        **{"max_position_embeddings": 131072, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    },
    "granitemoehybrid": {**_MAMBA_2, **_HYBRID, "num_local_experts": 4, "shared_intermediate_size": 32},
    "jamba": {
        **_GQA,
        **{"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4, "mamba_dt_rank": 4},
    },
    "kimi_linear": {
        **_MLA,
        **_HYBRID,
        **{"num_experts": 4, "num_experts_per_token": 2, "moe_intermediate_size": 32, "q_lora_rank": None},
        **{"mlp_layer_types": ["dense", "sparse"], "linear_head_dim": 16, "linear_num_heads": 4},
    },
    "lfm2": _CONV,
    "lfm2_moe": {**_CONV, **_TOP_2, "num_experts": 4, "num_dense_layers": 1},
    "llama4_text": {
        **_HEAD_16,
        **{"intermediate_size_mlp": 64, "num_local_experts": 4},
        **{"attention_chunk_size": 8, "no_rope_layers": [1, 0], "floor_scale": 4},
    },
    "mamba2": {**_BASE, "num_heads": 4, "head_dim": 32, "state_size": 8, "n_groups": 2, "chunk_size": 8},
    "minimax": {**_HEAD_16, **_HYBRID, "num_local_experts": 4, "block_size": 8},
    "minimax_m2": {**_HEAD_16, "num_local_experts": 4, "num_experts_per_tok": 2},
    "mistral": {**_HEAD_16, "sliding_window": 8},
    "mixtral": {**_HEAD_16, "num_local_experts": 4},
    "nemotron_h": {
        **_HEAD_16,
        **_ROUTED,
        **{"num_hidden_layers": 3, "layers_block_type": ["mamba", "attention", "moe"]},
        **{"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 8},
        **{"moe_shared_expert_intermediate_size": 32},
    },
    "olmo3": {**_GQA, **_WINDOW},
    "olmo_hybrid": {**_GQA, **_HYBRID, **_DELTA, "linear_num_value_heads": 2},
    "phi3": _GQA,
    "qwen3_5_moe_text": {**_GATED_DELTA_NET, **_QWEN_EXPERTS},
    "qwen3_5_text": _GATED_DELTA_NET,
    "qwen3_next": {**_GATED_DELTA_NET, **_QWEN_EXPERTS},
    "smollm3": {**_GQA, "no_rope_layers": [1, 0]},
}
