"""Advantage estimators. Each maps a batch with `score` and `group` columns to float32 advantages, `[num_tokens]`.

A group is the set of responses to one prompt. Masked tokens and unscored responses get an advantage of 0.
docs/algorithms.md has every formula.
"""

import torch
from torch import Tensor

from verl_like.algorithms.returns import (
    apply_per_group,
    compute_token_rewards,
    estimator,
    reward_to_go,
    rewards,
    shift_to_next_action,
    subtract_mean,
    whiten,
)
from verl_like.batch import Batch

EPSILON = 1e-6


@estimator
def group_normalized(batch: Batch, by_std: bool = True) -> Tensor:
    """Compute GRPO's advantage (arXiv:2402.03300): the reward minus the group mean, over the group's std.

    `by_std=False` leaves out the division, as Dr. GRPO does (arXiv:2503.20783).
    """

    def normalize(group: Tensor) -> Tensor:
        return subtract_mean(group) / (group.std() + EPSILON if by_std else 1)

    return apply_per_group(batch, normalize, rewards(batch))


@estimator
def grpo_passk_advantages(batch: Batch, by_std: bool = True) -> Tensor:
    """Compute the pass@k advantage (arXiv:2503.19595).

    Only the best response of a group is reinforced, by its margin over the second best.
    """

    def margin_over_second(group: Tensor) -> Tensor:
        second_best = group.topk(2).values[1]
        return (group - second_best).clamp(min=0) / (group.std() + EPSILON if by_std else 1)

    return apply_per_group(batch, margin_over_second, rewards(batch))


@estimator
def leave_one_out(batch: Batch) -> Tensor:
    """Compute RLOO's advantage (arXiv:2402.14740): the reward minus the mean of the group's other responses."""
    return apply_per_group(batch, _subtract_leave_one_out_mean, rewards(batch))


def _subtract_leave_one_out_mean(group: Tensor) -> Tensor:
    return subtract_mean(group) * len(group) / (len(group) - 1)


@estimator
def opo_advantages(batch: Batch) -> Tensor:
    """Compute OPO's advantage (arXiv:2505.23585): the reward minus the group's mean weighted by response length."""
    return apply_per_group(batch, subtract_mean, rewards(batch), batch.action_counts)


@estimator
def gpg(batch: Batch) -> Tensor:
    """Compute GPG's advantage (arXiv:2504.02546).

    It is the reward minus the group mean, divided by the fraction of the batch's responses whose reward is not 0.
    """
    reward = rewards(batch)
    return apply_per_group(batch, subtract_mean, reward) * len(batch) / reward.count_nonzero().clamp(min=1)


@estimator
def reinforce_pp(batch: Batch, gamma: float = 1.0) -> Tensor:
    """Compute REINFORCE++'s advantage (arXiv:2501.03262): the discounted return, whitened over the batch."""
    return whiten(batch, reward_to_go(batch, compute_token_rewards(batch), gamma))


@estimator
def reinforce_pp_baseline(batch: Batch) -> Tensor:
    """Compute REINFORCE++-baseline's advantage (arXiv:2501.03262): the reward minus the group mean, whitened."""
    return whiten(batch, apply_per_group(batch, subtract_mean, rewards(batch)))


@estimator
def remax(batch: Batch) -> Tensor:
    """Compute ReMax's advantage (arXiv:2310.10505): the return minus `greedy_score`.

    That column holds the score of the greedy response to the same prompt. Where it is unscored, the advantage is 0.
    """
    advantages = reward_to_go(batch, compute_token_rewards(batch)) - batch.spread(batch["greedy_score"])
    if "greedy_scored" not in batch:
        return advantages
    return torch.where(batch.spread(batch["greedy_scored"]), advantages, 0)


@estimator
def gae(batch: Batch, gamma: float = 1.0, lam: float = 1.0) -> Tensor:
    """Compute GAE, generalized advantage estimation (arXiv:1506.02438), from the critic's `values`, and whiten it."""
    return whiten(batch, _unwhitened_gae(batch, gamma, lam))


def value_targets(batch: Batch, gamma: float = 1.0, lam: float = 1.0) -> Tensor:
    """Compute the critic's regression targets, `[num_tokens]`: the lambda-returns, which are GAE plus `values`.

    An unscored response has its current values as its targets.
    """
    advantages = estimator(_unwhitened_gae)(batch, gamma, lam)
    return batch.masked(advantages + batch["values"]).float()


def _unwhitened_gae(batch: Batch, gamma: float, lam: float) -> Tensor:
    values = batch["values"].double()
    td_errors = compute_token_rewards(batch) + gamma * shift_to_next_action(batch, values) - values
    return reward_to_go(batch, td_errors, gamma * lam)


@estimator
def sppo_advantages(batch: Batch, eta: float = 1.0) -> Tensor:
    """Compute SPPO's advantage (arXiv:2405.00675): the reward minus the batch's log(mean(exp(eta r))) / eta."""
    shifted = rewards(batch) - rewards(batch).max()  # Keeps exp from overflowing.
    return shifted - (eta * shifted).exp().mean().log() / eta


@estimator
def spin_advantages(batch: Batch) -> Tensor:
    """Mark the preference pairs of online SPIN (arXiv:2401.01335): +1 for a group's best response, -1 for its worst.

    Among equal scores the first is taken. A group whose scores are all equal holds no preference, and gets 0.
    """

    def mark_best_and_worst(group: Tensor) -> Tensor:
        index = torch.arange(len(group), device=group.device)
        return (index == group.argmax()).double() - (index == group.argmin()).double()

    return apply_per_group(batch, mark_best_and_worst, rewards(batch))


@estimator
def prime_advantages(batch: Batch, process_coef: float, outcome_coef: float) -> Tensor:
    """Compute PRIME's advantage (arXiv:2502.01456) from `process_rewards`, `[num_tokens]`, and the outcome reward.

    Each of the two gets a leave-one-out baseline of its own. Their weighted sum is whitened over the batch.
    """
    process = batch.masked(batch["process_rewards"].double())
    process = process / (reward_to_go(batch, process).abs().max() + EPSILON)
    mean_process = batch.mean(process)
    process_baseline = mean_process - apply_per_group(batch, _subtract_leave_one_out_mean, mean_process)
    process_returns = reward_to_go(batch, process - batch.spread(process_baseline))
    outcome_returns = batch.spread(apply_per_group(batch, _subtract_leave_one_out_mean, rewards(batch)))
    return whiten(batch, process_coef * process_returns + outcome_coef * outcome_returns)
