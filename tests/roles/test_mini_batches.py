"""The next mini-batch is planned while this one computes, and nothing but the order of that work changes."""

import pytest
import torch

from tests.support import parity


@pytest.fixture
def train(local_pool, model_path):
    """Update a new actor, and return the order of events and the log-probs after it."""

    def train(name, uses_prepare=False, on_step=lambda actor: None, **settings):
        actor, batch, events = (
            parity.build(local_pool, model_path(), name, lr=1.0, **settings),
            parity.ragged_batch(),
            [],
        )
        worker, plan = local_pool._ranks._rank._workers[name], actor.workers.plan
        batch["old_log_probs"] = actor.log_probs(batch) + 0.1
        step, forward_backward = worker.step, worker.forward_backward
        actor.workers.plan = lambda *arguments: events.append("plan") or plan(*arguments)
        worker.forward_backward = lambda parts, loss: events.append(len(parts)) or forward_backward(parts, loss)
        worker.step = lambda lr: events.append("step") or on_step(actor) or step(lr)
        actor.update(batch, parity.grpo_loss(), (lambda _: events.append("prepare") or {}) if uses_prepare else None)
        return list(events), actor.log_probs(batch)

    return train


def test_only_a_prepare_callback_makes_the_plan_wait_for_the_step_before(train):
    settings = {"ppo_mini_batch_size": 3, "ppo_epochs": 2}
    events, log_probs = train("ahead", **settings)
    assert events == ["plan", *[1, "plan", "step"] * 3, 1, "step"]
    events, expected = train("in turn", uses_prepare=True, **settings)
    assert events == ["prepare", "plan", 1, "step"] * 4
    assert torch.equal(log_probs, expected)


def test_a_plan_is_made_again_when_the_budget_has_changed(train):
    events, _ = train("actor", on_step=lambda actor: setattr(actor.runner, "token_budget", 1), ppo_mini_batch_size=3)
    assert events == ["plan", 1, "plan", "step", "plan", 8, "step"]
