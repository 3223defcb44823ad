"""Actor, critic, reference and any other model: one role, with a head and perhaps an optimizer."""

import copy
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from verl_like.algorithms.loss import METRIC, STALE, Loss, Objective
from verl_like.algorithms.rollout_correction import mismatch_metrics, note_mean_weight
from verl_like.algorithms.schedules import learning_rate
from verl_like.batch import Batch
from verl_like.cluster import Pool, Split, WorkerGroup
from verl_like.cluster.rank import collective_timeout
from verl_like.config.keys import AUTO
from verl_like.config.schema import FrozenConfig, TrainedConfig
from verl_like.errors import OutOfMemory, UserError, WorkerLost
from verl_like.models.expert_parallel import load_metrics
from verl_like.models.lm_head.outputs import LANGUAGE_OUTPUTS, WANTS_HIDDEN
from verl_like.roles.worker import ModelWorker
from verl_like.tracking.metrics import StepMetrics
from verl_like.training.engine import WITHOUT_ADAPTER, Columns, EngineFacts, EngineSpec, Part
from verl_like.training.memory import MemoryPlan, plan_memory

logger = logging.getLogger(__name__)

Prepare = Callable[[Batch], Mapping[str, Tensor]]
"""Further columns for a mini-batch, worked out just before its step."""

_MOST_SKIPS_IN_A_ROW = 3
_FORWARD_TIMERS = {
    "actor": "old_log_prob",
    "reference": "ref",
    "critic": "values",
    "scorer": "reward_model",
}  # verl's names


class Model:
    def __init__(
        self, name: str, pool: Pool, spec: EngineSpec, config: FrozenConfig, total_steps: int, metrics: StepMetrics
    ) -> None:
        self.name, self.spec, self._config, self._total_steps, self._metrics = name, spec, config, total_steps, metrics
        spec.layout.check(spec.source.config())
        logger.info("Loading the %s from %s", name, spec.source.path)
        self.workers = WorkerGroup(pool, name, ModelWorker, replace(spec, timeout=collective_timeout(pool.timeout)))
        facts: list[EngineFacts] = self.workers.facts()
        self._facts, self._seats = facts[0], tuple((rank.data_rank, rank.answers) for rank in facts)
        self.dtype, shape = self._facts.dtype, spec.source.config().get_text_config()
        self._keys_to_a_token = self._facts.active_parameters / (2 * shape.num_hidden_layers * shape.hidden_size)
        pool.resident[self.workers.name] = self._facts.footprint.idle
        self._plan, self._saved_budget, self.token_budget = MemoryPlan(0, False), math.inf, 0
        self._fit_to_device()
        self.version = 0  # Counts calls that may have changed the weights. The learning rate follows it.
        self.changes = 0  # Counts each optimizer step too, as it begins.
        self.part: Part = "merged"
        self._skips_in_a_row, self._has_teacher = 0, False
        logger.info(
            "%s: %.3g M parameters in %s on %d worker(s), %s",
            *(name, self._facts.parameters / 1e6, self._facts.dtype, pool.size, self._plan),
        )
        if self._facts.obstacle:
            logger.warning("The %s takes plain rows, which is slower: %s.", name, self._facts.obstacle)

    def _fit_to_device(self) -> None:
        """Choose the token budget and recomputation for the room that the pool's other roles leave, as they come."""
        pool, layout, asked = self.workers.pool, self.spec.layout, self._config.ppo_max_token_len_per_gpu
        role = self._facts.footprint if self.spec.optim else replace(self._facts.footprint, activations=None)
        plan = plan_memory(
            role,
            others=sum(size for name, size in pool.resident.items() if name != self.workers.name),
            longest=self.spec.longest_share,
            platform=pool.platform,
            budget=None if asked == AUTO else int(asked),
            recompute=layout.recompute(self.spec.gradient_checkpointing),
        )
        if plan == self._plan:
            return
        if self.spec.optim and plan.gradient_checkpointing != self._plan.gradient_checkpointing:
            self.workers.set_recompute(plan.gradient_checkpointing)
        is_first, self._plan = not self._plan.token_budget, plan
        after_failure = self._metrics.recoveries.token_budgets.get(self.name, math.inf)
        self.token_budget = int(min(plan.token_budget, self._saved_budget, after_failure))
        if not is_first and self.spec.optim:
            logger.info("%s, beside the other roles: %s", self.name, replace(plan, token_budget=self.token_budget))

    def without_adapter(self, name: str) -> "Model":
        """A frozen role that takes no memory: these workers, with the adapter off."""
        base = copy.copy(self)
        base.name, base.part, base.version = name, "base", 0
        base._config = FrozenConfig(ppo_max_token_len_per_gpu=self._config.ppo_max_token_len_per_gpu)
        base.spec = replace(self.spec, optim=None, adapter=None)
        return base

    def forward(self, batch: Batch) -> Columns:
        """Per token, and 0 where masked: `log_probs` and `entropy` at each sample's temperature, or `values`."""
        self.count_passes(batch)
        with self._metrics.timed(_FORWARD_TIMERS.get(self.name, self.name)):
            return self.outputs(batch)

    def outputs(self, batch: Batch) -> Columns:
        """As `forward`, without counting towards its time."""
        outputs = self._within_memory(self.workers.forward, batch.only(["temperature", "token_types"]))
        return {name: batch.masked(values) for name, values in outputs.items()}

    def hidden_states(self, batch: Batch) -> Tensor:
        """Per token, what the head reads. A model that is to `learn_from` this one takes them as `teacher_hidden`."""
        self._check_head(["log_probs"])
        asked = batch.only([])
        asked[WANTS_HIDDEN] = torch.ones_like(batch.lengths, dtype=torch.bool)
        self.count_passes(batch)
        with self._metrics.timed(self.name):
            return self._within_memory(self.workers.forward, asked)["hidden"]

    def count_passes(self, batch: Batch, passes: int = 1) -> float:
        """The operations of so many products with each weight. Their time at the peak rate adds to the step's floor."""
        tokens = batch.token_count + sum(map(len, set(batch["prompt_ids"])))
        flops = 2 * passes * self._facts.active_parameters * tokens
        if self._facts.peak_flops:
            self._metrics.add("perf/floor_s", flops / self._facts.peak_flops / self.workers.pool.size)
        return flops

    def learn_from(self, teacher: "Model", beta: float) -> None:
        """Take a copy of the teacher's head, for the output `divergence`."""
        self.workers.learn_from(teacher.workers, beta)
        self._has_teacher = True

    def log_probs(self, batch: Batch) -> Tensor:
        return self._output(batch, "log_probs")

    def values(self, batch: Batch) -> Tensor:
        return self._output(batch, "values")

    def _output(self, batch: Batch, name: str) -> Tensor:
        self._check_head([name])
        return self.forward(batch)[name] if len(batch) else torch.zeros_like(batch.mask, dtype=torch.float)

    def update(self, batch: Batch, loss: Loss, prepare: Prepare | None = None) -> dict[str, float]:
        """One optimizer step per mini-batch and epoch. Returns the metrics, which are also logged.

        A loss that compares with the policy that drew the batch gets `old_log_probs`; they stay in the batch.
        """
        config, objective = self._config, Objective(loss.parts())
        if not isinstance(config, TrainedConfig):
            raise UserError(f"The {self.name} is frozen. Build it with job.model(name, train=...) to update it.")
        self._check_head(objective.outputs)
        lr = learning_rate(config.optim, self.version, self._total_steps)
        started, preparing = time.perf_counter(), StepMetrics()

        def columns(mini: Batch) -> Mapping[str, Tensor]:
            with preparing.timed("apart"):
                return prepare(mini) if prepare else {}

        steps = self._optimize(batch, objective, config, lr, columns) if len(batch) else []
        seconds = time.perf_counter() - started - sum(preparing.take().values())
        self._metrics.add(f"timing_s/update_{self.name}", seconds)
        self.version, self.changes = self.version + 1, self.changes + 1

        by_name = {name: [step[name] for step in steps if name in step] for step in steps for name in step}
        metrics = {"grad_norm": 0.0} | {name: sum(values) / len(values) for name, values in by_name.items()}
        metrics |= {"lr": lr, "skipped_steps": sum(not math.isfinite(step["grad_norm"]) for step in steps)}
        flops = metrics.pop("flops", 0) * len(steps)
        self._metrics.record({f"{self.name}/{name}": value for name, value in metrics.items()})
        if self._facts.peak_flops:
            available = seconds * self._facts.peak_flops * self.workers.pool.size
            self._metrics.record({f"perf/mfu/{self.name}": flops / available if steps else 0.0})
        return metrics

    def evaluate(self, batch: Batch, loss: Loss, prepare: Prepare | None = None) -> dict[str, float]:
        """The metrics of `update`, as means over the whole batch, with no gradient."""
        objective, totals = Objective(loss.parts()), Counter[str]()
        self._check_head(objective.outputs)
        objective.weigh(batch := batch.only(batch.names))
        for of_current in (False, True):
            note_mean_weight(objective, batch, self.log_probs, of_current)
        for mini in map(batch.select, self._mini_batches(batch, objective)):
            columns = self._within_memory(
                self.workers.forward, _sent(mini, prepare(mini) if prepare else {}), objective
            )
            totals.update({name.removeprefix(METRIC): c.sum().item() for name, c in columns.items() if METRIC in name})
        return dict(totals)

    def _mini_batches(self, batch: Batch, objective: Objective) -> list[list[int]]:
        whole = "pair" if objective.unit == "pair" else "group" if "group" in batch else "prompt_ids"
        groups = batch.rows_by(whole)
        size = self._config.ppo_mini_batch_size if isinstance(self._config, TrainedConfig) else len(groups)
        return [[row for group in groups[at : at + size] for row in group] for at in range(0, len(groups), size)]

    def _optimize(
        self, batch: Batch, objective: Objective, config: TrainedConfig, lr: float, prepare: Prepare
    ) -> list[dict[str, float]]:
        note_mean_weight(objective, batch, self.log_probs, of_current=False)
        parts = self._mini_batches(batch, objective)
        minis = list(map(batch.select, parts))
        # The first mini-batch needs no pass of its own for these: it meets the weights that drew it.
        is_weighed = STALE in batch and any(loss.on_policy for _, loss in objective.parts())
        if (objective.uses_old_log_probs or is_weighed) and self.spec.head == "lm" and "old_log_probs" not in batch:
            for mini in minis[1:]:
                mini["old_log_probs"] = self.log_probs(mini)
        for mini in minis:
            objective.weigh(mini)
        steps = [
            self._step(mini, prepare(mini), objective, lr, mini is minis[0])
            for _ in range(config.ppo_epochs)
            for mini in minis
        ]

        known = [mini for mini in minis if "old_log_probs" in mini]
        if self.name == "actor" and known:
            old = torch.cat([mini["old_log_probs"] for mini in known])
            if len(known) == len(minis):
                order = batch.tokens_of(batch.lengths.new_tensor([row for rows in parts for row in rows]))
                batch["old_log_probs"] = batch.masked(torch.zeros_like(old).index_copy(0, order, old))
            if "rollout_log_probs" in batch and (mask := torch.cat([mini.mask for mini in known])).any():
                engine = torch.cat([mini["rollout_log_probs"] for mini in known])
                self._metrics.record(mismatch_metrics(old[mask], engine[mask]))
        return steps

    def _step(
        self, mini: Batch, more: Mapping[str, Tensor], objective: Objective, lr: float, is_first: bool
    ) -> dict[str, float]:
        note_mean_weight(objective, sent := _sent(mini, more), self.log_probs, of_current=True)
        # A group with no gradient is only run forward, for the metrics. Its tokens are already in the weights.
        idle = (objective.idle(sent) & (not self.spec.layout.has_router_loss)).tolist()
        groups = mini.rows_by("pair" if objective.unit == "pair" else "prompt_ids")
        moving = [row for rows in groups if not all(idle[row] for row in rows) for row in rows]
        resting = sorted(set(range(len(mini))) - set(moving))

        both = 2 if self.spec.adapter else 3  # A frozen matrix needs no product for its own gradient.
        totals: dict[str, float] = {"flops": 0.0}
        log_probs = torch.zeros_like(mini.mask, dtype=torch.float)
        for rows, run, passes in ((resting, self.workers.forward, 1), (moving, self.workers.forward_backward, both)):
            if not rows:
                continue
            part = sent.select(rows)
            for name, values in self._within_memory(run, part, objective).items():
                if name == "log_probs":
                    log_probs[mini.tokens_of(mini.lengths.new_tensor(rows))] = values
                else:
                    totals[name.removeprefix(METRIC)] = totals.get(name.removeprefix(METRIC), 0) + values.sum().item()
            totals["flops"] += self.count_passes(part, passes)
        if is_first and self.spec.head == "lm" and "old_log_probs" not in mini:
            mini["old_log_probs"] = log_probs

        self.changes += 1
        norms, peaks, loads = zip(*self.workers.step(lr), strict=True)
        self._metrics.record({"perf/max_memory_allocated_gb": max(peaks) / 2**30})
        self._note_norm(norms[0])
        return totals | load_metrics(loads) | {"grad_norm": norms[0]}

    def _within_memory(self, run: Callable[..., Columns], batch: Batch, objective: Objective | None = None) -> Columns:
        """Out of memory, halve the micro-batches. The gradient is the same, so the work is simply done again."""
        if self.part == "base":
            batch[WITHOUT_ADAPTER] = torch.ones_like(batch.lengths, dtype=torch.bool)
        self._fit_to_device()
        while True:
            try:
                return run(batch, self._split(objective), *([objective.reduce] if objective else []))
            except OutOfMemory as error:
                rows = [
                    len(ids) + length for ids, length in zip(batch["prompt_ids"], batch.lengths.tolist(), strict=True)
                ]
                if self.token_budget * self.spec.layout.context <= min(rows):
                    raise UserError(
                        f"The {self.name} is out of memory with one sequence in a micro-batch. Set "
                        f"model.enable_gradient_checkpointing=true, or see `verl-like plan`. ({error})"
                    ) from None
                self.token_budget = max(min(self.token_budget, sum(rows)) // 2, 1)
                self._metrics.recoveries.token_budgets[self.name] = self.token_budget
                remedy = f"Its micro-batches now hold {self.token_budget} tokens"
                self._metrics.recoveries.note("out_of_memory", f"The {self.name} ran out of memory: {error}", remedy)
                if self.workers.pool.size > 1:
                    raise WorkerLost("The other workers wait in a collective that cannot be finished.") from None

    def _note_norm(self, norm: float) -> None:
        self._skips_in_a_row = 0 if math.isfinite(norm) else self._skips_in_a_row + 1
        if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise UserError(
                f"The {self.name}'s gradient was not finite {self._skips_in_a_row} times in a row, and none was "
                "applied. Check the loss and the scale of the rewards, or lower the learning rate."
            )
        if self._skips_in_a_row:
            logger.warning("The %s's gradient is not finite, so this optimizer step is skipped.", self.name)

    def copy_from(self, other: "Model") -> None:
        """Take another role's current weights."""
        if self.spec.adapter or self.part == "base":
            raise UserError(
                f"The {self.name} is a LoRA base, which cannot change. See job.reference(own_weights=True)."
            )
        self.changes += 1
        self.workers.take_weights(other.workers, other.part)
        self.version += 1

    def save(self, directory: Path, wait: bool = True) -> dict[str, Any]:
        """Weights that never changed are not written. Returns what `load` needs beside them."""
        self._fit_to_device()
        has_weights = bool(self.version or self.spec.optim)
        if has_weights:
            self.workers.save(directory)
            if wait:
                self.await_save(threading.Event())
        return {
            "has_weights": has_weights,
            "version": self.version,
            "token_budget": self.token_budget,
            "backend": self.spec.layout.backend,
        }

    def export(self, directory: Path) -> None:
        """What a checkpoint has for `from_pretrained`, without the state."""
        self.workers.save(directory, False)
        self.await_save(threading.Event())

    def await_save(self, abandoned: threading.Event) -> None:
        """Any thread may call this, while the workers are busy with other calls."""
        deadline = time.monotonic() + self.workers.pool.timeout
        while True:
            ranks = self.workers.peek("save_outcome")
            if all(done for done, _ in ranks):
                break
            if abandoned.wait(0.01 if self.workers.pool.size == 1 else 0.05) or time.monotonic() > deadline:
                raise OSError(f"the {self.name}'s workers did not finish writing")
        if faults := [fault for _, fault in ranks if fault]:
            raise OSError(faults[0])

    def load(self, directory: Path, state: dict[str, Any]) -> None:
        if state["has_weights"]:
            if (backend := state["backend"]) != self.spec.layout.backend:
                raise UserError(
                    f"{directory} was saved by {backend}. Set {self.spec.layout.role}.strategy={backend} to resume, or "
                    f"start a new run from its weights with model.path={directory / 'huggingface'}."
                )
            self.workers.load(directory)
        self.version = state["version"]
        if self._config.ppo_max_token_len_per_gpu == AUTO:
            self._saved_budget = state["token_budget"]
            self.token_budget = min(self.token_budget, state["token_budget"])

    def _split(self, objective: Objective | None = None) -> Split:
        pairs = objective is not None and objective.unit == "pair"
        layout, together = self.spec.layout, "pair" if pairs else None
        budget, packs = self.token_budget * layout.context, not self._facts.obstacle
        return Split(budget, together, packs, self._seats, layout.stages, self._keys_to_a_token)

    def _check_head(self, wanted: Iterable[str]) -> None:
        has = (*LANGUAGE_OUTPUTS, *["divergence"] * self._has_teacher) if self.spec.head == "lm" else ("values",)
        if missing := set(wanted) - set(has):
            raise UserError(f"The {self.name} gives {' and '.join(has)}, not {', '.join(sorted(missing))}.")


def _sent(batch: Batch, more: Mapping[str, Tensor]) -> Batch:
    """Text stays with the controller."""
    sent = batch.only(name for name in batch.names if isinstance(batch[name], Tensor))
    for name, column in more.items():
        sent[name] = column
    return sent
