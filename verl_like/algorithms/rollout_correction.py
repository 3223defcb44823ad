"""The engine that samples and the trainer that learns never agree exactly: measure the gap, and weigh against it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from verl_like.algorithms.kl import kl_estimate
from verl_like.algorithms.loss import Loss, Outputs, Terms
from verl_like.algorithms.reduction import SEQUENCE_MEAN, TOKEN_MEAN
from verl_like.batch import Batch

_MEAN_WEIGHT = "mean_importance_weight"


@dataclass(frozen=True)
class RolloutCorrection:
    """Importance weights p_trainer / p_engine: truncated at `high`, or with `low`, zeroed outside [low, high]."""

    level: str = "token"  # or "sequence": the product over its tokens
    high: float = 2.0
    low: float | None = None
    normalized: bool = False  # To a mean of 1.
    of_current: bool = False  # p_trainer is that of the weights as they are now, not as the step began.

    def __call__(self, terms: Terms, outputs: Outputs, batch: Batch) -> Terms:
        trainer = outputs["log_probs"].detach() if self.of_current else batch["old_log_probs"]
        weights, is_clipped = self.weights(trainer, batch)
        metrics = {**terms.token_metrics, "rollout_is_mean": weights, "rollout_is_clipfrac": is_clipped}
        if self.normalized:
            weights = weights / batch[_MEAN_WEIGHT]
        return Terms(batch.spread(terms.loss) * weights, metrics, terms.sequence_metrics)

    def weights(self, trainer: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Per token, and whether a bound changed it."""
        log_ratio = trainer - batch["rollout_log_probs"]
        if self.level == "sequence":
            log_ratio = batch.spread(batch.sum(log_ratio))
        ratio = log_ratio.clamp(-20, 20).exp()
        if self.low is None:
            weights = ratio.clamp(max=self.high)
        else:
            weights = torch.where((ratio >= self.low) & (ratio <= self.high), ratio, 0)
        return weights, weights != ratio


def note_mean_weight(loss: Loss, batch: Batch, log_probs: Callable[[Batch], Tensor], of_current: bool) -> None:
    """A normalised weight's divisor must be known before the batch is split, which costs a forward pass."""
    for _, part in loss.parts():
        correction: RolloutCorrection | None = getattr(part, "correction", None)
        if correction and correction.normalized and correction.of_current == of_current:
            if not of_current and "old_log_probs" not in batch:
                batch["old_log_probs"] = log_probs(batch)
            weights, _ = correction.weights(log_probs(batch) if of_current else batch["old_log_probs"], batch)
            mean = (weights * (TOKEN_MEAN if correction.level == "token" else SEQUENCE_MEAN).weights(batch)).sum()
            batch[_MEAN_WEIGHT] = torch.full_like(weights, mean.item() or 1.0)


def mismatch_metrics(trainer: Tensor, engine: Tensor) -> dict[str, float]:
    """From the two sides' log-probs of the same actions."""
    gap = (trainer.exp() - engine.exp()).abs()
    return {
        "training/rollout_probs_diff_mean": gap.mean().item(),
        "training/rollout_probs_diff_max": gap.max().item(),
        "rollout_corr/kl": kl_estimate(engine, trainer, "k1").mean().item(),
        "rollout_corr/k3_kl": kl_estimate(engine, trainer, "k3").mean().item(),
    }
