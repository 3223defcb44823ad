"""The kinds of layer that the Megatron backend builds, on one worker. test_parallelism.py splits them over several."""

import re

import pytest
import safetensors.torch
import torch
import transformers

from tests.support import oracle, parity, routing
from tests.support.matrices import more, only
from tests.support.megatron_models import VARIANTS, save_variant
from verl_like import Batch, ConfigError
from verl_like.config.sections.training import MegatronConfig
from verl_like.models.loading import ModelSource
from verl_like.parallel.dims import ParallelDims
from verl_like.parallel.megatron_support import MEGATRON_FAMILIES, megatron_unsupported_reason
from verl_like.training.file_workers import THIS_PROCESS
from verl_like.training.float32_export import export_master_weights


def read_files(directory):
    return safetensors.torch.load_file(directory / "model.safetensors")


@pytest.mark.parametrize("variant", only(["glm4_moe with every option", "gpt_oss that clamps often"], list(VARIANTS)))
def test_megatron_has_the_gradient_of_transformers(local_pool, tmp_path, variant):
    path, batch = save_variant(tmp_path / "model", variant), parity.ragged_batch(2)
    actor = parity.build(local_pool, path, strategy="megatron", ppo_max_token_len_per_gpu=60)
    parity.assert_gradient(parity.hf_gradient(path, batch), actor, batch, parity.grpo_loss(), tmp_path)


def test_every_family_that_megatron_takes_has_its_gradient_tested():
    in_test_parallelism = {"llama", "qwen2", "qwen3", "qwen3_moe"}
    tested = {changes.get("model_type", family) for family, changes in VARIANTS.values()}
    assert tested | in_test_parallelism == set(MEGATRON_FAMILIES)


@pytest.mark.parametrize(
    "variant", only(["qwen3_5_moe"], ["gpt_oss", "mixtral", "qwen3_next", "qwen3_5", "qwen3_5_moe"])
)
def test_megatron_gives_back_the_files_that_it_read(local_pool, tmp_path, variant):
    """By the export, and by a checkpoint alone. That includes the vision tower, which Megatron does not run."""
    path = save_variant(tmp_path / "model", variant)
    parity.build(local_pool, path, strategy="megatron").checkpointer.save(tmp_path / "saved")
    export_master_weights(
        ModelSource(str(tmp_path / "saved/huggingface")), tmp_path / "saved/state", tmp_path / "again", THIS_PROCESS
    )
    for directory in ("saved/huggingface", "again"):
        torch.testing.assert_close(read_files(tmp_path / directory), read_files(tmp_path / "model"), atol=0, rtol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", ["glm4_moe", "gpt_oss", "qwen3_5_text", "qwen3_5_moe"])
def test_a_megatron_critic_trains_as_under_fsdp(local_pool, tmp_path, variant):
    path, batch = save_variant(tmp_path / "model", variant), parity.ragged_batch(2)
    batch["returns"], batch["values"] = batch["ref_log_probs"], torch.zeros(batch.token_count)
    values = []
    for strategy in ("megatron", "fsdp"):
        critic = parity.build(local_pool, path, strategy, lr=1.0, head="value", strategy=strategy)
        for _ in range(2):  # The head starts at zero, so only the second reaches the layers.
            critic.update(batch.select_columns(batch.names), parity.ClippedValue(1e6))
        values.append(critic.values(batch))
    assert values[0].abs().max() > 0.01
    torch.testing.assert_close(*values, atol=1e-5, rtol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", ["glm4_moe", "gpt_oss", "qwen3_5_text"])
def test_megatron_trains_in_bfloat16(local_pool, tmp_path, variant):
    path, batch = save_variant(tmp_path / "model", variant), parity.ragged_batch(2)
    actor = parity.build(local_pool, path, strategy="megatron", dtype="bfloat16")
    grad_norm = actor.update(batch.select_columns(batch.names), parity.grpo_loss())["grad_norm"]
    assert grad_norm == pytest.approx(oracle.norm(parity.hf_gradient(path, batch)), rel=0.1)


@pytest.mark.parametrize("variant", only([], ["glm4_moe with every option", "gpt_oss", "qwen3_next"]))
def test_megatron_replays_the_recorded_experts(local_pool, tmp_path, variant):
    model = oracle.load(path := save_variant(tmp_path / "model", variant))
    batch = routing.build_batch(model)
    actor = parity.build(local_pool, path, strategy="megatron", routed_experts="replay", recompute=True)
    parity.assert_gradient(routing.hf_gradient(model, batch), actor, batch, parity.grpo_loss(), tmp_path)


@pytest.mark.exhaustive
def test_megatron_refuses_replay_without_experts(local_pool, model_path):
    with pytest.raises(ConfigError, match=r"no mixture-of-experts layer. Remove actor\.router_replay\.mode"):
        parity.build(local_pool, model_path(), strategy="megatron", routed_experts="replay")


@pytest.mark.exhaustive
def test_megatron_refuses_a_sample_with_images(local_pool, tmp_path):
    actor = parity.build(local_pool, save_variant(tmp_path, "qwen3_5"), strategy="megatron")
    with pytest.raises(ConfigError, match=r"text alone.*actor\.strategy=fsdp"):
        actor.log_probs(Batch.from_token_ids([[5, -7, 6]], [[8]]))


@pytest.mark.parametrize("override", [more({"qk_layernorm": False}), more({"add_qkv_bias": True})])
def test_megatron_refuses_to_drop_or_invent_a_weight(local_pool, model_path, override):
    with pytest.raises(ConfigError, match=r"differ in model\.layers\.0\.self_attn\.k_"):
        parity.build(local_pool, model_path("qwen3"), strategy="megatron", override_transformer_config=override)


@pytest.mark.parametrize(
    ("family", "changes", "settings", "message"),
    [
        ("qwen3_5_text", {"attention_bias": True}, {}, "attention_bias=True"),
        ("gpt_oss", {"attention_bias": False}, {}, "attention_bias=False"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, {}, "swiglu_alpha=1.0"),
        ("glm4_moe", {"hidden_act": "gelu"}, {}, "hidden_act=gelu"),
        ("glm4_moe", {"norm_topk_prob": False}, {}, "norm_topk_prob=False"),
        ("deepseek_v3", {"num_experts_per_tok": 1}, {}, "norm_topk_prob=True"),
        ("deepseek_v3", {"n_shared_experts": 0}, {}, "n_shared_experts=0"),
        ("gpt_oss", {}, {"expert_tensor_parallel_size": 2}, "expert_tensor_parallel_size must be 1"),
        ("qwen3_next", {"linear_num_key_heads": 1}, {"tensor_model_parallel_size": 2}, "linear_num_key_heads, 1"),
    ],
)
def test_what_megatron_would_compute_differently_is_refused_by_name(family, changes, settings, message):
    parallel = ParallelDims(backend="megatron", world_size=2, megatron=MegatronConfig(**settings))
    with pytest.raises(ConfigError, match=re.escape(message)):
        parallel.check(transformers.AutoConfig.for_model(family, **changes))


def test_a_field_that_transformers_ignores_is_not_refused():
    config = transformers.AutoConfig.for_model("qwen3_moe", shared_expert_intermediate_size=0)
    assert megatron_unsupported_reason(config) is None
