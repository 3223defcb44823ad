"""What a loss is, and how losses add up."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from verl_like.algorithms.reduction import SEQUENCE_MEAN, TOKEN_MEAN, Reduction
from verl_like.batch import Batch

Outputs = Mapping[str, Tensor]
"""Per token: `log_probs`, `entropy` and `top_log_probs` from a language model, or `values` from a critic."""

METRIC = "metric/"
STALE = "is_stale"
"""A column: the tokens that older weights drew. A loss that is `on_policy` has their terms weighed."""
_HIGHEST_STALE_WEIGHT = 2.0


@dataclass
class Terms:
    """An unreduced loss, per token or per sequence, and what to report beside it."""

    loss: Tensor
    token_metrics: Mapping[str, Tensor] = field(default_factory=dict)
    sequence_metrics: Mapping[str, Tensor] = field(default_factory=dict)
    is_corrected: Tensor | None = None  # Per sequence: its terms compare with the engine's log-probs already.


class Loss:
    """A picklable function from model outputs to unreduced terms. Losses add, subtract and scale."""

    name: str = "loss"
    outputs: tuple[str, ...] = ("log_probs",)
    # What the loss must see whole. A pair is the rows that share a value of the `pair` column.
    unit: Literal["token", "sequence", "pair"] = "sequence"
    reduction: Reduction = TOKEN_MEAN
    uses_old_log_probs: bool = True

    @property
    def on_policy(self) -> bool:
        """Whether it takes the tokens for the current policy's, and has no correction of its own."""
        return self.uses_old_log_probs and getattr(self, "correction", None) is None

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        raise NotImplementedError

    def idle(self, batch: Batch) -> Tensor:
        """Per sequence: whether its gradient is known to be exactly zero."""
        return batch.action_counts == 0

    def parts(self) -> list[tuple[float, "Loss"]]:
        return [(1.0, self)]

    def __add__(self, other: "Loss") -> "Objective":
        return Objective(self.parts() + other.parts())

    def __sub__(self, other: "Loss") -> "Objective":
        return self + -1.0 * other

    def __mul__(self, scale: float) -> "Objective":
        return Objective([(scale * coefficient, part) for coefficient, part in self.parts()])

    __rmul__ = __mul__


class Objective(Loss):
    """A weighted sum of losses. `weigh` runs once on the whole mini-batch, and `reduce` on each piece of it."""

    def __init__(self, parts: list[tuple[float, Loss]]) -> None:
        self._parts = parts
        losses = [loss for _, loss in parts]
        self.outputs = tuple(sorted({name for loss in losses for name in loss.outputs}))
        self.unit = max((loss.unit for loss in losses), key=("token", "sequence", "pair").index)
        self.uses_old_log_probs = any(loss.uses_old_log_probs for loss in losses)

    def parts(self) -> list[tuple[float, Loss]]:
        return list(self._parts)

    def idle(self, batch: Batch) -> Tensor:
        idle = torch.ones_like(batch.lengths, dtype=torch.bool)
        for coefficient, loss in self._parts:
            if coefficient:
                idle &= loss.idle(batch)
        return idle

    def weigh(self, batch: Batch) -> None:
        for reduction in {TOKEN_MEAN, SEQUENCE_MEAN, *(loss.reduction for _, loss in self._parts)}:
            batch[_weights(reduction)] = reduction.weights(batch)

    def reduce(self, outputs: Outputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """This piece's share of the loss, and columns to return: each sequence's share of each metric."""

        def shares(values: Tensor, reduction: Reduction) -> Tensor:
            return batch.sum(batch.spread(values) * batch[_weights(reduction)])

        columns, metrics, total = {}, {}, []
        if "log_probs" in outputs:
            columns["log_probs"] = outputs["log_probs"].detach()
            if "old_log_probs" not in batch:  # The weights are those that drew the batch.
                batch["old_log_probs"] = columns["log_probs"]
        if "entropy" in outputs:
            metrics["entropy"] = shares(outputs["entropy"], TOKEN_MEAN)
        for index, (coefficient, loss) in enumerate(self._parts):
            terms = loss(outputs, batch)
            if terms.loss.shape not in ((len(batch),), (batch.token_count,)):
                raise ValueError(f"{type(loss).__name__} must return one term per token or per sequence")
            if STALE in batch and loss.on_policy and "log_probs" in outputs:
                terms = _for_the_current_policy(terms, batch)
            name = f"{loss.name}_{index}" if loss.name in metrics else loss.name
            metrics[name] = shares(terms.loss, loss.reduction)
            total.append(coefficient * metrics[name])
            metrics |= {key: shares(value, TOKEN_MEAN) for key, value in terms.token_metrics.items()}
            metrics |= {key: shares(value, SEQUENCE_MEAN) for key, value in terms.sequence_metrics.items()}
        metrics["loss"] = torch.stack(total).sum(0)
        return metrics["loss"].sum(), columns | {METRIC + key: value.detach() for key, value in metrics.items()}


def _for_the_current_policy(terms: Terms, batch: Batch) -> Terms:
    """Truncated importance weights. Clipping then keeps near the current weights, and not those that sampled."""
    ratio = (batch["old_log_probs"] - batch["rollout_log_probs"]).exp()
    is_weighed = batch[STALE] if terms.is_corrected is None else batch[STALE] & ~batch.spread(terms.is_corrected)
    weights = torch.where(is_weighed, ratio.clamp(max=_HIGHEST_STALE_WEIGHT), 1)
    metrics = {**terms.token_metrics, "stale_weight": weights}
    return Terms(batch.spread(terms.loss) * weights, metrics, terms.sequence_metrics)


def _weights(reduction: Reduction) -> str:
    return f"weights/{reduction.mode}/{reduction.divisor}"


TOKEN_SHARES = _weights(TOKEN_MEAN)
"""A column: each token's weight in a mean over the actions of its whole mini-batch."""
