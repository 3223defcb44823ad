"""PPO's inner loop, which every loss uses: epochs of mini-batches, with one optimizer step for each."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from verl_like.algorithms.loss import METRIC_PREFIX, Objective
from verl_like.algorithms.rejection import reject_before_update
from verl_like.algorithms.rollout_correction import (
    SAMPLED_MASK_COLUMN,
    STALE_COLUMN,
    add_mean_importance_weight,
    compute_mismatch_metrics,
)
from verl_like.algorithms.truncation import mask_truncated
from verl_like.batch import Batch
from verl_like.batch.references import REFERENCE_COLUMNS
from verl_like.cluster.group import PlannedBatch
from verl_like.config.sections.training import ActorConfig, TrainedRoleConfig
from verl_like.errors import UserError
from verl_like.models.expert_parallel import compute_router_metrics
from verl_like.platforms.precision import FLOAT16_RANGE_HINT
from verl_like.tracking.metrics import StepMetrics

if TYPE_CHECKING:
    from verl_like.roles.model import Model

logger = logging.getLogger(__name__)

Prepare = Callable[[Batch], Mapping[str, Any]]
"""Computes further columns for a mini-batch, just before its optimizer step."""

_MAX_CONSECUTIVE_SKIPS = 3


@dataclass(frozen=True)
class OptimizerStep:
    """The result of one mini-batch."""

    metrics: dict[str, float]
    flops: float


@dataclass(frozen=True)
class _Pass:
    """Some rows of a mini-batch, planned and ready for the workers."""

    rows: list[int]
    planned: PlannedBatch
    needs_gradient: bool


class MiniBatchTrainer:
    """Splits a batch into mini-batches of whole groups, and runs an objective over them on a model's workers."""

    def __init__(self, model: "Model", metrics: StepMetrics) -> None:
        self._model, self._metrics = model, metrics
        self.num_steps_begun = 0
        self._consecutive_skips = 0

    def train(self, batch: Batch, objective: Objective, lr: float, prepare: Prepare | None) -> list[OptimizerStep]:
        """Take one optimizer step for each mini-batch, in each of `ppo_epochs` epochs."""
        model = self._model
        assert isinstance(model.config, TrainedRoleConfig)
        kept = batch
        if isinstance(model.config, ActorConfig) and model.config.mask_truncated_completions:
            kept = mask_truncated(batch, whole_pairs=objective.unit == "pair")
            if batch.mask.any() and not kept.mask.any():
                logger.warning(
                    "Every sample was cut off, so actor.mask_truncated_completions leaves nothing to train on. "
                    "Raise data.max_response_length."
                )
        add_mean_importance_weight(objective, kept, model.log_probs, use_current_policy=False)
        kept, rejection_metrics = reject_before_update(objective, kept, model.log_probs)
        self._metrics.record(rejection_metrics)
        partition = self._partition(batch, objective)
        mini_batches = [_select(kept, rows) for rows in partition]
        if self._needs_old_log_probs(kept, objective):
            # The first mini-batch needs no pass of its own: its first step runs on the weights before the update.
            for mini_batch in mini_batches[1:]:
                mini_batch["old_log_probs"] = model.log_probs(mini_batch)
        for mini_batch in mini_batches:
            objective.add_token_weights(mini_batch)
        steps = self._train_epochs(mini_batches, model.config.ppo_epochs, objective, lr, prepare)
        if model.name == "actor":  # Any other role's would later pass for the actor's.
            self._return_old_log_probs(batch, partition, mini_batches)
            self._record_mismatch(mini_batches)
        return steps

    def evaluate(self, batch: Batch, objective: Objective, prepare: Prepare) -> dict[str, float]:
        """The objective's metrics as means over the whole batch, with no gradient."""
        batch = batch.select_columns(batch.names)  # A copy, which takes the reduction weights.
        for use_current_policy in (False, True):
            add_mean_importance_weight(objective, batch, self._model.log_probs, use_current_policy)
        batch, _ = reject_before_update(objective, batch, self._model.log_probs)
        objective.add_token_weights(batch)
        totals = Counter[str]()
        for rows in self._partition(batch, objective):
            mini_batch = _select(batch, rows)
            columns = self._model.runner.forward(_for_workers(mini_batch, prepare(mini_batch)), objective)
            totals.update(_sum_metrics(columns))
        return dict(totals)

    def _partition(self, batch: Batch, objective: Objective) -> list[list[int]]:
        """The rows of each mini-batch. `ppo_mini_batch_size` counts groups, or pairs for a pairwise loss."""
        if objective.unit == "pair":
            groups = batch.rows_by("pair")
        else:
            groups = batch.rows_by("group" if "group" in batch else "prompt_ids")
        config = self._model.config
        size = config.ppo_mini_batch_size if isinstance(config, TrainedRoleConfig) else len(groups)
        starts = range(0, len(groups), size)
        return [[row for group in groups[start : start + size] for row in group] for start in starts]

    def _needs_old_log_probs(self, batch: Batch, objective: Objective) -> bool:
        if self._model.spec.head != "lm" or "old_log_probs" in batch:
            return False
        corrects_off_policy_tokens = STALE_COLUMN in batch and any(loss.on_policy for _, loss in objective.parts())
        return objective.uses_old_log_probs or corrects_off_policy_tokens

    def _train_epochs(
        self, mini_batches: list[Batch], num_epochs: int, objective: Objective, lr: float, prepare: Prepare | None
    ) -> list[OptimizerStep]:
        """Train on each mini-batch in turn. While one computes, the next is planned and staged.

        That is impossible if its columns depend on the step before it, as those of `prepare` may.
        """
        schedule, steps = mini_batches * num_epochs, []
        may_prefetch = prepare is None and not _normalizes_by_current_policy(objective)
        prefetched: dict[int, list[_Pass]] = {}

        def prefetch(index: int) -> None:
            with suppress(Exception):  # It will be raised again in its turn, when the workers are not in a call.
                prefetched[index] = self._plan_passes(schedule[index], {}, objective)

        for index, (mini_batch, following) in enumerate(zip(schedule, [*schedule[1:], None], strict=True)):
            passes = prefetched.pop(index, None)
            if passes is None:
                passes = self._plan_passes(mini_batch, prepare(mini_batch) if prepare else {}, objective)
            sets_old_log_probs = index == 0 and self._model.spec.head == "lm" and "old_log_probs" not in mini_batch
            is_following_final = following is not None and not (following is mini_batch and sets_old_log_probs)
            meanwhile = partial(prefetch, index + 1) if may_prefetch and is_following_final else None
            with self._model.workers.while_computing(meanwhile):
                metrics, flops = self._run_passes(mini_batch, passes, objective, sets_old_log_probs)
            if not mini_batch.mask.any():  # A mean over no tokens is not 0, which would look like a collapse.
                metrics = {name: value for name, value in metrics.items() if name != "entropy"}
            steps.append(OptimizerStep({**metrics, **self._optimizer_step(lr), **self._loss_scale_metrics()}, flops))
        return steps

    def _plan_passes(self, mini_batch: Batch, prepared: Mapping[str, Any], objective: Objective) -> list[_Pass]:
        model = self._model
        inputs = _for_workers(mini_batch, prepared)
        add_mean_importance_weight(objective, inputs, model.log_probs, use_current_policy=True)
        grad_rows, zero_grad_rows = self._rows_by_gradient(mini_batch, inputs, objective)
        return [
            _Pass(rows, model.runner.plan_ahead(_select(inputs, rows), objective), needs_gradient)
            for rows, needs_gradient in ((zero_grad_rows, False), (grad_rows, True))
            if rows
        ]

    def _run_passes(
        self, mini_batch: Batch, passes: list[_Pass], objective: Objective, sets_old_log_probs: bool
    ) -> tuple[Mapping[str, float], float]:
        """Forward and backward over all micro-batches. Returns the metrics and the FLOPs."""
        model = self._model
        matmuls_per_weight = 2 if model.spec.adapter else 3  # A frozen weight needs no matmul for its own gradient.
        metrics, flops = Counter[str](), 0.0
        if sets_old_log_probs:
            mini_batch["old_log_probs"] = torch.zeros_like(mini_batch.mask, dtype=torch.float)
        for each in passes:
            run = model.runner.forward_backward if each.needs_gradient else model.runner.forward
            columns = run(each.planned, objective)
            if sets_old_log_probs and "log_probs" in columns:
                mini_batch.tokens_of(each.rows).scatter(columns["log_probs"], mini_batch["old_log_probs"])
            metrics.update(_sum_metrics(columns))
            flops += model.flops.record(each.planned.batch, matmuls_per_weight if each.needs_gradient else 1)
        return metrics, flops

    def _rows_by_gradient(self, mini_batch: Batch, inputs: Batch, objective: Objective) -> tuple[list[int], list[int]]:
        """The rows that need a backward pass, and those of groups whose gradient is exactly zero.

        The latter run forward only, for the metrics. Their tokens still count in the loss's denominator.
        """
        if self._model.spec.parallel.has_router_loss:  # It gives every row a gradient.
            is_zero = [False] * len(mini_batch)
        else:
            is_zero = objective.has_zero_gradient(inputs).tolist()
        groups = mini_batch.rows_by("pair" if objective.unit == "pair" else "prompt_ids")
        grad_rows = [row for rows in groups if not all(is_zero[row] for row in rows) for row in rows]
        return grad_rows, sorted(set(range(len(mini_batch))) - set(grad_rows))

    def _optimizer_step(self, lr: float) -> dict[str, float]:
        self.num_steps_begun += 1
        grad_norms, peak_bytes, expert_loads = zip(*self._model.workers.step(lr), strict=True)
        self._metrics.record({"perf/max_memory_allocated_gb": max(peak_bytes) / 2**30})
        self._check_grad_norm(grad_norms[0])
        return compute_router_metrics(expert_loads) | {"grad_norm": grad_norms[0]}

    def _loss_scale_metrics(self) -> dict[str, float]:
        return self._model.workers.take_loss_scale_metrics()[0] if self._model.dtype == "float16" else {}

    def _check_grad_norm(self, grad_norm: float) -> None:
        """The workers skip a step whose gradient is not finite. Several in a row end the run."""
        self._consecutive_skips = 0 if math.isfinite(grad_norm) else self._consecutive_skips + 1
        if self._consecutive_skips >= _MAX_CONSECUTIVE_SKIPS:
            hint = f" {FLOAT16_RANGE_HINT}" if self._model.dtype == "float16" else ""
            raise UserError(
                f"The {self._model.name}'s gradient was not finite {self._consecutive_skips} times in a row, and none "
                f"was applied. Check the loss and the scale of the rewards, or lower the learning rate.{hint}"
            )
        if self._consecutive_skips:
            logger.warning("The %s's gradient is not finite, so this optimizer step is skipped.", self._model.name)

    def _return_old_log_probs(self, batch: Batch, partition: list[list[int]], mini_batches: list[Batch]) -> None:
        """Put `old_log_probs` in the dataflow's batch, in its order, if every mini-batch has them."""
        if all("old_log_probs" in mini_batch for mini_batch in mini_batches):
            column = mini_batches[0]["old_log_probs"].new_zeros(batch.token_count)
            for rows, mini_batch in zip(partition, mini_batches, strict=True):
                batch.tokens_of(rows).scatter(mini_batch["old_log_probs"], column)
            batch["old_log_probs"] = batch.masked(column)

    def _record_mismatch(self, mini_batches: list[Batch]) -> None:
        """Log the training-inference mismatch, over the tokens that have both sides' log-probs."""
        known = [each for each in mini_batches if "old_log_probs" in each and "rollout_log_probs" in each]
        if known and (mask := torch.cat([each.get(SAMPLED_MASK_COLUMN, each.mask) for each in known])).any():
            trainer = torch.cat([each["old_log_probs"] for each in known])
            engine = torch.cat([each["rollout_log_probs"] for each in known])
            if not mask.all():
                actions = mask.nonzero().flatten()
                trainer, engine = trainer.index_select(0, actions), engine.index_select(0, actions)
            self._metrics.record(compute_mismatch_metrics(trainer, engine))


def _normalizes_by_current_policy(objective: Objective) -> bool:
    corrections = (loss.correction for _, loss in objective.parts())
    return any(each and each.batch_normalize and each.use_current_policy for each in corrections)


def _select(batch: Batch, rows: list[int]) -> Batch:
    """The batch of these rows. If that is the whole batch, it shares the columns and copies nothing."""
    return batch.select_columns(batch.names) if rows == list(range(len(batch))) else batch.select(rows)


def _for_workers(batch: Batch, prepared: Mapping[str, Any]) -> Batch:
    """The batch's tensors, its values by reference, and the prepared columns. Text stays on the controller."""
    tensors = (name for name in batch.names if isinstance(batch[name], Tensor))
    inputs = batch.select_columns([*REFERENCE_COLUMNS, *tensors])
    for name, column in prepared.items():
        inputs[name] = column
    return inputs


def _sum_metrics(columns: Mapping[str, Tensor]) -> dict[str, float]:
    """An objective's metric columns come already weighted, so their sums are the metrics."""
    return {
        name.removeprefix(METRIC_PREFIX): column.sum().item()
        for name, column in columns.items()
        if name.startswith(METRIC_PREFIX)
    }
