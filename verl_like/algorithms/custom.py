"""A user's own loss or advantage, written for one sequence or one problem at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from verl_like.algorithms.loss import STALE, Loss, Outputs, Terms
from verl_like.algorithms.reduction import TOKEN_MEAN, Reduction
from verl_like.algorithms.returns import estimator, rewards
from verl_like.algorithms.rollout_correction import RolloutCorrection
from verl_like.batch import Batch
from verl_like.errors import UserError

_NUDGE = 1e-3


@dataclass
class LossInputs:
    """One response. Every tensor has an entry per token; only `trainer_logprobs` carries a gradient."""

    trainer_logprobs: Tensor
    inference_logprobs: Tensor
    teacher_logprobs: Tensor | None  # The batch's `teacher_log_probs`, if the dataflow set them.
    advantages: Tensor
    loss_mask: Tensor
    old_logprobs: Tensor | None = None  # The trainer's, before this step's first update.
    ref_logprobs: Tensor | None = None


@dataclass
class LossOutputs:
    """`loss` is the sum over the response's tokens, or one term per token. Metrics are averaged over responses."""

    loss: Tensor
    metrics: Mapping[str, Tensor | float] = field(default_factory=dict)


@dataclass
class AdvantageInputs:
    """One problem. Each tensor has an entry per scored sample."""

    rewards: Tensor
    completion_lengths: Tensor


@dataclass
class AdvantageOutputs:
    advantages: Tensor


@dataclass
class CustomLoss(Loss):
    function: Callable[..., LossOutputs]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    reduction: Reduction = TOKEN_MEAN
    correction: RolloutCorrection | None = None
    name = "pg_loss"

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        def pieces(name: str) -> Any:
            return batch.split(batch.spread(batch[name])) if name in batch else [None] * len(batch)

        names = ("rollout_log_probs", "teacher_log_probs", "advantages", "response_mask", "old_log_probs")
        rows = zip(batch.split(outputs["log_probs"]), *map(pieces, (*names, "ref_log_probs")), strict=True)
        losses, metrics = [], dict[str, Tensor]()
        is_stale = batch.sum(batch[STALE].long()).tolist() if STALE in batch else [0] * len(batch)
        is_corrected = torch.zeros_like(batch.lengths, dtype=torch.bool)
        for row, (inputs, count) in enumerate(zip(rows, batch.action_counts.tolist(), strict=True)):
            log_probs = inputs[0]
            # A response with no action is never shown: a mean over its mask would be NaN.
            result = self._check(self.function(LossInputs(*inputs), **self.kwargs), log_probs) if count else None
            if result is None:
                losses.append(log_probs * 0)
                continue
            if is_stale[row]:
                is_corrected[row] = self._follows_the_engine(LossInputs(*inputs), result)
            # Adding zero keeps a constant loss attached to the model.
            losses.append(log_probs * 0 + (result.loss if result.loss.dim() else result.loss / count))
            for name, value in result.metrics.items():
                mean = value.detach().float().mean() if isinstance(value, Tensor) else value
                metrics.setdefault(name, log_probs.new_zeros(len(batch)))[row] = mean
        terms = Terms(torch.cat(losses), {}, metrics, is_corrected)
        return self.correction(terms, outputs, batch) if self.correction else terms

    @torch.no_grad()
    def _follows_the_engine(self, inputs: LossInputs, result: LossOutputs) -> Tensor:
        """Whether the loss moves with the engine's log-probs. Then it has an importance ratio of its own."""
        nudged = replace(inputs, inference_logprobs=inputs.inference_logprobs + _NUDGE)
        return ~torch.isclose(self.function(nudged, **self.kwargs).loss, result.loss, rtol=_NUDGE / 100, atol=0).all()

    def _check(self, result: Any, log_probs: Tensor) -> LossOutputs:
        loss = getattr(result, "loss", None)
        if not isinstance(loss, Tensor) or loss.shape not in ((), log_probs.shape):
            raise UserError(
                f"{_name(self.function)} must return LossOutputs whose loss is a scalar tensor, or has one term for "
                f"each of the {len(log_probs)} tokens. It returned {result!r:.200}."
            )
        return result


@dataclass
class CustomAdvantage:
    function: Callable[..., AdvantageOutputs]
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, batch: Batch) -> Tensor:
        return estimator(self._estimate)(batch)

    def _estimate(self, batch: Batch) -> Tensor:
        reward, lengths = rewards(batch).float(), batch.action_counts
        advantages = torch.zeros_like(reward)
        for rows in batch.rows_by("group"):
            index = lengths.new_tensor(rows)
            result = self.function(AdvantageInputs(reward[index], lengths[index]), **self.kwargs)
            values = torch.as_tensor(getattr(result, "advantages", []), dtype=torch.float, device=reward.device)
            if values.shape != index.shape or not values.isfinite().all():
                raise UserError(
                    f"{_name(self.function)} must return AdvantageOutputs with {len(rows)} finite advantages. "
                    f"For the rewards {reward[index].tolist()} it returned {result!r:.200}."
                )
            advantages[index] = values
        return advantages


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)
