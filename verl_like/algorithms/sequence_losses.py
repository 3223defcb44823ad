"""Losses on the log-ratio of a whole response: DPO, SPPO and PRIME's implicit reward model."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.algorithms.loss import Loss, Outputs, Terms
from verl_like.algorithms.reduction import SEQUENCE_MEAN
from verl_like.batch import Batch


def compute_pair_sum(values: Tensor, batch: Batch) -> Tensor:
    """Sum `[num_seqs]` values over each preference pair.

    Both rows of a pair get the sum, so a mean over rows is a mean over pairs.
    """
    pairs = batch["pair"].contiguous()
    pair_index = torch.searchsorted(pairs.sort().values, pairs)  # `unique` would wait for the device.
    return torch.zeros_like(values).index_add(0, pair_index, values)[pair_index]


def compute_pair_margin(values: Tensor, batch: Batch) -> Tensor:
    """Give both rows of each pair the chosen row's value minus the rejected row's, `[num_seqs]`."""
    return compute_pair_sum(torch.where(batch["chosen"], values, -values), batch)


@dataclass
class DPO(Loss):
    """The loss of direct preference optimization: -log sigmoid(beta (chosen - rejected)), in log-ratios.

    It reads `ref_log_probs`, `pair` and `chosen`. The `loss_type` `sigmoid` mixes in the swapped pair's loss by
    `label_smoothing`, and `robust` subtracts it (Chowdhury et al., 2024). `ipo` regresses the margin of the mean
    log-ratios on 1 / (2 beta).
    """

    beta: float = 0.1
    loss_type: str = "sigmoid"
    label_smoothing: float = 0.0
    name = "dpo_loss"
    unit = "pair"
    reduction = SEQUENCE_MEAN
    uses_old_log_probs = False

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        log_ratios = outputs["log_probs"] - batch["ref_log_probs"]
        margin = compute_pair_margin(self.beta * batch.sum(log_ratios), batch)
        if self.loss_type == "ipo":
            loss = (compute_pair_margin(batch.mean(log_ratios), batch) - 1 / (2 * self.beta)).square()
        else:
            smoothing = self.label_smoothing
            swapped_weight = -smoothing / (1 - 2 * smoothing) if self.loss_type == "robust" else smoothing
            loss = -(1 - swapped_weight) * F.logsigmoid(margin) - swapped_weight * F.logsigmoid(-margin)
        return Terms(loss, sequence_metrics={"rewards_margins": margin, "preference_accuracy": margin > 0})


@dataclass
class SPPO(Loss):
    """SPPO's loss (arXiv:2405.00675): (the response's log-ratio to the old policy - eta * advantage) squared."""

    eta: float = 1.0
    name = "sppo_loss"
    reduction = SEQUENCE_MEAN

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        log_ratio = batch.sum(outputs["log_probs"] - batch["old_log_probs"])
        loss = (log_ratio - self.eta * batch.mean(batch["advantages"])).square()
        return Terms(loss, sequence_metrics={"log_ratio": log_ratio})


@dataclass
class ImplicitReward(Loss):
    """The loss of PRIME's implicit process reward model (arXiv:2502.01456).

    It is the binary cross-entropy between sigmoid(beta * the response's log-ratio to `ref_log_probs`) and the outcome
    `acc`, clamped to [0, 1].
    """

    beta: float = 0.05
    name = "ce_loss"
    reduction = SEQUENCE_MEAN
    uses_old_log_probs = False

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        reward = self.beta * batch.sum(outputs["log_probs"] - batch["ref_log_probs"])
        outcome = batch["acc"].clamp(0, 1).to(reward.dtype)
        loss = F.binary_cross_entropy_with_logits(reward, outcome, reduction="none")
        return Terms(loss, sequence_metrics={"accuracy": (reward > 0) == (outcome > 0.5)})
