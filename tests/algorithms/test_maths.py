import json
import math

import pytest
import torch

from verl_like import Batch, load_config
from verl_like.algorithms import (
    KLPenalty,
    PolicyGradient,
    Reduction,
    RolloutCorrection,
    actor_loss,
    advantage_estimator,
    best_and_worst,
    kl_estimate,
    reward_to_go,
    soft_centered,
    value_loss,
    value_targets,
)
from verl_like.algorithms.loss import Objective
from verl_like.algorithms.returns import step_rewards
from verl_like.algorithms.schedules import temperature
from verl_like.config.schema import GROUP_ESTIMATORS, KLControlConfig


@pytest.fixture(scope="module")
def verl(shared):
    return json.loads((shared / "data/verl-0.9.1-maths.json").read_text())


def column(table):
    return torch.tensor([value for row in table for value in row] if isinstance(table[0], list) else table)


def verl_batch(verl):
    inputs = verl["inputs"]
    batch = Batch.of([[0]] * len(inputs["mask"]), [[0] * len(mask) for mask in inputs["mask"]], inputs["mask"])
    for name, table in inputs.items():
        batch[name] = column(table)
    return batch


def evaluate(loss, batch, name, values):
    objective, values = Objective(loss.parts()), values.clone().requires_grad_()
    objective.weigh(batch)
    total, _ = objective.reduce({name: values}, batch)
    return total.item(), torch.autograd.grad(total, values)[0]


def assert_matches(batch, actual, expected, case):
    torch.testing.assert_close(batch.masked(actual), column(expected), atol=1e-5, rtol=0, msg=lambda m: f"{case}: {m}")


def test_advantages_are_verls(verl):
    assert len(verl["advantages"]) >= 11
    for case in verl["advantages"]:
        settings = [f"algorithm.{key}={value}" for key, value in case["params"].items()]
        config, batch = (
            load_config([f"algorithm.adv_estimator={case['name']}", "rollout.n=4", *settings]),
            verl_batch(verl),
        )
        assert_matches(batch, advantage_estimator(config)(batch), case["advantages"], case["name"])
        if "returns" in case:
            assert_matches(batch, value_targets(batch, **case["params"]), case["returns"], case["name"])


def test_policy_losses_are_verls(verl):
    assert len(verl["policy_losses"]) >= 8
    for case in verl["policy_losses"]:
        settings = [f"actor_rollout_ref.actor.{key}={value}" for key, value in case["params"].items()]
        config, batch = load_config([f"actor.policy_loss.loss_mode={case['name']}", *settings]), verl_batch(verl)
        loss, gradient = evaluate(actor_loss(config), batch, "log_probs", batch["log_probs"])
        assert loss == pytest.approx(case["loss"], abs=1e-5), case["name"]
        assert_matches(batch, gradient, case["grad_log_probs"], case["name"])


def test_kl_estimators_are_verls(verl):
    assert len(verl["kl"]) >= 5
    for case in verl["kl"]:
        batch = verl_batch(verl)
        estimate = kl_estimate(batch["log_probs"].requires_grad_(), batch["ref_log_probs"], case["name"])
        assert_matches(batch, estimate, case["per_token"], case["name"])
        assert_matches(
            batch, torch.autograd.grad(estimate.sum(), batch["log_probs"])[0], case["grad_of_sum"], case["name"]
        )


def test_the_value_loss_is_verls(verl):
    case, batch = verl["value_loss"], verl_batch(verl)
    config = load_config([f"critic.{key}={value}" for key, value in case["params"].items()])
    loss, gradient = evaluate(value_loss(config), batch, "values", batch["new_values"])
    assert loss == pytest.approx(case["loss"], abs=1e-5)
    assert_matches(batch, gradient, case["grad_new_values"], "value")


def group(scores, lengths=None, dtype=torch.float):
    batch = Batch.of([[0]] * len(scores), [[0] * length for length in lengths or range(1, len(scores) + 1)])
    batch["score"], batch["group"] = torch.tensor(scores, dtype=dtype), torch.zeros(len(scores))
    return batch


def estimator(name):
    return advantage_estimator(load_config([f"algorithm.adv_estimator={name}", "rollout.n=8"]))


@pytest.mark.parametrize("name", [*GROUP_ESTIMATORS, "reinforce_plus_plus", soft_centered, best_and_worst])
@pytest.mark.parametrize("dtype", [torch.float, torch.double])
def test_equal_rewards_give_exactly_zero_and_nearly_equal_ones_stay_bounded(name, dtype):
    estimate = estimator(name) if isinstance(name, str) else name
    for size in (3, 7, 8):
        assert not estimate(group([0.35] * size, dtype=dtype)).any()
    for odd in (0.35 + 1e-7, 0.36, 1.0):
        assert 0 < estimate(group([0.35] * 7 + [odd], dtype=dtype)).abs().max() < 3


@pytest.mark.parametrize("name", GROUP_ESTIMATORS)
def test_an_empty_response_leaves_its_siblings_alone(name):
    batch = group([1.0, 0.0, 0.25, 0.5], [2, 0, 1, 3])
    assert batch.sum(step_rewards(batch)).tolist() == [1, 0, 0.25, 0.5]
    batch["advantages"] = estimator(name)(batch)
    loss, gradient = evaluate(
        PolicyGradient(reduction=Reduction("seq-mean-token-mean")), batch, "log_probs", -torch.ones(7)
    )
    assert math.isfinite(loss) and gradient.isfinite().all() and gradient[0] < 0 == gradient[2]


def test_masked_tokens_pass_the_return_on_and_bear_no_kl():
    batch = Batch.of([[0]], [[0] * 6], [[1, 1, 0, 0, 1, 1]])
    batch["score"], batch["values"] = torch.ones(1), torch.tensor([0.3, 0.1, 9, 9, 0.5, 0.2])
    assert reward_to_go(batch, step_rewards(batch)).tolist() == [1, 1, 0, 0, 1, 1]
    assert reward_to_go(batch, step_rewards(batch), 0.5).tolist() == [0.125, 0.25, 0, 0, 0.5, 1]
    assert value_targets(batch).tolist() == pytest.approx([1, 1, 0, 0, 1, 1])
    batch["old_log_probs"], batch["ref_log_probs"] = torch.zeros(6), -torch.ones(6)
    assert KLPenalty("kl", KLControlConfig(kl_coef=0.5))(batch)[0].tolist() == [-0.5, -0.5, 0, 0, -0.5, -0.5]


@pytest.mark.parametrize(("kind", "kl", "factor"), [("adaptive", 1, 1.1), ("adaptive", 0.09, 0.95), ("fixed", 1, 1)])
def test_the_kl_coefficient_follows_its_target(kind, kl, factor):
    batch, penalty = group([0, 0]), KLPenalty("kl", KLControlConfig(kind, kl_coef=2, target_kl=0.1, horizon=4))
    batch["old_log_probs"], batch["ref_log_probs"] = torch.zeros(3), torch.full([3], -kl)
    assert penalty(batch)[1]["actor/reward_kl_penalty_coeff"] == 2
    assert penalty.coefficient == pytest.approx(2 * factor)


@pytest.mark.parametrize(
    ("level", "threshold", "weights"),
    [
        ("token", "2.0", [0.4, 2, 1.5]),
        ("token", "0.5_2.0", [0, 0, 1.5]),
        ("sequence", "2.0", [0.4, 2, 2]),
        ("sequence", "0.5_5.0", [0, 4.5, 4.5]),
    ],
)
def test_importance_weights_against_the_engine(level, threshold, weights):
    settings = {"rollout_is": level, "rollout_is_threshold": threshold}
    overrides = [f"algorithm.rollout_correction.{key}={value}" for key, value in settings.items()]
    loss, batch = actor_loss(load_config([*overrides, "actor.loss_agg_mode=token-sum"])), group([0, 0])
    batch["advantages"], batch["rollout_log_probs"] = torch.ones(3), -2 - torch.tensor([0.4, 3, 1.5]).log()
    assert isinstance(loss.correction, RolloutCorrection)
    assert (-evaluate(loss, batch, "log_probs", torch.full([3], -2.0))[1]).tolist() == pytest.approx(weights)


def test_temperature_schedules():
    def schedule(kind):
        rollout = load_config([f"rollout.temperature_schedule={kind}", "rollout.final_temperature=0.4"]).rollout
        return [temperature(rollout, step, 4) for step in (1, 2, 3, 4)]

    assert schedule("linear") == pytest.approx([1, 0.8, 0.6, 0.4])
    assert schedule("cosine") == pytest.approx([1, 0.85, 0.55, 0.4])
