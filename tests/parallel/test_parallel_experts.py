"""Routing replay under FSDP's kinds of parallelism, and expert parallelism for experts that are no plain gated MLP."""

import pytest

from tests.parallel.test_parallelism import EXPERTS, RING, ULYSSES, build, pools  # noqa: F401
from tests.support import oracle, parity, routing

pytestmark = [pytest.mark.cluster, pytest.mark.exhaustive]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("deepseek_v3", EXPERTS | ULYSSES | {"recompute": True}, id="experts x ulysses"),
        pytest.param("qwen3_moe", RING, id="ring"),
        pytest.param("gpt_oss", EXPERTS, id="experts with biases"),
        pytest.param("nemotron_h", EXPERTS | {"recompute": True}, id="experts with no gate"),
    ],
)
def test_replay_has_the_gradient_of_the_recorded_experts(build, model_path, tmp_path, family, settings):  # noqa: F811
    model = oracle.load(path := model_path(family))
    batch = routing.build_batch(model)
    actor = build(2, path, routed_experts="replay", ppo_max_token_len_per_gpu=30, **settings)
    parity.assert_gradient(routing.hf_gradient(model, batch), actor, batch, parity.grpo_loss(), tmp_path)


@pytest.mark.parametrize("family", ["gpt_oss", "nemotron_h", "mixtral"])
def test_stacked_experts_are_sharded_within_expert_parallelism(build, model_path, tmp_path, family):  # noqa: F811
    path, batch = model_path(family), parity.ragged_batch()
    actor = build(4, path, ppo_max_token_len_per_gpu=30, **EXPERTS)
    parity.assert_gradient(parity.hf_gradient(path, batch), actor, batch, parity.grpo_loss(), tmp_path)
