"""Losses on the log-ratio of a whole response."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.algorithms.loss import Loss, Outputs, Terms
from verl_like.algorithms.reduction import SEQUENCE_MEAN
from verl_like.batch import Batch


def pair_sum(values: Tensor, batch: Batch) -> Tensor:
    """Both rows of a pair get its sum, so a mean over rows is a mean over pairs."""
    _, pair = batch["pair"].unique(return_inverse=True)
    return torch.zeros_like(values).index_add(0, pair, values)[pair]


def pair_margin(values: Tensor, batch: Batch) -> Tensor:
    return pair_sum(torch.where(batch["chosen"], values, -values), batch)


@dataclass
class DPO(Loss):
    """-log sigmoid(beta (chosen - rejected)), in log-ratios to `ref_log_probs`. Reads `pair` and `chosen`.

    `sigmoid` mixes in the swapped pair's loss by `label_smoothing`, and `robust` takes it out (Chowdhury et al., 2024).
    `ipo` regresses the margin of the mean log-ratios on 1 / (2 beta).
    """

    beta: float = 0.1
    loss_type: str = "sigmoid"
    label_smoothing: float = 0.0
    name = "dpo_loss"
    unit = "pair"
    reduction = SEQUENCE_MEAN
    uses_old_log_probs = False

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        log_ratios, swapped = outputs["log_probs"] - batch["ref_log_probs"], self.label_smoothing
        margin = pair_margin(self.beta * batch.sum(log_ratios), batch)
        if self.loss_type == "ipo":
            loss = (pair_margin(batch.mean(log_ratios), batch) - 1 / (2 * self.beta)).square()
        else:
            weight = -swapped / (1 - 2 * swapped) if self.loss_type == "robust" else swapped
            loss = -(1 - weight) * F.logsigmoid(margin) - weight * F.logsigmoid(-margin)
        return Terms(loss, {}, {"rewards_margins": margin, "preference_accuracy": margin > 0})


@dataclass
class SPPO(Loss):
    """(log-ratio to the sampling policy - eta A)^2."""

    eta: float = 1.0
    name = "sppo_loss"
    reduction = SEQUENCE_MEAN

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        log_ratio = batch.sum(outputs["log_probs"] - batch["old_log_probs"])
        return Terms((log_ratio - self.eta * batch.mean(batch["advantages"])).square(), {}, {"log_ratio": log_ratio})


@dataclass
class ImplicitReward(Loss):
    """Cross-entropy between sigmoid(beta * log-ratio to `ref_log_probs`) and the outcome `acc`, held to [0, 1]."""

    beta: float = 0.05
    name = "ce_loss"
    reduction = SEQUENCE_MEAN
    uses_old_log_probs = False

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        reward = self.beta * batch.sum(outputs["log_probs"] - batch["ref_log_probs"])
        outcome = batch["acc"].clamp(0, 1).to(reward.dtype)
        loss = F.binary_cross_entropy_with_logits(reward, outcome, reduction="none")
        return Terms(loss, {}, {"accuracy": (reward > 0) == (outcome > 0.5)})
