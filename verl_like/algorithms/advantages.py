"""Advantage estimators: from a batch with `score` and `group` to one advantage per token."""

import torch
from torch import Tensor

from verl_like.algorithms.returns import (
    by_group,
    centered,
    estimator,
    following,
    reward_to_go,
    rewards,
    step_rewards,
    whiten,
)
from verl_like.batch import Batch

EPSILON = 1e-6


@estimator
def group_normalized(batch: Batch, by_std: bool = True) -> Tensor:
    """GRPO: the reward less its group's mean, over the group's deviation. Dr. GRPO leaves out the division."""

    def normalize(group: Tensor) -> Tensor:
        return centered(group) / (group.std() + EPSILON if by_std else 1)

    return by_group(batch, normalize, rewards(batch))


@estimator
def pass_at_k(batch: Batch, by_std: bool = True) -> Tensor:
    """Only a group's best sample is reinforced, by its lead over the second best."""

    def lead(group: Tensor) -> Tensor:
        second = group.topk(2).values[1]
        return (group - second).clamp(min=0) / (group.std() + EPSILON if by_std else 1)

    return by_group(batch, lead, rewards(batch))


def less_the_others(group: Tensor) -> Tensor:
    """Each value less the mean of the rest."""
    return centered(group) * len(group) / (len(group) - 1)


@estimator
def leave_one_out(batch: Batch) -> Tensor:
    """RLOO: the reward less the mean of the group's other samples."""
    return by_group(batch, less_the_others, rewards(batch))


@estimator
def length_weighted(batch: Batch) -> Tensor:
    """OPO: the reward less its group's mean, weighted by response length."""
    return by_group(batch, centered, rewards(batch), batch.action_counts)


@estimator
def gpg(batch: Batch) -> Tensor:
    """The reward less its group's mean, scaled up by the share of samples that earned nothing."""
    reward = rewards(batch)
    return by_group(batch, centered, reward) * len(batch) / reward.count_nonzero().clamp(min=1)


@estimator
def reinforce_pp(batch: Batch, gamma: float = 1.0) -> Tensor:
    """REINFORCE++: the discounted return, whitened over the batch."""
    return whiten(batch, reward_to_go(batch, step_rewards(batch), gamma))


@estimator
def reinforce_pp_baseline(batch: Batch) -> Tensor:
    """The reward less its group's mean, whitened over the batch."""
    return whiten(batch, by_group(batch, centered, rewards(batch)))


@estimator
def remax(batch: Batch) -> Tensor:
    """The return less `greedy_score`, the score of the greedy answer to the same prompt; 0 if it has none."""
    advantages = reward_to_go(batch, step_rewards(batch)) - batch.spread(batch["greedy_score"])
    return torch.where(batch.spread(batch["greedy_scored"]), advantages, 0) if "greedy_scored" in batch else advantages


@estimator
def gae(batch: Batch, gamma: float = 1.0, lam: float = 1.0) -> Tensor:
    """The generalised advantage over the critic's `values`, whitened over the batch."""
    return whiten(batch, _discounted_errors(batch, gamma, lam))


def value_targets(batch: Batch, gamma: float = 1.0, lam: float = 1.0) -> Tensor:
    """What the critic learns: the lambda-return. A sample with no score keeps its values."""
    return batch.masked(estimator(_discounted_errors)(batch, gamma, lam) + batch["values"]).float()


def _discounted_errors(batch: Batch, gamma: float, lam: float) -> Tensor:
    values = batch["values"].double()
    return reward_to_go(batch, step_rewards(batch) + gamma * following(batch, values) - values, gamma * lam)


@estimator
def soft_centered(batch: Batch, eta: float = 1.0) -> Tensor:
    """SPPO: the reward less the batch's soft mean, log(mean(exp(eta r))) / eta."""
    below_best = rewards(batch) - rewards(batch).max()
    return below_best - (eta * below_best).exp().mean().log() / eta


@estimator
def best_and_worst(batch: Batch) -> Tensor:
    """+1 for each group's first best sample and -1 for its first worst. A tie holds no preference, and gets 0."""

    def mark(group: Tensor) -> Tensor:
        place = torch.arange(len(group), device=group.device)
        return (place == group.argmax()).double() - (place == group.argmin()).double()

    return by_group(batch, mark, rewards(batch))


@estimator
def process_and_outcome(batch: Batch, process_coef: float, outcome_coef: float) -> Tensor:
    """PRIME: leave-one-out returns of `process_rewards` and of the outcome, each against its own baseline."""
    process = batch.masked(batch["process_rewards"].double())
    process = process / (reward_to_go(batch, process).abs().max() + EPSILON)
    others = batch.mean(process) - by_group(batch, less_the_others, batch.mean(process))
    process_returns = reward_to_go(batch, process - batch.spread(others))
    outcome_returns = batch.spread(by_group(batch, less_the_others, rewards(batch)))
    return whiten(batch, process_coef * process_returns + outcome_coef * outcome_returns)
