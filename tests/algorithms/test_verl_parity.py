"""Advantages, losses, KL estimators and their gradients match the outputs of verl 0.9.1."""

import json

import pytest
import torch

from tests.support.losses import loss_and_gradient
from tests.support.reference import VERL_MATHS
from verl_like import Batch, load_config
from verl_like.algorithms import (
    actor_loss,
    advantage_estimator,
    estimate_kl,
    value_loss,
    value_targets,
)


@pytest.fixture(scope="module")
def verl():
    return json.loads(VERL_MATHS.read_text())


def column(table):
    return torch.tensor([value for row in table for value in row] if isinstance(table[0], list) else table)


def verl_batch(verl):
    inputs = verl["inputs"]
    batch = Batch.from_token_ids(
        [[0]] * len(inputs["mask"]), [[0] * len(mask) for mask in inputs["mask"]], inputs["mask"]
    )
    for name, table in inputs.items():
        batch[name] = column(table)
    return batch


def assert_matches(batch, actual, expected, case):
    torch.testing.assert_close(batch.masked(actual), column(expected), atol=1e-5, rtol=0, msg=lambda m: f"{case}: {m}")


def test_advantages_match_verl(verl):
    assert len(verl["advantages"]) >= 11
    for case in verl["advantages"]:
        settings = [f"algorithm.{key}={value}" for key, value in case["params"].items()]
        config = load_config([f"algorithm.adv_estimator={case['name']}", "rollout.n=4", *settings])
        batch = verl_batch(verl)
        assert_matches(batch, advantage_estimator(config)(batch), case["advantages"], case["name"])
        if "returns" in case:
            assert_matches(batch, value_targets(batch, **case["params"]), case["returns"], case["name"])


def test_policy_losses_match_verl(verl):
    assert len(verl["policy_losses"]) >= 8
    for case in verl["policy_losses"]:
        settings = [f"actor_rollout_ref.actor.{key}={value}" for key, value in case["params"].items()]
        config, batch = load_config([f"actor.policy_loss.loss_mode={case['name']}", *settings]), verl_batch(verl)
        loss, gradient = loss_and_gradient(actor_loss(config), batch, "log_probs", batch["log_probs"])
        assert loss == pytest.approx(case["loss"], abs=1e-5), case["name"]
        assert_matches(batch, gradient, case["grad_log_probs"], case["name"])


def test_kl_estimators_match_verl(verl):
    assert len(verl["kl"]) >= 5
    for case in verl["kl"]:
        batch = verl_batch(verl)
        estimate = estimate_kl(batch["log_probs"].requires_grad_(), batch["ref_log_probs"], case["name"])
        assert_matches(batch, estimate, case["per_token"], case["name"])
        assert_matches(
            batch, torch.autograd.grad(estimate.sum(), batch["log_probs"])[0], case["grad_of_sum"], case["name"]
        )


def test_the_value_loss_matches_verl(verl):
    case, batch = verl["value_loss"], verl_batch(verl)
    config = load_config([f"critic.{key}={value}" for key, value in case["params"].items()])
    loss, gradient = loss_and_gradient(value_loss(config), batch, "values", batch["new_values"])
    assert loss == pytest.approx(case["loss"], abs=1e-5)
    assert_matches(batch, gradient, case["grad_new_values"], "value")
