"""Rejection sampling: dropping the tokens or sequences whose importance ratio to the rollout engine is too far from 1.

With r = p_trainer / p_rollout, a rule bounds one of three estimators of their KL divergence: k1 = -log r,
k2 = (log r)^2 / 2 or k3 = r - 1 - log r. It does so for each token, or for a sequence's sum, mean or maximum.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from verl_like.algorithms.reduction import SEQUENCE_MEAN, Reduction
from verl_like.algorithms.rollout_correction import SAMPLED_MASK_COLUMN
from verl_like.batch import Batch
from verl_like.config.sections.algorithm import RejectionRule

if TYPE_CHECKING:
    from verl_like.algorithms.loss import Loss, Outputs, Terms

_MAX_LOG_RATIO = 20.0
_ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": torch.neg,
    "k2": lambda log_ratio: log_ratio.square() / 2,
    "k3": lambda log_ratio: log_ratio.expm1() - log_ratio,
}


@dataclass(frozen=True)
class Rejection:
    """Keeps only the actions that pass every rule.

    By default p_trainer is the old policy, and `reject_before_update` takes the others out of the response mask.
    """

    rules: tuple[RejectionRule, ...]
    use_current_policy: bool = False  # Bypass mode. `mask_terms` then applies, and to this loss alone.

    def find_rejected(self, trainer_log_probs: Tensor, batch: Batch) -> Tensor:
        """Mark the actions, `[num_tokens]`, that break a rule."""
        broken = [_is_out_of_bounds(rule, _compute_statistic(rule, trainer_log_probs, batch)) for rule in self.rules]
        return torch.stack(broken).any(0) & batch.mask

    def mask_terms(self, terms: "Terms", outputs: "Outputs", batch: Batch, reduction: Reduction) -> "Terms":
        """Zero the terms that the current policy rejects. Only a mean within a sequence gets a new denominator."""
        is_rejected = self.find_rejected(outputs["log_probs"].detach(), batch)
        num_rejected = batch.sum(is_rejected.float())
        loss = torch.where(is_rejected, 0, batch.spread(terms.loss))
        if reduction.mode == SEQUENCE_MEAN.mode:
            loss = loss * batch.spread(batch.action_counts / (batch.action_counts - num_rejected).clamp(min=1))
        return replace(
            terms,
            loss=loss,
            token_metrics={**terms.token_metrics, "rollout_rs_masked_fraction": is_rejected},
            sequence_metrics={**terms.sequence_metrics, "rollout_rs_seq_masked_fraction": num_rejected > 0},
        )

    def compute_metrics(self, trainer_log_probs: Tensor, batch: Batch) -> dict[str, float]:
        """Report how much is rejected, by all rules and by each, and the range of each rule's statistic."""
        if not batch.mask.any():
            return {}
        metrics = _compute_fractions("rollout_rs", self.find_rejected(trainer_log_probs, batch), batch)
        for rule in self.rules:
            statistic, name = _compute_statistic(rule, trainer_log_probs, batch), f"rollout_rs_{rule.mode}"
            metrics |= _compute_fractions(name, _is_out_of_bounds(rule, statistic), batch)
            values = statistic[batch.mask]
            metrics |= {f"{name}_mean": values.mean(), f"{name}_max": values.max(), f"{name}_min": values.min()}
        return {f"rollout_corr/{name}": value.item() for name, value in metrics.items()}


def reject_before_update(
    loss: "Loss", batch: Batch, log_probs: Callable[[Batch], Tensor]
) -> tuple[Batch, dict[str, float]]:
    """Return a shallow copy of the batch whose response mask lacks what the old policy rejects, and metrics of that.

    Rejected tokens leave the denominators too, so they must be known before the batch is split. That costs a forward
    pass through `log_probs`, unless the batch has `old_log_probs`.
    """
    rejections = [part.rejection for _, part in loss.parts() if part.rejection]
    rejection = Rejection(tuple(rule for each in rejections if not each.use_current_policy for rule in each.rules))
    if not rejection.rules:
        return batch, {}
    old_log_probs = batch["old_log_probs"] if "old_log_probs" in batch else log_probs(batch)
    columns = {name: batch[name] for name in batch.names} | {
        "response_mask": batch.mask & ~rejection.find_rejected(old_log_probs, batch),
        SAMPLED_MASK_COLUMN: batch.mask,
        "old_log_probs": old_log_probs,
    }
    return Batch(columns), rejection.compute_metrics(old_log_probs, batch)


def _compute_statistic(rule: RejectionRule, trainer_log_probs: Tensor, batch: Batch) -> Tensor:
    """Compute what a rule bounds, `[num_tokens]`. A sequence's value is repeated for each of its tokens."""
    level, _, estimator = rule.mode.rpartition("_")
    log_ratio = (trainer_log_probs - batch["rollout_log_probs"]).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    values = batch.masked(_ESTIMATORS[estimator](log_ratio))
    if level == "token":
        return values
    if level == "seq_max":  # Of k2 or k3, which are never below the 0 of a masked token.
        return batch.spread(values.new_zeros(len(batch)).scatter_reduce(0, batch.token_to_sequence, values, "amax"))
    return batch.spread(batch.sum(values) if level == "seq_sum" else batch.mean(values))


def _is_out_of_bounds(rule: RejectionRule, statistic: Tensor) -> Tensor:
    if rule.low is None:
        return ~(statistic <= rule.high)
    return ~((statistic >= math.log(rule.low)) & (statistic <= math.log(rule.high)))


def _compute_fractions(name: str, is_rejected: Tensor, batch: Batch) -> dict[str, Tensor]:
    counts = batch.sum(is_rejected.long())
    return {
        f"{name}_masked_fraction": counts.sum() / batch.mask.sum(),
        f"{name}_seq_masked_fraction": counts.count_nonzero() / batch.action_counts.count_nonzero(),
    }
