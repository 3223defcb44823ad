"""Losses on supervised data: SFT's cross-entropy, KTO, and a reward model's Bradley-Terry loss."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.algorithms.loss import Loss, Outputs, Terms
from verl_like.algorithms.reduction import SEQUENCE_MEAN, TOKEN_MEAN, Reduction
from verl_like.algorithms.sequence_losses import compute_pair_margin, compute_pair_sum
from verl_like.batch import Batch


@dataclass
class CrossEntropy(Loss):
    """The SFT loss: the negative log-likelihood of the response tokens. It also reports the top-1 token accuracy."""

    reduction: Reduction = TOKEN_MEAN
    name = "nll"
    outputs = ("log_probs", "top_log_probs")
    unit = "token"
    uses_old_log_probs = False

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        is_top_token = outputs["log_probs"] >= outputs["top_log_probs"]
        return Terms(-outputs["log_probs"], token_metrics={"token_accuracy": is_top_token})


@dataclass
class KTO(Loss):
    """KTO's loss on unpaired responses that are labeled desirable or undesirable (Ethayarajh et al., 2024).

    It reads `ref_log_probs`, the label `chosen`, and `kl_baseline` from `compute_kto_baseline`.
    """

    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    name = "kto_loss"
    reduction = SEQUENCE_MEAN
    uses_old_log_probs = False

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        reward = batch.sum(outputs["log_probs"] - batch["ref_log_probs"]) - batch["kl_baseline"]
        margin = torch.where(batch["chosen"], reward, -reward)
        weights = torch.where(batch["chosen"], self.desirable_weight, self.undesirable_weight)
        metrics = {"preference_accuracy": margin > 0, "kl_baseline": batch["kl_baseline"]}
        return Terms(weights * torch.sigmoid(-self.beta * margin), sequence_metrics=metrics)


def compute_kto_baseline(batch: Batch, log_ratios: Callable[[Batch], Tensor]) -> Tensor:
    """Estimate KTO's KL baseline: the mean log-ratio of mismatched responses, at least 0, repeated as `[num_seqs]`.

    `log_ratios` gives a batch's log-ratios to the reference, `[num_tokens]`. A batch of one group has no other
    prompt's response to take, so its baseline is 0.
    """
    if len(batch.rows_by("group")) == 1:
        return torch.zeros_like(batch.lengths, dtype=torch.float)
    mismatched = _mismatch_responses(batch)
    return mismatched.sum(log_ratios(mismatched)).mean().clamp(min=0).repeat(len(batch))


def _mismatch_responses(batch: Batch) -> Batch:
    """Pair each prompt with another group's response, by rotating the responses by the size of the largest group."""
    shift = max(map(len, batch.rows_by("group")))
    mismatched = batch.select_columns([]).select([(row - shift) % len(batch) for row in range(len(batch))])
    mismatched["prompt_ids"] = batch["prompt_ids"]
    return mismatched


@dataclass
class BradleyTerry(Loss):
    """A reward model's Bradley-Terry loss: -log sigmoid(chosen reward - rejected reward - `margin`).

    A row has one action, whose value is the reward. The `margin` column is optional.
    """

    center: float = 0.0  # The coefficient of (chosen reward + rejected reward) squared, which centers rewards on 0.
    name = "rm_loss"
    outputs = ("values",)
    unit = "pair"
    reduction = SEQUENCE_MEAN
    uses_old_log_probs = False

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        reward = batch.sum(outputs["values"])
        margin = compute_pair_margin(reward, batch)
        ranking_loss = -F.logsigmoid(margin - batch.get("margin", 0))
        centering_loss = self.center * compute_pair_sum(reward, batch).square()
        metrics = {"rewards_margins": margin, "preference_accuracy": margin > 0, "reward": reward}
        return Terms(ranking_loss + centering_loss, sequence_metrics=metrics)
