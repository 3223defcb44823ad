"""Losses on given answers."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.algorithms.loss import Loss, Outputs, Terms
from verl_like.algorithms.reduction import SEQUENCE_MEAN, TOKEN_MEAN, Reduction
from verl_like.algorithms.sequence_losses import pair_margin, pair_sum
from verl_like.batch import Batch


@dataclass
class CrossEntropy(Loss):
    reduction: Reduction = TOKEN_MEAN
    name = "nll"
    outputs = ("log_probs", "top_log_probs")
    unit = "token"
    uses_old_log_probs = False

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        return Terms(-outputs["log_probs"], {"token_accuracy": outputs["log_probs"] >= outputs["top_log_probs"]})


@dataclass
class KTO(Loss):
    """Ethayarajh et al., 2024. Reads `ref_log_probs`, `chosen` for the label, and `kl_baseline`."""

    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    name = "kto_loss"
    reduction = SEQUENCE_MEAN
    uses_old_log_probs = False

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        gain = batch.sum(outputs["log_probs"] - batch["ref_log_probs"]) - batch["kl_baseline"]
        signed = torch.where(batch["chosen"], gain, -gain)
        weights = torch.where(batch["chosen"], self.desirable_weight, self.undesirable_weight)
        metrics = {"preference_accuracy": signed > 0, "kl_baseline": batch["kl_baseline"]}
        return Terms(weights * torch.sigmoid(-self.beta * signed), {}, metrics)


def mismatched(batch: Batch) -> Batch:
    """Each prompt with the answer of the row before its group. KTO's baseline is the mean log-ratio of these."""
    shift = max(map(len, batch.rows_by("group")))
    others = batch.only([]).select([(row - shift) % len(batch) for row in range(len(batch))])
    others["prompt_ids"] = batch["prompt_ids"]
    return others


def kto_baseline(batch: Batch, log_ratios: Callable[[Batch], Tensor]) -> Tensor:
    """Per sequence: KTO's estimate of the KL. It is 0 for a lone row, which has no other's answer to take."""
    if len(batch.rows_by("group")) == 1:
        return torch.zeros_like(batch.lengths, dtype=torch.float)
    others = mismatched(batch)
    return others.sum(log_ratios(others)).mean().clamp(min=0).repeat(len(batch))


@dataclass
class BradleyTerry(Loss):
    """-log sigmoid(chosen - rejected - `margin`), where a reward is the value at a row's one action."""

    center: float = 0.0
    name = "rm_loss"
    outputs = ("values",)
    unit = "pair"
    reduction = SEQUENCE_MEAN
    uses_old_log_probs = False

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        reward = batch.sum(outputs["values"])
        margin = pair_margin(reward, batch)
        loss = -F.logsigmoid(margin - batch.get("margin", 0)) + self.center * pair_sum(reward, batch).square()
        return Terms(loss, {}, {"rewards_margins": margin, "preference_accuracy": margin > 0, "reward": reward})
