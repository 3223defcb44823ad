"""The critic's value loss."""

from dataclasses import dataclass

import torch

from verl_like.algorithms.loss import Loss, Outputs, Terms
from verl_like.algorithms.reduction import TOKEN_MEAN, Reduction
from verl_like.batch import Batch


@dataclass
class ClippedValue(Loss):
    """PPO's clipped value loss: half the squared error to `returns`.

    Moving more than `clip` away from the old `values` earns no further decrease.
    """

    clip: float = 0.5
    reduction: Reduction = TOKEN_MEAN
    name = "vf_loss"
    outputs = ("values",)
    unit = "token"
    uses_old_log_probs = False

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        values, old_values = outputs["values"], batch["values"]
        returns = batch.spread(batch["returns"])
        unclipped = (values - returns).square()
        clipped = (values.clamp(old_values - self.clip, old_values + self.clip) - returns).square()
        metrics = {"vf_clipfrac": clipped > unclipped, "vpred_mean": values}
        return Terms(torch.maximum(unclipped, clipped) / 2, token_metrics=metrics)
