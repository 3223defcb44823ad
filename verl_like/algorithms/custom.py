"""Adapters for a user's own loss, written for one response, and own advantage, written for one group."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from verl_like.algorithms.loss import Loss, Outputs, Terms
from verl_like.algorithms.reduction import TOKEN_MEAN, Reduction
from verl_like.algorithms.rejection import Rejection
from verl_like.algorithms.returns import estimator, rewards
from verl_like.algorithms.rollout_correction import STALE_COLUMN, RolloutCorrection
from verl_like.batch import Batch
from verl_like.errors import UserError

# Added to the rollout log-probs, to find out whether a loss depends on them.
_PERTURBATION = 1e-3
# The batch column behind each field of LossInputs, except `trainer_logprobs`, which is a model output.
_INPUT_COLUMNS = {
    "inference_logprobs": "rollout_log_probs",
    "teacher_logprobs": "teacher_log_probs",
    "advantages": "advantages",
    "loss_mask": "response_mask",
    "old_logprobs": "old_log_probs",
    "ref_logprobs": "ref_log_probs",
}


@dataclass
class LossInputs:
    """What a user's loss gets for one response. Every tensor is `[response_length]`."""

    trainer_logprobs: Tensor  # The only one that carries a gradient.
    inference_logprobs: Tensor  # The rollout engine's.
    teacher_logprobs: Tensor | None  # The batch's `teacher_log_probs`, if the dataflow set them.
    advantages: Tensor
    loss_mask: Tensor
    old_logprobs: Tensor | None = None  # The trainer's, before this step's first update.
    ref_logprobs: Tensor | None = None


@dataclass
class LossOutputs:
    """What a user's loss returns for one response.

    `loss` is a scalar, the sum over the response's tokens, or `[response_length]`. Metrics are averaged over responses.
    """

    loss: Tensor
    metrics: Mapping[str, Tensor | float] = field(default_factory=dict)


@dataclass
class AdvantageInputs:
    """What a user's advantage function gets for one group. Each tensor is `[num_scored_responses]`."""

    rewards: Tensor
    completion_lengths: Tensor


@dataclass
class AdvantageOutputs:
    """What a user's advantage function returns for one group: advantages of shape `[num_scored_responses]`."""

    advantages: Tensor


@dataclass
class CustomLoss(Loss):
    """A policy loss that calls a user's function, from `LossInputs` to `LossOutputs`, on each response."""

    function: Callable[..., LossOutputs]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    reduction: Reduction = TOKEN_MEAN
    correction: RolloutCorrection | None = None
    rejection: Rejection | None = None
    name = "pg_loss"

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        losses: list[Tensor] = []
        metrics: dict[str, Tensor] = {}
        action_counts = batch.action_counts.tolist()
        stale_counts = batch.sum(batch[STALE_COLUMN].long()).tolist() if STALE_COLUMN in batch else [0] * len(batch)
        is_corrected = torch.zeros_like(batch.lengths, dtype=torch.bool)
        for row, inputs in enumerate(_split_loss_inputs(outputs, batch)):
            log_probs = inputs.trainer_logprobs
            if not action_counts[row]:  # The function is not called, since a mean over this mask would be NaN.
                losses.append(log_probs * 0)
                continue
            # The function gets a copy, since it may rebind the fields and is called again below.
            result = self._check_result(self.function(replace(inputs), **self.kwargs), log_probs)
            if stale_counts[row]:
                is_corrected[row] = self._depends_on_rollout_log_probs(inputs, result)
            token_loss = result.loss if result.loss.dim() else result.loss / action_counts[row]
            losses.append(log_probs * 0 + token_loss)  # Adding zero keeps a constant loss attached to the model.
            for name, value in result.metrics.items():
                mean = value.detach().float().mean() if isinstance(value, Tensor) else value
                metrics.setdefault(name, log_probs.new_zeros(len(batch)))[row] = mean
        terms = Terms(torch.cat(losses), sequence_metrics=metrics, is_corrected=is_corrected)
        return self.correction(terms, outputs, batch) if self.correction else terms

    @torch.no_grad()
    def _depends_on_rollout_log_probs(self, inputs: LossInputs, result: LossOutputs) -> Tensor:
        """Test whether the loss changes with the rollout log-probs. If so, it has an importance ratio of its own."""
        perturbed = replace(inputs, inference_logprobs=inputs.inference_logprobs + _PERTURBATION)
        perturbed_loss = self.function(perturbed, **self.kwargs).loss
        return ~torch.isclose(perturbed_loss, result.loss, rtol=_PERTURBATION / 100, atol=0).all()

    def _check_result(self, result: Any, log_probs: Tensor) -> LossOutputs:
        loss = getattr(result, "loss", None)
        if not isinstance(loss, Tensor) or loss.shape not in ((), log_probs.shape):
            raise UserError(
                f"{_function_name(self.function)} must return LossOutputs whose loss is a scalar tensor, or has one "
                f"term for each of the {len(log_probs)} tokens. It returned {result!r:.200}."
            )
        return result


def _split_loss_inputs(outputs: Outputs, batch: Batch) -> list[LossInputs]:
    """Split a micro-batch into one LossInputs per response. A field whose column is absent is None."""
    fields: dict[str, Sequence[Any]] = {"trainer_logprobs": batch.split(outputs["log_probs"])}
    for name, column in _INPUT_COLUMNS.items():
        fields[name] = batch.split(batch.spread(batch[column])) if column in batch else [None] * len(batch)
    return [LossInputs(**{name: values[row] for name, values in fields.items()}) for row in range(len(batch))]


@dataclass
class CustomAdvantage:
    """An estimator that calls a user's function, from `AdvantageInputs` to `AdvantageOutputs`, on each group."""

    function: Callable[..., AdvantageOutputs]
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, batch: Batch) -> Tensor:
        """Compute the advantages, `[num_tokens]`."""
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
                    f"{_function_name(self.function)} must return AdvantageOutputs with {len(rows)} finite advantages. "
                    f"For the rewards {reward[index].tolist()} it returned {result!r:.200}."
                )
            advantages[index] = values
        return advantages


def _function_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)
