"""Rejection sampling matches its formulas, in what it drops and in the gradient of an update."""

import math

import pytest
import torch

from tests.support import oracle, parity
from tests.support.matrices import only
from verl_like import ConfigError, load_config
from verl_like.algorithms import actor_loss
from verl_like.algorithms.rejection import Rejection, reject_before_update
from verl_like.config.sections.algorithm import REJECTION_MODES, RejectionRule

ESTIMATORS = {"k1": lambda r: -math.log(r), "k2": lambda r: math.log(r) ** 2 / 2, "k3": lambda r: r - 1 - math.log(r)}
LEVELS = {"seq_sum": sum, "seq_mean": lambda values: sum(values) / len(values), "seq_max": max}


def configure(settings):
    prefix = "algorithm.rollout_correction."
    return load_config([each if "actor." in each else prefix + each for each in settings.split()])


def keeps(mode, bounds, ratios):
    """Whether each token of a sequence is kept, given its ratio of the trainer's probability to the engine's."""
    level, estimator = mode[:-3], mode[-2:]
    values = list(map(ESTIMATORS[estimator], ratios))
    if level != "token" and values:
        values = [LEVELS[level](values)] * len(values)
    if estimator == "k1":
        return [bounds[0] <= math.exp(value) <= bounds[1] for value in values]
    return [value <= bounds[0] for value in values]


@pytest.mark.parametrize("mode", REJECTION_MODES)
def test_each_mode_drops_what_its_formula_does(mode):
    batch = parity.ragged_batch()
    batch["rollout_log_probs"] = batch["ref_log_probs"]
    log_ratio = 0.4 * torch.randn(batch.token_count, generator=torch.Generator().manual_seed(1))
    batch["old_log_probs"] = batch["rollout_log_probs"] + log_ratio.masked_fill(~batch.mask, 9)
    bounds = (0.7, 1.1) if mode.endswith("k1") else (0.2 if "sum" in mode or "max" in mode else 0.07,)
    loss = actor_loss(configure(f"rollout_rs={mode} rollout_rs_threshold={'_'.join(map(str, bounds))}"))
    kept, metrics = reject_before_update(loss, batch, log_probs=None)

    rows = zip(batch.split(log_ratio.exp()), batch.split(batch.mask), strict=True)
    expected = [keeps(mode, bounds, ratios[mask].tolist()) for ratios, mask in rows if mask.any()]
    flat = [flag for flags in expected for flag in flags]
    assert kept.mask[batch.mask].tolist() == flat and not kept.mask[~batch.mask].any() and len(set(flat)) == 2
    for name in ("rollout_corr/rollout_rs", f"rollout_corr/rollout_rs_{mode}"):
        assert metrics[f"{name}_masked_fraction"] == pytest.approx(1 - sum(flat) / len(flat))
        assert metrics[f"{name}_seq_masked_fraction"] == pytest.approx(1 - sum(map(all, expected)) / len(expected))


CASES = [
    ("token-mean", "token", False),
    ("seq-mean-token-mean", "sequence", False),
    ("token-mean", None, True),
    ("seq-mean-token-mean", None, True),
]


@pytest.mark.parametrize(("aggregation", "importance", "bypass"), only(CASES[1:2], CASES))
def test_the_gradient_matches_the_formula(local_pool, model_path, tmp_path, aggregation, importance, bypass):
    model, batch = oracle.load(path := model_path("llama")), parity.ragged_batch()
    noise = torch.Generator()
    rollout_log_probs, policy_terms, kl_terms = [], [], []
    for row in (batch.select([index]) for index in range(len(batch))):
        new = oracle.log_probs(model, row["prompt_ids"][0], row["response_ids"].tolist(), parity.TEMPERATURE)
        rollout_log_probs.append(new.detach() + 0.4 * torch.randn(len(new), generator=noise))
        ratio, advantage = (new - rollout_log_probs[-1]).exp()[row.mask], row["advantages"]
        by_rule = keeps("token_k1", (0.5, 1.5), ratio.tolist()), keeps("seq_mean_k3", (0.11,), ratio.tolist())
        keep = torch.tensor(by_rule, dtype=torch.bool).all(0)
        kl = (new - row["ref_log_probs"])[row.mask] ** 2 / 2
        if bypass:  # Rejected tokens stay in the KL loss, and in every denominator but a sequence's own.
            clipped = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            terms = -(clipped.clamp(min=3 * advantage) if advantage < 0 else clipped) * keep
            policy_terms.append(terms if aggregation == "token-mean" else terms * len(keep) / keep.sum().clamp(min=1))
            kl_terms.append(kl)
        else:
            weight = (ratio.prod() if importance == "sequence" else ratio).detach().clamp(max=2)
            policy_terms.append((-weight * advantage * new[row.mask])[keep])
            kl_terms.append(kl[keep])
    loss = oracle.aggregate(policy_terms, aggregation) + 0.1 * oracle.aggregate(kl_terms, aggregation)
    expected = oracle.gradient(model, loss)

    batch["rollout_log_probs"] = torch.cat(rollout_log_probs)
    config = configure(
        f"rollout_rs='token_k1,seq_mean_k3' rollout_rs_threshold='0.5_1.5,0.11' rollout_is={importance or 'null'} "
        f"bypass_mode={bypass} actor.loss_agg_mode={aggregation} "
        "actor.use_kl_loss=true actor.kl_loss_coef=0.1 actor.kl_loss_type=k2"
    )
    actor = parity.build(local_pool, path, ppo_max_token_len_per_gpu=30)
    for budget in (30, 10_000):
        actor.runner.token_budget = budget
        parity.assert_gradient(expected, actor, batch, actor_loss(config), tmp_path)
        assert actor.runner.token_budget == budget


def test_an_update_that_rejects_everything_has_no_gradient(local_pool, model_path):
    batch = parity.ragged_batch()
    batch["rollout_log_probs"], mask = torch.zeros(batch.token_count), batch.mask.clone()
    loss = actor_loss(configure("rollout_rs=token_k2 rollout_rs_threshold=1e-9"))
    metrics = parity.build(local_pool, model_path()).update(batch, loss)
    assert metrics["grad_norm"] == metrics["pg_loss"] == 0 and torch.equal(batch.mask, mask)


@pytest.mark.parametrize(
    ("threshold", "low", "high"), [("2", 0.5, 2.0), ("0.5_2", 0.5, 2.0), ("0.999_1.001", 0.999, 1.001)]
)
def test_the_spellings_of_a_range(threshold, low, high):
    loss = actor_loss(configure(f"rollout_rs=seq_mean_k1 rollout_rs_threshold={threshold}"))
    assert loss.rejection == Rejection((RejectionRule("seq_mean_k1", high, low),))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("rollout_rs=token rollout_rs_threshold=2", "rollout_rs=token is not one of token_k1"),
        ("rollout_rs=token_k1", "needs algorithm.rollout_correction.rollout_rs_threshold"),
        ("rollout_rs=token_k1 rollout_rs_threshold='2,3'", "one bound for all its rules or one for each"),
        ("rollout_rs=token_k1 rollout_rs_threshold=0.5", "a range of positive ratios"),
        ("rollout_rs=token_k3 rollout_rs_threshold=0.5_2.0", "one positive number"),
    ],
)
def test_bad_rules_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        configure(settings)
