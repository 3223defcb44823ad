"""Regularizers that are added to a loss: the KL to the reference model, and the entropy bonus."""

from dataclasses import dataclass

from verl_like.algorithms.kl import estimate_kl
from verl_like.algorithms.loss import Loss, Outputs, Terms
from verl_like.algorithms.reduction import TOKEN_MEAN, Reduction
from verl_like.batch import Batch


@dataclass
class KL(Loss):
    """The KL loss to the reference model, estimated at the sampled tokens. It reads `ref_log_probs`."""

    estimator: str = "low_var_kl"
    reduction: Reduction = TOKEN_MEAN
    name = "kl_loss"
    unit = "token"
    uses_old_log_probs = False

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        return Terms(estimate_kl(outputs["log_probs"], batch["ref_log_probs"], self.estimator))


@dataclass
class Entropy(Loss):
    """The entropy of the next-token distribution. Subtract it from a loss for an entropy bonus."""

    reduction: Reduction = TOKEN_MEAN
    name = "entropy_loss"
    outputs = ("entropy",)
    unit = "token"
    uses_old_log_probs = False

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        return Terms(outputs["entropy"])
