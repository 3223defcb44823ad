"""Edge cases of the advantage estimators, the KL controller, importance weights and schedules."""

import math

import pytest
import torch

from tests.support.losses import loss_and_gradient
from verl_like import Batch, load_config
from verl_like.algorithms import (
    KLPenalty,
    PolicyGradient,
    Reduction,
    RolloutCorrection,
    actor_loss,
    advantage_estimator,
    reward_to_go,
    spin_advantages,
    sppo_advantages,
    value_targets,
)
from verl_like.algorithms.returns import compute_token_rewards
from verl_like.algorithms.rollout_correction import STALE_COLUMN
from verl_like.algorithms.schedules import compute_temperature
from verl_like.config.algorithms import GROUP_ESTIMATORS
from verl_like.config.sections.algorithm import KLControlConfig


def make_group(scores, lengths=None, dtype=torch.float):
    batch = Batch.from_token_ids([[0]] * len(scores), [[0] * length for length in lengths or range(1, len(scores) + 1)])
    batch["score"], batch["group"] = torch.tensor(scores, dtype=dtype), torch.zeros(len(scores))
    return batch


def estimator(name):
    return advantage_estimator(load_config([f"algorithm.adv_estimator={name}", "rollout.n=8"]))


@pytest.mark.parametrize("name", [*GROUP_ESTIMATORS, "reinforce_plus_plus", sppo_advantages, spin_advantages])
@pytest.mark.parametrize("dtype", [torch.float, torch.double])
def test_equal_rewards_give_exactly_zero_and_nearly_equal_ones_stay_bounded(name, dtype):
    estimate = estimator(name) if isinstance(name, str) else name
    for size in (3, 7, 8):
        assert not estimate(make_group([0.35] * size, dtype=dtype)).any()
    for odd in (0.35 + 1e-7, 0.36, 1.0):
        assert 0 < estimate(make_group([0.35] * 7 + [odd], dtype=dtype)).abs().max() < 3


@pytest.mark.parametrize("name", GROUP_ESTIMATORS)
def test_an_empty_response_does_not_disturb_its_group(name):
    batch = make_group([1.0, 0.0, 0.25, 0.5], [2, 0, 1, 3])
    assert batch.sum(compute_token_rewards(batch)).tolist() == [1, 0, 0.25, 0.5]
    batch["advantages"] = estimator(name)(batch)
    loss, gradient = loss_and_gradient(
        PolicyGradient(reduction=Reduction("seq-mean-token-mean")), batch, "log_probs", -torch.ones(7)
    )
    assert math.isfinite(loss) and gradient.isfinite().all() and gradient[0] < 0 == gradient[2]


def test_masked_tokens_are_skipped_by_returns_and_get_no_kl_penalty():
    batch = Batch.from_token_ids([[0]], [[0] * 6], [[1, 1, 0, 0, 1, 1]])
    batch["score"], batch["values"] = torch.ones(1), torch.tensor([0.3, 0.1, 9, 9, 0.5, 0.2])
    assert reward_to_go(batch, compute_token_rewards(batch)).tolist() == [1, 1, 0, 0, 1, 1]
    assert reward_to_go(batch, compute_token_rewards(batch), 0.5).tolist() == [0.125, 0.25, 0, 0, 0.5, 1]
    assert value_targets(batch).tolist() == pytest.approx([1, 1, 0, 0, 1, 1])
    batch["old_log_probs"], batch["ref_log_probs"] = torch.zeros(6), -torch.ones(6)
    assert KLPenalty("kl", KLControlConfig(kl_coef=0.5))(batch)[0].tolist() == [-0.5, -0.5, 0, 0, -0.5, -0.5]


@pytest.mark.parametrize(("kind", "kl", "factor"), [("adaptive", 1, 1.1), ("adaptive", 0.09, 0.95), ("fixed", 1, 1)])
def test_the_kl_coefficient_follows_its_target(kind, kl, factor):
    batch, penalty = make_group([0, 0]), KLPenalty("kl", KLControlConfig(kind, kl_coef=2, target_kl=0.1, horizon=4))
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
def test_truncated_and_masked_importance_weights(level, threshold, weights):
    settings = {"rollout_is": level, "rollout_is_threshold": threshold}
    overrides = [f"algorithm.rollout_correction.{key}={value}" for key, value in settings.items()]
    loss, batch = actor_loss(load_config([*overrides, "actor.loss_agg_mode=token-sum"])), make_group([0, 0])
    batch["advantages"], batch["rollout_log_probs"] = torch.ones(3), -2 - torch.tensor([0.4, 3, 1.5]).log()
    assert isinstance(loss.correction, RolloutCorrection)
    assert (-loss_and_gradient(loss, batch, "log_probs", torch.full([3], -2.0))[1]).tolist() == pytest.approx(weights)


def test_staleness_correction_truncates_the_weights_of_stale_tokens_only():
    batch = make_group([0], lengths=[4])
    batch["advantages"] = torch.ones(4)
    batch["rollout_log_probs"] = -40 - torch.tensor([0.4, 3, 1.5, math.exp(-30)]).log()
    batch[STALE_COLUMN] = torch.tensor([True, True, False, True])

    def weights(correction):
        loss = PolicyGradient(reduction=Reduction("token-sum"), correction=correction)
        return (-loss_and_gradient(loss, batch, "log_probs", torch.full([4], -40.0))[1]).tolist()

    assert weights(None) == pytest.approx([0.4, 2, 1, math.exp(-30)], rel=1e-4, abs=0)
    # A loss's own correction replaces it.
    assert weights(RolloutCorrection(high=5.0)) == pytest.approx([0.4, 3, 1.5, math.exp(-20)], rel=1e-4, abs=0)


def test_temperature_schedules():
    def schedule(kind):
        rollout = load_config([f"rollout.temperature_schedule={kind}", "rollout.final_temperature=0.4"]).rollout
        return [compute_temperature(rollout, step, 4) for step in (1, 2, 3, 4)]

    assert schedule("linear") == pytest.approx([1, 0.8, 0.6, 0.4])
    assert schedule("cosine") == pytest.approx([1, 0.85, 0.55, 0.4])
