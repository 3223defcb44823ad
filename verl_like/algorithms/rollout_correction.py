"""Off-policy correction by truncated importance sampling (TIS), and metrics of the training-inference mismatch.

Tokens are off-policy for two reasons. The rollout engine and the trainer never compute exactly the same probabilities,
which `algorithm.rollout_correction` corrects for. And in asynchronous RL, older weights sampled some of the tokens,
which `STALENESS_CORRECTION` corrects for by default.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from verl_like.algorithms.kl import estimate_kl
from verl_like.algorithms.reduction import SEQUENCE_MEAN, TOKEN_MEAN
from verl_like.batch import Batch

if TYPE_CHECKING:
    from verl_like.algorithms.loss import Loss, Outputs, Terms

STALE_COLUMN = "is_stale"
"""The boolean column, `[num_tokens]`, that marks the tokens sampled by weights older than the trainer's."""
SAMPLED_MASK_COLUMN = "sampled_mask"
"""The response mask, `[num_tokens]`, as it was before rejection sampling took tokens out of it."""
_MEAN_WEIGHT_COLUMN = "mean_importance_weight"


@dataclass(frozen=True, kw_only=True)
class RolloutCorrection:
    """Truncated importance sampling: it multiplies a loss's terms by the constant weights p_trainer / p_rollout.

    A weight is truncated at `high`. If `low` is set, a weight outside [low, high] is set to 0 instead, which is masked
    importance sampling.
    """

    level: str = "token"  # Or "sequence", for one weight per response: the product of its tokens' ratios.
    high: float = 2.0
    low: float | None = None
    batch_normalize: bool = False  # Divide by the mean weight, which `add_mean_importance_weight` must have stored.
    use_current_policy: bool = False  # Take p_trainer from the current weights (bypass mode), not `old_log_probs`.
    stale_only: bool = False  # Give weight 1 to fresh tokens, and to sequences that the loss has corrected itself.
    max_log_ratio: float = 20.0  # The log-ratio is clamped to plus or minus this.

    def __call__(self, terms: "Terms", outputs: "Outputs", batch: Batch) -> "Terms":
        """Return the terms, per token, times their importance weights, and with metrics of those weights."""
        log_probs = outputs["log_probs"].detach() if self.use_current_policy else batch["old_log_probs"]
        weights, is_clipped = self.compute_weights(log_probs, batch)
        if self.stale_only:
            needs_weight = batch[STALE_COLUMN]
            if terms.is_corrected is not None:
                needs_weight = needs_weight & ~batch.spread(terms.is_corrected)
            weights = torch.where(needs_weight, weights, 1)
            metrics = {"stale_weight": weights}
        else:
            metrics = {"rollout_is_mean": weights, "rollout_is_clipfrac": is_clipped}
        if self.batch_normalize:
            weights = weights / batch[_MEAN_WEIGHT_COLUMN]
        loss = batch.spread(terms.loss) * weights
        return replace(terms, loss=loss, token_metrics={**terms.token_metrics, **metrics}, is_corrected=None)

    def compute_weights(self, trainer_log_probs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Compute the importance weights, and a mask of those that a bound changed. All are `[num_tokens]`."""
        log_ratio = trainer_log_probs - batch["rollout_log_probs"]
        if self.level == "sequence":  # A rejected token is still part of the sequence that was sampled.
            log_ratio = torch.where(batch.get(SAMPLED_MASK_COLUMN, batch.mask), log_ratio, 0)
            log_ratio = batch.spread(log_ratio.new_zeros(len(batch)).index_add(0, batch.token_to_sequence, log_ratio))
        ratio = log_ratio.clamp(-self.max_log_ratio, self.max_log_ratio).exp()
        if self.low is None:
            weights = ratio.clamp(max=self.high)
        else:
            weights = torch.where((ratio >= self.low) & (ratio <= self.high), ratio, 0)
        return weights, weights != ratio


STALENESS_CORRECTION = RolloutCorrection(level="token", high=2.0, stale_only=True, max_log_ratio=math.inf)
"""The off-policy correction of asynchronous RL, for every loss that is `on_policy`.

With it, PPO's clip stays centered on the weights that the step began with, and not on the older ones that sampled.
"""


def add_mean_importance_weight(
    loss: "Loss", batch: Batch, log_probs: Callable[[Batch], Tensor], use_current_policy: bool
) -> None:
    """Store the batch's mean importance weight as a column, if a correction of `loss` divides by it.

    The mean must be known before the batch is split, which costs a forward pass through `log_probs`. Only corrections
    with this value of `use_current_policy` are served: the old policy's mean holds for a whole step, while the current
    policy's changes with each mini-batch.
    """
    for _, part in loss.parts():
        correction = part.correction
        if not correction or not correction.batch_normalize or correction.use_current_policy != use_current_policy:
            continue
        if not use_current_policy and "old_log_probs" not in batch:
            batch["old_log_probs"] = log_probs(batch)
        trainer_log_probs = log_probs(batch) if use_current_policy else batch["old_log_probs"]
        weights, _ = correction.compute_weights(trainer_log_probs, batch)
        reduction = TOKEN_MEAN if correction.level == "token" else SEQUENCE_MEAN
        mean = (weights * reduction.compute_weights(batch)).sum()
        batch[_MEAN_WEIGHT_COLUMN] = torch.full_like(weights, mean.item() or 1.0)


def compute_mismatch_metrics(trainer_log_probs: Tensor, rollout_log_probs: Tensor) -> dict[str, float]:
    """Measure the gap between the trainer's and the rollout engine's log-probs of the same actions, `[num_actions]`."""
    probs_diff = trainer_log_probs.exp().sub_(rollout_log_probs.exp()).abs_()
    return {
        "training/rollout_probs_diff_mean": probs_diff.mean().item(),
        "training/rollout_probs_diff_max": probs_diff.max().item(),
        "rollout_corr/kl": estimate_kl(rollout_log_probs, trainer_log_probs, "k1").mean().item(),
        "rollout_corr/k3_kl": estimate_kl(rollout_log_probs, trainer_log_probs, "k3").mean().item(),
    }
