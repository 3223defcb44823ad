"""Model: the role of the actor, critic, reference, teacher and any other model of a dataflow."""

import logging
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from verl_like.algorithms.loss import Loss, Objective
from verl_like.algorithms.schedules import compute_learning_rate
from verl_like.batch import Batch
from verl_like.batch.references import Rows
from verl_like.batch.routed_experts import ROUTED_EXPERTS
from verl_like.cluster import Pool, WorkerGroup
from verl_like.cluster.rank import collective_timeout
from verl_like.config.sections.training import FrozenRoleConfig, TrainedRoleConfig
from verl_like.errors import UserError
from verl_like.models.lm_head.divergence import TopK
from verl_like.models.lm_head.outputs import LM_OUTPUTS
from verl_like.roles.flops import FlopsCounter
from verl_like.roles.micro_batch_runner import MicroBatchRunner
from verl_like.roles.mini_batches import MiniBatchTrainer, OptimizerStep, Prepare
from verl_like.roles.saving import ModelCheckpointer
from verl_like.roles.worker import ModelWorker
from verl_like.tracking.metrics import StepMetrics
from verl_like.training.engine import Columns, TrainEngineSpec, WeightsPart

logger = logging.getLogger(__name__)

# verl's names for the timers of these roles' forward passes.
_FORWARD_TIMERS = {"actor": "old_log_prob", "reference": "ref", "critic": "values", "scorer": "reward_model"}


class Model:
    """A model on a group of workers, with a head and perhaps an optimizer. Get one from a Job.

    A dataflow calls `log_probs`, `values`, `update`, `evaluate` and `copy_from`. Mini-batching, micro-batching, FLOP
    accounting and saving each have an object of their own.
    """

    def __init__(
        self,
        *,
        name: str,
        workers: WorkerGroup,
        runner: MicroBatchRunner,
        spec: TrainEngineSpec,
        config: FrozenRoleConfig,
        total_steps: int,
        metrics: StepMetrics,
        part: WeightsPart = "merged",
    ) -> None:
        self.name, self.spec, self.config = name, spec, config
        self.workers, self.runner = workers, runner
        self.weights_part = part  # Which of the workers' weights this role is.
        self.dtype = runner.info.dtype
        self.flops = FlopsCounter(runner.info, workers.pool.size, metrics)
        self.checkpointer = ModelCheckpointer(self)
        self._trainer = MiniBatchTrainer(self, metrics)
        self._total_steps, self._metrics = total_steps, metrics
        self._horizon: float = total_steps  # The number of updates that the learning rate schedule spans.
        self._version = self._num_writes = 0
        self._step: int | None = None  # The step in progress, once the loop has begun.
        self._trained_batches: list[Batch] = []
        self._output_names: tuple[str, ...] = LM_OUTPUTS if spec.head == "lm" else ("values",)

    @classmethod
    def start(
        cls,
        name: str,
        pool: Pool,
        spec: TrainEngineSpec,
        *,
        config: FrozenRoleConfig,
        total_steps: int,
        metrics: StepMetrics,
    ) -> "Model":
        """Load a model on every rank of a pool."""
        spec.parallel.check(spec.source.config())
        logger.info("Loading the %s from %s", name, spec.source.path)
        workers = WorkerGroup(pool, name, ModelWorker, replace(spec, timeout=collective_timeout(pool.timeout)))
        runner = MicroBatchRunner(
            name, workers, spec, requested_budget=config.ppo_max_token_len_per_gpu, recoveries=metrics.recoveries
        )
        info = runner.info
        pool.set_resident_bytes(workers.name, info.footprint.idle)
        logger.info(
            "%s: %.3g M parameters in %s on %d worker(s), %s",
            *(name, info.parameters / 1e6, info.dtype, pool.size, runner.plan),
        )
        if info.packing_unsupported_reason:
            logger.warning("The %s takes padded batches, which is slower: %s.", name, info.packing_unsupported_reason)
        return cls(
            name=name,
            workers=workers,
            runner=runner,
            spec=spec,
            config=config,
            total_steps=total_steps,
            metrics=metrics,
        )

    def frozen_view(self, name: str, part: WeightsPart) -> "Model":
        """A frozen role with no weights of its own: these same LoRA workers, as their `initial` or `base` model."""
        spec = replace(self.spec, optim=None, adapter=None, routed_experts="ignore")
        return Model(
            name=name,
            workers=self.workers,
            runner=self.runner.frozen_view(name, spec, part),
            spec=spec,
            config=FrozenRoleConfig(),
            total_steps=self._total_steps,
            metrics=self._metrics,
            part=part,
        )

    def log_probs(self, batch: Batch) -> Tensor:
        """Each response token's log-prob at its sample's temperature: `[num_tokens]`, and 0 where masked."""
        return self._output(batch, "log_probs")

    def values(self, batch: Batch) -> Tensor:
        """The value of the state before each response token: `[num_tokens]`, and 0 where masked."""
        return self._output(batch, "values")

    def update(self, batch: Batch, loss: Loss, prepare: Prepare | None = None) -> dict[str, float]:
        """Take one optimizer step per mini-batch and epoch. Returns the mean metrics, which are also logged.

        A loss that needs `old_log_probs` gets them computed if the batch has none. The actor leaves them in the batch.
        """
        if not isinstance(self.config, TrainedRoleConfig):
            raise UserError(f"The {self.name} is frozen. Build it with job.model(name, train=...) to update it.")
        objective = Objective(loss.parts())
        self._check_outputs(objective.outputs)
        # Several updates in one step share its learning rate, or the schedule would end before the run.
        position = self._version if self._step is None else min(self._version, self._step - 1)
        lr = compute_learning_rate(self.config.optim, position, self._total_steps, self._horizon)
        started, prepare_timer = time.perf_counter(), StepMetrics()

        def timed_prepare(mini_batch: Batch) -> Mapping[str, Any]:
            with prepare_timer.timed("prepare"):  # Other roles' passes have their own timers.
                return prepare(mini_batch) if prepare else {}

        tokens_before = self.runner.computed_tokens
        steps = self._trainer.train(batch, objective, lr, prepare and timed_prepare) if len(batch) else []
        seconds = time.perf_counter() - started - sum(prepare_timer.take().values())
        self._version += 1
        self._num_writes += 1
        self._trained_batches.append(batch.select_columns(batch.names))  # The dataflow may go on to change its own.

        metrics = _mean_metrics(steps, lr)
        self._metrics.add(f"timing_s/update_{self.name}", seconds)
        self._metrics.add(f"{self.name}/computed_tokens", self.runner.computed_tokens - tokens_before)
        self._metrics.record({f"{self.name}/{name}": value for name, value in metrics.items()})
        self.flops.record_mfu(self.name, sum(step.flops for step in steps), seconds)
        return metrics

    def evaluate(self, batch: Batch, loss: Loss, prepare: Prepare | None = None) -> dict[str, float]:
        """The metrics that `update` would give, as means over the whole batch, with no gradient."""
        objective = Objective(loss.parts())
        self._check_outputs(objective.outputs)
        return self._trainer.evaluate(batch, objective, prepare or (lambda _: {})) if len(batch) else {}

    def copy_from(self, other: "Model") -> None:
        """Overwrite this role's weights with a colocated role's current ones."""
        self._check_owns_weights()
        self._num_writes += 1
        self.workers.copy_weights_from(other.workers, other.weights_part)
        self._version += 1

    def init_from(self, other: "Model") -> None:
        """Start from a colocated frozen role's weights, unless this role was restored with changes of its own."""
        self._check_owns_weights()
        if not self._version:
            self.workers.copy_weights_from(other.workers, other.weights_part)

    def begin_step(self, step: int, last_step: float) -> None:
        """Make the learning rate schedule end at `last_step`. Steps before `step` without an update do not count."""
        self._step, self._horizon = step, last_step - max(step - 1 - self._version, 0)
        self._trained_batches = []

    def take_trained_batches(self) -> list[Batch]:
        """The batches of this step's updates."""
        batches, self._trained_batches = self._trained_batches, []
        return batches

    def forward(self, batch: Batch) -> Columns:
        """All per-token outputs, 0 where masked: `log_probs` and `entropy`, or `values`."""
        return {name: batch.masked(values) for name, values in self._forward_unmasked(batch).items()}

    def _forward_unmasked(self, batch: Batch) -> Columns:
        if not len(batch):
            return {name: torch.zeros_like(batch.mask, dtype=torch.float) for name in self._output_names}
        self.flops.record(batch)
        with self._metrics.timed(_FORWARD_TIMERS.get(self.name, self.name)):
            return self.runner.forward(batch.select_columns(["temperature", "token_types", ROUTED_EXPERTS]))

    def hidden_states(self, batch: Batch) -> list[Rows]:
        """The LM head's input for each sequence, by reference. A student takes it as the column `teacher_hidden`."""
        self._check_outputs(["log_probs"])
        self.flops.record(batch)
        with self._metrics.timed(self.name):
            return cast(list[Rows], self.runner.forward(batch.select_columns([]), return_hidden=True)["hidden"])

    def distill_from(
        self, teacher: "Model", beta: float, top_k: int | None = None, min_log_prob: float | None = None
    ) -> None:
        """Copy a teacher's LM head to these workers, which then also output the `divergence` to its distribution."""
        self.workers.copy_teacher_head(teacher.workers, beta, TopK(top_k, min_log_prob) if top_k else None)
        if self.spec.head == "lm":
            self._output_names = (*LM_OUTPUTS, "divergence")

    @property
    def version(self) -> int:
        """The weight version: how many times `update` or `copy_from` has finished. The learning rate follows it."""
        return self._version

    def restore_version(self, version: int) -> None:
        """Take the weight version of a checkpoint that was loaded."""
        self._version = version

    @property
    def num_changes(self) -> int:
        """A counter that rises before any weight changes, so a save can tell if an unfinished step has touched them."""
        return self._num_writes + self._trainer.num_steps_begun

    def _output(self, batch: Batch, name: str) -> Tensor:
        self._check_outputs([name])
        return batch.masked(self._forward_unmasked(batch)[name])

    def _check_owns_weights(self) -> None:
        if self.spec.adapter or self.weights_part != "merged":
            raise UserError(
                f"The {self.name} is a LoRA base, which cannot change. See job.reference(own_weights=True)."
            )

    def _check_outputs(self, wanted: Iterable[str]) -> None:
        if missing := set(wanted) - set(self._output_names):
            available = " and ".join(self._output_names)
            raise UserError(f"The {self.name} gives {available}, not {', '.join(sorted(missing))}.")


def _mean_metrics(steps: list[OptimizerStep], lr: float) -> dict[str, float]:
    """An update's metrics: the mean of each over the optimizer steps that have it."""
    by_name: dict[str, list[float]] = {}
    for step in steps:
        for name, value in step.metrics.items():
            by_name.setdefault(name, []).append(value)
    means = {name: sum(values) / len(values) for name, values in by_name.items()}
    skipped_steps = sum(not math.isfinite(step.metrics["grad_norm"]) for step in steps)
    return {"grad_norm": 0.0, **means, "lr": lr, "skipped_steps": skipped_steps}
