"""The `Loss` interface, and `Objective`, which sums losses and reduces them to a scalar and metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from verl_like.algorithms.reduction import SEQUENCE_MEAN, TOKEN_MEAN, Reduction
from verl_like.algorithms.rejection import Rejection
from verl_like.algorithms.rollout_correction import STALE_COLUMN, STALENESS_CORRECTION, RolloutCorrection
from verl_like.batch import Batch
from verl_like.batch.routed_experts import ROUTING_MISMATCH

Outputs = Mapping[str, Tensor]
"""Model outputs, each `[num_tokens]`: an LM's `log_probs`, `entropy` and `top_log_probs`, or a critic's `values`."""

METRIC_PREFIX = "metric/"
"""The prefix of the columns in which `Objective.reduce` returns metrics."""


@dataclass
class Terms:
    """An unreduced loss, `[num_tokens]` or `[num_seqs]`, and the metrics to report with it."""

    loss: Tensor
    token_metrics: Mapping[str, Tensor] = field(default_factory=dict)  # Averaged over the mini-batch's actions.
    sequence_metrics: Mapping[str, Tensor] = field(default_factory=dict)  # Averaged over its sequences.
    # `[num_seqs]`: true where the loss has its own ratio to the rollout log-probs, and needs no off-policy correction.
    is_corrected: Tensor | None = None


class Loss:
    """A picklable function from a micro-batch's model outputs to unreduced `Terms`. Losses add, subtract and scale."""

    name: str = "loss"  # The name of its metric.
    outputs: tuple[str, ...] = ("log_probs",)  # The model outputs that it reads.
    # What the loss must see whole, and so may not be split. A pair is the rows that share a value of the `pair` column.
    unit: Literal["token", "sequence", "pair"] = "sequence"
    reduction: Reduction = TOKEN_MEAN
    uses_old_log_probs: bool = True
    correction: RolloutCorrection | None = None  # The importance weights that `__call__` applies to its own terms.
    rejection: Rejection | None = None  # The rules by which an update with this loss drops off-policy tokens.

    @property
    def on_policy(self) -> bool:
        """Whether the loss assumes on-policy tokens. If so, `Objective` applies importance weights to stale ones."""
        return self.uses_old_log_probs and self.correction is None

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        """Compute the unreduced loss of one micro-batch."""
        raise NotImplementedError

    def has_zero_gradient(self, batch: Batch) -> Tensor:
        """Mark the sequences, `[num_seqs]`, whose gradient is known to be exactly 0. They need no backward pass."""
        return batch.action_counts == 0

    def parts(self) -> list[tuple[float, "Loss"]]:
        """List the (coefficient, loss) pairs whose sum this loss is."""
        return [(1.0, self)]

    def __add__(self, other: "Loss") -> "Objective":
        return Objective(self.parts() + other.parts())

    def __sub__(self, other: "Loss") -> "Objective":
        return self + -1.0 * other

    def __mul__(self, scale: float) -> "Objective":
        return Objective([(scale * coefficient, part) for coefficient, part in self.parts()])

    __rmul__ = __mul__


class Objective(Loss):
    """A weighted sum of losses, whose value and gradient do not depend on how a mini-batch is split.

    `add_token_weights` runs once on the whole mini-batch, and `reduce` on each micro-batch of each rank.
    """

    def __init__(self, parts: list[tuple[float, Loss]]) -> None:
        self._parts = parts
        losses = [loss for _, loss in parts]
        self.outputs = tuple(sorted({name for loss in losses for name in loss.outputs}))
        self.unit = max((loss.unit for loss in losses), key=("token", "sequence", "pair").index)
        self.uses_old_log_probs = any(loss.uses_old_log_probs for loss in losses)

    def parts(self) -> list[tuple[float, Loss]]:
        return list(self._parts)

    def has_zero_gradient(self, batch: Batch) -> Tensor:
        is_zero = torch.ones_like(batch.lengths, dtype=torch.bool)
        for coefficient, loss in self._parts:
            if coefficient:
                is_zero &= loss.has_zero_gradient(batch)
        return is_zero

    def add_token_weights(self, batch: Batch) -> None:
        """Add to a whole mini-batch one column of token weights for each reduction that `reduce` will use."""
        for reduction in {TOKEN_MEAN, SEQUENCE_MEAN, *(loss.reduction for _, loss in self._parts)}:
            batch[_weights_column(reduction)] = reduction.compute_weights(batch)

    def reduce(self, outputs: Outputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Compute a micro-batch's contribution to the mini-batch's scalar loss, and the columns to send back.

        Those are the detached `log_probs`, `[num_tokens]`, and each sequence's contribution to each metric,
        `[num_seqs]`. Summing a metric's column over the mini-batch gives the metric.
        """

        def weighted_sums(values: Tensor, reduction: Reduction) -> Tensor:
            return batch.sum(batch.spread(values) * batch[_weights_column(reduction)])

        columns: dict[str, Tensor] = {}
        metrics: dict[str, Tensor] = {}
        scaled_losses: list[Tensor] = []
        if "log_probs" in outputs:
            columns["log_probs"] = outputs["log_probs"].detach()
            if "old_log_probs" not in batch:  # No update has run yet in this step, so the policy is the old policy.
                batch["old_log_probs"] = columns["log_probs"]
        if "entropy" in outputs:
            metrics["entropy"] = weighted_sums(outputs["entropy"], TOKEN_MEAN)
        if ROUTING_MISMATCH in outputs:
            metrics["router/mismatch_share"] = weighted_sums(outputs[ROUTING_MISMATCH] > 0, TOKEN_MEAN)
            metrics["router/layer_mismatch_share"] = weighted_sums(outputs[ROUTING_MISMATCH], TOKEN_MEAN)
        for index, (coefficient, loss) in enumerate(self._parts):
            terms = loss(outputs, batch)
            if terms.loss.shape not in ((len(batch),), (batch.token_count,)):
                raise ValueError(f"{type(loss).__name__} must return one term per token or per sequence")
            if STALE_COLUMN in batch and loss.on_policy and "log_probs" in outputs:
                terms = STALENESS_CORRECTION(terms, outputs, batch)
            if loss.rejection and loss.rejection.use_current_policy:
                terms = loss.rejection.mask_terms(terms, outputs, batch, loss.reduction)
            name = f"{loss.name}_{index}" if loss.name in metrics else loss.name
            metrics[name] = weighted_sums(terms.loss, loss.reduction)
            scaled_losses.append(coefficient * metrics[name])
            metrics |= {key: weighted_sums(value, TOKEN_MEAN) for key, value in terms.token_metrics.items()}
            metrics |= {key: weighted_sums(value, SEQUENCE_MEAN) for key, value in terms.sequence_metrics.items()}
        metrics["loss"] = torch.stack(scaled_losses).sum(0)
        columns |= {METRIC_PREFIX + key: value.detach() for key, value in metrics.items()}
        return metrics["loss"].sum(), columns


def _weights_column(reduction: Reduction) -> str:
    return f"weights/{reduction.mode}/{reduction.divisor}"
