"""Tiny models for each kind of attention. Their windows, chunks and top-k are far shorter than the tests' sequences."""

from unittest.mock import patch

import pytest
import transformers
from packaging.version import Version

from tests.support import tiny
from tests.support.tiny_families import CURRENT

_SPARSE, _MLA, _GQA = CURRENT["deepseek_v32"], CURRENT["glm4_moe_lite"], CURRENT["olmo3"]
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SCALED_QUERIES = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 256.0, "original_max_position_embeddings": 8}
_SWA_LATENT = {"swa_q_lora_rank": 16, "swa_kv_lora_rank": 16, "swa_qk_nope_head_dim": 16, "swa_head_dim": 24}

CONFIGS = {
    # Sinks.
    "gpt_oss": CURRENT["gpt_oss"],
    "granite_swa": _GQA,
    "mimo_v2_flash": {**_GQA, **_ROUTED, "head_dim": 24, "v_head_dim": 16},
    # Chunks, and queries that are scaled by their position.
    "llama4_text": {**CURRENT["llama4_text"], "attention_chunk_size": 7, "attn_scale": 0.5},
    "ministral3": {
        **CURRENT["mistral"],
        **{"sliding_window": None, "rope_parameters": {**_SCALED_QUERIES, "llama_4_scaling_beta": 0.5}},
    },
    # MLA, with values that are narrower than the keys, or wider.
    "glm4_moe_lite": _MLA,
    "minicpm3": {**_MLA, "v_head_dim": 32, "dim_model_base": 32, "scale_emb": 2},
    "longcat_flash": {**_MLA, "head_dim": 8, "zero_expert_num": 2},
    # Sparse: in every layer, with a selection that layers share, with sinks, beside sliding windows, and by groups.
    "deepseek_v32": _SPARSE,
    "axk2": _SPARSE,
    "glm_moe_dsa": {**_SPARSE, "indexer_types": ["full", "shared"]},
    "hy_v4": _SPARSE,
    "dots3_note_text": {
        **{**_SPARSE, **_SWA_LATENT, "head_dim": 24, "shared_experts_intermediate_size": 32},
        **{"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_v_head_dim": 16},
        **{"sliding_window": 8, "layer_types": ["indexed_attention", "sliding_attention"]},
    },
    "qwen4_text": {
        **CURRENT["qwen3_5_text"],
        **{"hc_count": 2, "hc_lowrank": 8, "indexer_n_heads": 32, "indexer_head_dim": 16},
        **{"indexer_budget": 12, "indexer_compress_ratio": 3},
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]},
    },
}
_saved = {}


def model_path(tmp_path_factory, family):
    """Return the path of a family's tiny model, which is saved once for all tests."""
    is_sparse = CONFIGS[family].keys() & {"index_topk", "indexer_budget"}
    if family not in transformers.CONFIG_MAPPING or (is_sparse and Version(transformers.__version__) < Version("5.27")):
        pytest.skip("this Transformers lacks the family, or its indexer reads a mask of the whole row")
    if family not in _saved:
        with patch.dict(tiny.ALL_FAMILIES, {family: CONFIGS[family]}):
            _saved[family] = tiny.save_model(tmp_path_factory.mktemp(family), family)
    return _saved[family]
