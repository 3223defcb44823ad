"""Under routing replay, the trainer has the gradient of plain Transformers with the recorded experts imposed on it."""

import numpy as np
import pytest
import torch

from tests.support import oracle, parity, routing, tiny
from tests.support.matrices import only
from verl_like import ConfigError
from verl_like.batch import BatchError
from verl_like.batch.routed_experts import ROUTED_EXPERTS
from verl_like.cluster.micro_batches import MicroBatchSpec, plan_micro_batches
from verl_like.models.loading import ModelSource
from verl_like.models.packing import PrefixTree
from verl_like.models.wrapper import HFModelWrapper

pytestmark = pytest.mark.contract

# Its gate weights are the very scores of its top-k, which are 0 outside its best groups.
DEEPSEEK_V2 = tiny.FAMILIES["deepseek_v3"] | {"topk_method": "group_limited_greedy", "norm_topk_prob": False}


@pytest.mark.parametrize("family", only(["deepseek_v3"], list(routing.GATES)))
def test_the_gradient_is_that_of_the_recorded_experts(local_pool, model_path, tmp_path, monkeypatch, family):
    monkeypatch.setitem(tiny.ALL_FAMILIES, "deepseek_v2", DEEPSEEK_V2)
    model = oracle.load(path := model_path(family))
    batch = routing.build_batch(model)
    expected = routing.hf_gradient(model, batch)
    with pytest.raises(AssertionError):
        oracle.assert_same_gradient(parity.hf_gradient(path, batch), expected)
    if model.config.num_experts_per_tok > 1:
        gates = {id(router.weight) for _, router in routing.list_routers(model)}
        assert all(expected[name].any() for name, weight in model.named_parameters() if id(weight) in gates)

    actor = parity.build(local_pool, path, routed_experts="replay", recompute=True, ppo_max_token_len_per_gpu=30)
    for budget in (30, 10_000):
        actor.runner.token_budget = budget
        parity.assert_gradient(expected, actor, batch, parity.grpo_loss(), tmp_path)
        assert actor.runner.token_budget == budget


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("uses_packing", "settings"), [(False, {}), (True, {"use_torch_compile": True, "recompute": True})]
)
def test_padded_rows_and_compiled_layers_replay_too(
    local_pool, model_path, tmp_path, monkeypatch, settings, uses_packing
):
    if not uses_packing:
        monkeypatch.setattr(HFModelWrapper, "_try_packing", lambda _: "the test says so")
    model = oracle.load(path := model_path("qwen3_moe"))
    batch = routing.build_batch(model)
    actor = parity.build(local_pool, path, routed_experts="replay", **settings)
    assert bool(actor.runner.info.packing_unsupported_reason) != uses_packing
    metrics = parity.assert_gradient(routing.hf_gradient(model, batch), actor, batch, parity.grpo_loss(), tmp_path)
    assert 0.5 < metrics["router/layer_mismatch_share"] < metrics["router/mismatch_share"] < 1


def test_comparing_counts_the_mismatch_and_changes_nothing(local_pool, model_path):
    model, batch = oracle.load(path := model_path("qwen3_moe")), parity.ragged_batch(prompts=2)
    records, differs, log_probs = [], [], []
    for row in batch.to_dicts():
        prompt, response = row["prompt_ids"], row["response_ids"]
        experts = routing.own_experts(model, [*prompt, *response[:-1]])
        is_changed = np.arange(len(experts)) % 3 == 0
        experts[is_changed, 1] = np.sort((experts[is_changed, 1] + 1) % 4)
        records.append((experts,))
        differs += is_changed[len(prompt) - 1 :].tolist()
        log_probs.append(oracle.log_probs(model, prompt, response, parity.TEMPERATURE))
    batch[ROUTED_EXPERTS] = records
    share = torch.tensor(differs)[batch.mask].float().mean().item()

    actor = parity.build(local_pool, path, routed_experts="compare", ppo_max_token_len_per_gpu=30)
    torch.testing.assert_close(actor.log_probs(batch).cpu(), batch.masked(torch.cat(log_probs)), atol=1e-4, rtol=0)
    metrics = actor.evaluate(batch, parity.grpo_loss())
    assert (metrics["router/mismatch_share"], metrics["router/layer_mismatch_share"]) == pytest.approx(
        (share, share / 2)
    )

    batch["prompt_ids"] = [prompt[1:] for prompt in batch["prompt_ids"]]
    with pytest.raises(BatchError, match=r"del batch\['routed_experts'\]"):
        actor.log_probs(batch)


def test_rows_share_tokens_only_as_far_as_their_experts_agree(model_path):
    batch = routing.build_batch(oracle.load(model_path("qwen3_moe"))).select([4, 5, 6, 7])
    prompt_length, response_inputs = len(batch["prompt_ids"][0]), batch.token_count - len(batch)
    assert PrefixTree(batch).num_tokens == 2 * prompt_length - 2 + response_inputs

    budget = prompt_length + batch.token_count  # Enough for all the rows if they shared the whole prompt.
    assert len(plan_micro_batches(batch, 1, MicroBatchSpec(budget))[0]) == 2
    del batch[ROUTED_EXPERTS]
    assert len(plan_micro_batches(batch, 1, MicroBatchSpec(budget))[0]) == 1


def test_a_dense_model_is_refused(platform, model_path):
    with pytest.raises(ConfigError, match=r"no mixture-of-experts layer.*Remove actor\.router_replay\.mode"):
        HFModelWrapper(ModelSource(model_path()), "lm", platform).enable_router_replay()


@pytest.mark.parametrize(
    ("choose", "reason"),
    [
        (lambda scores: scores.argsort()[:, -2:], "chooses its experts by top-k"),
        (lambda scores: scores.topk(3).indices[:, 1:], "not simply those of the router's top-k"),
    ],
)
def test_a_router_of_another_kind_is_refused(platform, model_path, choose, reason):
    wrapper = HFModelWrapper(ModelSource(model_path("qwen3_moe")), "lm", platform)

    def forward(hidden):
        scores = hidden[:, :4].softmax(-1)
        return scores, scores.gather(1, ids := choose(scores)), ids

    for _, router in routing.list_routers(wrapper.model):
        router.forward = forward
    with pytest.raises(ConfigError, match=reason):
        wrapper.enable_router_replay()
