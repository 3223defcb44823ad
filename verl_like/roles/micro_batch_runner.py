"""Running a batch on a role's workers in micro-batches that fit: the token budget, and retries when out of memory."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

from verl_like.algorithms.loss import Objective
from verl_like.batch import Batch
from verl_like.batch.routed_experts import ROUTED_EXPERTS, check_routed_experts
from verl_like.cluster import MicroBatchSpec, WorkerGroup
from verl_like.cluster.group import PlannedBatch
from verl_like.config.keys import AUTO
from verl_like.errors import OutOfMemory, UserError, WorkerLost
from verl_like.roles.by_reference import record_lost_routing
from verl_like.roles.worker import COMPUTED_TOKENS
from verl_like.tracking.recoveries import Recoveries
from verl_like.training.engine import Columns, EngineInfo, ForwardOptions, TrainEngineSpec, WeightsPart
from verl_like.training.memory import MemoryPlan, plan_memory

logger = logging.getLogger(__name__)


class MicroBatchRunner:
    """Dynamic batching for one role: it cuts batches by a token budget, which it chooses from the free memory.

    The gradient does not depend on the cut, so the budget may change at any time.
    """

    def __init__(
        self,
        name: str,
        workers: WorkerGroup,
        spec: TrainEngineSpec,
        *,
        requested_budget: int | str,
        recoveries: Recoveries,
        part: WeightsPart = "merged",
    ) -> None:
        self._name, self._workers, self._spec = name, workers, spec
        self._requested_budget = None if requested_budget == AUTO else int(requested_budget)
        self._recoveries = recoveries
        self._part = part
        by_rank: list[EngineInfo] = workers.info()
        self.info = by_rank[0]
        self._dp_assignments = tuple((rank.dp_rank, rank.is_output_rank) for rank in by_rank)
        text_config = spec.source.config().get_text_config()
        attention_width = 2 * text_config.num_hidden_layers * text_config.hidden_size
        self._linear_to_attention_flops = self.info.active_parameters / attention_width
        self._resumed_budget = math.inf
        self.computed_tokens = 0  # Those that the forward passes with an objective have run so far, on all workers.
        self.plan, self.token_budget = MemoryPlan(0), 0
        self.fit_to_memory()

    def frozen_view(self, name: str, spec: TrainEngineSpec, part: WeightsPart) -> "MicroBatchRunner":
        """A runner of the same LoRA workers, which computes with that part of their weights."""
        view = MicroBatchRunner(
            name,
            self._workers,
            spec,
            requested_budget=self._requested_budget or AUTO,
            recoveries=self._recoveries,
            part=part,
        )
        view.restore_budget(self._resumed_budget)
        return view

    def fit_to_memory(self) -> None:
        """Choose the token budget and activation recomputation for the memory that colocated roles now leave."""
        pool, spec = self._workers.pool, self._spec
        limit = min(self._resumed_budget, self._recoveries.token_budgets.get(self._name, math.inf))
        plan = plan_memory(
            self.info.footprint if spec.optim else replace(self.info.footprint, activations=None),
            others=pool.resident_bytes_of_others(self._workers.name),
            longest=spec.max_seq_len_per_rank,
            platform=pool.platform,
            budget=self._requested_budget,
            recompute=spec.parallel.resolve_recompute(spec.gradient_checkpointing),
            limit=limit,
        )
        if plan == self.plan:
            return
        if spec.optim and plan.recomputed_layers != self.plan.recomputed_layers:
            self._workers.set_recompute(plan.recomputed_layers)
        is_first_plan = not self.plan.token_budget
        self.plan, self.token_budget = plan, plan.token_budget
        if spec.optim and not is_first_plan:
            logger.info(
                "%s, %s: %s", self._name, "now" if limit == plan.token_budget else "beside the other roles", plan
            )

    def restore_budget(self, token_budget: float) -> None:
        """Keep an automatic budget within a checkpoint's, so that a resumed run rounds as the first one did."""
        if self._requested_budget is None:
            self._resumed_budget = token_budget
            self.token_budget = int(min(self.token_budget, token_budget))

    def forward(
        self, batch: Batch | PlannedBatch, objective: Objective | None = None, *, return_hidden: bool = False
    ) -> Columns:
        """The model's per-token outputs, or with an objective its metrics. No gradient."""
        options = ForwardOptions(part=self._part, return_hidden=return_hidden)
        return self._run(self._workers.forward, batch, objective, options)

    def forward_backward(self, batch: Batch | PlannedBatch, objective: Objective) -> Columns:
        """Compute the objective's gradient on the workers, and return its metrics.

        An optimizer step must follow before any other pass, since one that runs out of memory drops the gradient.
        """
        return self._run(self._workers.forward_backward, batch, objective)

    def plan_ahead(self, batch: Batch, objective: Objective | None = None) -> PlannedBatch:
        """Plan and stage a later pass, which then takes the result in place of the batch. It calls no worker."""
        return self._workers.plan(self._with_checked_routing(batch), self._micro_batch_spec(objective))

    def _with_checked_routing(self, batch: Batch) -> Batch:
        if ROUTED_EXPERTS in batch and self._spec.routed_experts == "ignore":
            return batch.select_columns(name for name in batch.names if name != ROUTED_EXPERTS)
        if ROUTED_EXPERTS in batch:
            check_routed_experts(batch)
        return batch

    def _run(
        self,
        method: Callable[..., Columns],
        batch: Batch | PlannedBatch,
        objective: Objective | None,
        *options: ForwardOptions,
    ) -> Columns:
        planned = batch if isinstance(batch, PlannedBatch) else None
        batch = batch.batch if isinstance(batch, PlannedBatch) else self._with_checked_routing(batch)
        while True:
            self.fit_to_memory()
            spec = self._micro_batch_spec(objective)
            if planned is None or planned.spec != spec:  # The budget has changed since.
                planned = self._workers.plan(batch, spec)
            try:
                columns = method(planned, objective.reduce if objective else None, *options)
            except OutOfMemory as error:
                self._halve_budget(batch, error)
                if isinstance(error, WorkerLost):  # The restart keeps the new budget.
                    raise
                continue
            record_lost_routing(columns, self._name, self._recoveries)
            if COMPUTED_TOKENS in columns:
                self.computed_tokens += int(columns.pop(COMPUTED_TOKENS).sum())
            return columns

    def _halve_budget(self, batch: Batch, error: OutOfMemory) -> None:
        """Undo a pass that ran out of memory, and make the next one's micro-batches smaller."""
        if not isinstance(error, WorkerLost):
            self._workers.undo_pass()
        prompts_and_lengths = zip(batch["prompt_ids"], batch.lengths.tolist(), strict=True)
        sequence_lengths = [len(prompt) + length for prompt, length in prompts_and_lengths]
        spec = self._spec
        # Once the budget is below the longest sequence, `auto` recomputes every layer.
        is_auto = spec.optim and spec.parallel.resolve_recompute(spec.gradient_checkpointing) == AUTO
        can_recompute_more = is_auto and self.plan.recomputed_share < 1 and self.token_budget > 1
        if self.token_budget * spec.parallel.cp <= min(sequence_lengths) and not can_recompute_more:
            raise UserError(
                f"The {self._name} is out of memory with one sequence in a micro-batch. Set "
                f"model.enable_gradient_checkpointing=true, or see `verl-like plan`. ({error})"
            ) from None
        self.token_budget = max(min(self.token_budget, sum(sequence_lengths)) // 2, 1)
        self._recoveries.set_token_budget(self._name, self.token_budget)
        remedy = f"Its micro-batches now hold {self.token_budget} tokens"
        self._recoveries.record("out_of_memory", f"The {self._name} ran out of memory: {error}", remedy)

    def _micro_batch_spec(self, objective: Objective | None) -> MicroBatchSpec:
        return MicroBatchSpec(
            token_budget=self.token_budget * self._spec.parallel.cp,
            keep_together="pair" if objective and objective.unit == "pair" else None,
            uses_packing=not self.info.packing_unsupported_reason,
            dp_assignments=self._dp_assignments,
            pp_size=self._spec.parallel.pp,
            linear_to_attention_flops=self._linear_to_attention_flops,
        )
