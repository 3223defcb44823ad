"""The stream of scored groups that a dataflow trains on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from verl_like.algorithms.schedules import temperature
from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.data.order import Draw
from verl_like.data.prompts import Prompt
from verl_like.errors import ConfigError
from verl_like.job.inputs import Inputs
from verl_like.job.sampler import Sampler
from verl_like.job.samples import dump_samples
from verl_like.job.source import Answers, Measure, StreamEnded
from verl_like.job.validation import validate
from verl_like.tracking.metrics import StepMetrics
from verl_like.tracking.summaries import batch_metrics


@dataclass(frozen=True)
class Stream:
    config: Config
    sampler: Sampler
    inputs: Inputs
    metrics: StepMetrics
    n: int = 1
    greedy: bool = False
    filters: tuple[tuple[str, Callable[[Batch], bool]], ...] = ()
    measure: Measure | None = None

    def sample(self, n: int | None = None, greedy: bool = False) -> "Stream":
        """Groups of `n` answers (by default `rollout.n`). With `greedy`, each also gets `greedy_score`."""
        stream = replace(self, n=self.config.rollout.n if n is None else n, greedy=greedy)
        if stream.n < 1:
            raise ConfigError(f"sample(n={n}) needs at least one sample.")
        settings = self.config.algorithm.filter_groups
        if not settings.enable:
            return stream
        column = "acc" if settings.metric == "acc" else "score"
        rule = f"algorithm.filter_groups (their {settings.metric} must differ)"
        return stream.filter(lambda group: group[column].max() > group[column].min(), rule)

    def filter(self, keep: Callable[[Batch], bool], name: str = "the dataflow's filter") -> "Stream":
        """Replace the groups that `keep` rejects by further ones. It sees a group's scored samples."""
        return replace(self, filters=(*self.filters, (name, keep)))

    def measured_by(self, measure: Measure) -> "Stream":
        return replace(self, measure=measure)

    def next_batch(self, position: int, step: int, total_steps: int) -> tuple[Batch, int]:
        batch, position = self._fill(position, step, total_steps)
        oldest = int(batch["version"][batch.mask].min()) if batch.mask.any() else self.sampler.rollout.policy.version
        self.metrics.record({"training/staleness/max": self.sampler.rollout.policy.version - oldest})
        return batch, position

    def end_step(self, batch: Batch, step: int) -> None:
        self.sampler.rollout.follow()
        self.metrics.record(batch_metrics(batch))
        if directory := self.config.trainer.rollout_data_dir:
            dump_samples(batch, Path(directory).expanduser() / f"{step}.jsonl", self.inputs)

    def validate(self, prompts: Sequence[Prompt], step: int) -> tuple[dict[str, float], Answers]:
        return validate(self.config, self.sampler, prompts, self.measure)

    def cancel(self) -> None:
        self.sampler.cancel()

    def _fill(self, position: int, step: int, total_steps: int) -> tuple[Batch, int]:
        """A full batch from the prompts at `position` on, and the position after the last one that it used.

        Prompts that were sampled beyond that are sampled again by the next step, so none is lost or stale.
        """
        size, rounds = self.config.data.train_batch_size, self.config.algorithm.filter_groups.max_num_gen_batches
        heat = temperature(self.config.rollout, step, total_steps)
        self.metrics.record({"rollout/temperature": heat})
        kept: list[Batch] = []
        seen = 0
        while len(kept) < size:
            # With no limit set, a whole epoch without one group to keep ends it.
            limit = rounds * size if rounds > 0 else math.inf if kept else self.inputs.order.epoch_size
            # As many as the share kept so far suggests. Seeds belong to prompts, so the number changes no sample.
            wanted = min(math.ceil((size - len(kept)) * seen / len(kept)) if kept else size, size, limit - seen)
            draws = self.inputs.order.draws(position, int(wanted))
            if not draws or (len(draws) < size and not self.filters):
                raise self._ended(len(kept), seen, gave_up=seen >= limit)
            batch = self._groups(draws, heat)
            if not self.filters:
                return batch, draws[-1].position + 1
            for draw, rows in zip(draws, batch.rows_by("group"), strict=True):
                if len(kept) < size:
                    seen, position = seen + 1, draw.position + 1
                    kept += [group] if self._accepts(group := batch.select(rows)) else []
        self.metrics.record({"training/groups_sampled": seen, "training/groups_rejected": seen - size})
        return Batch.concat(kept), position

    def _accepts(self, group: Batch) -> bool:
        scored = group.select(group["scored"] & (group["branch"] == 0))
        return len(scored) > 0 and all(bool(keep(scored)) for _, keep in self.filters)

    def _groups(self, draws: list[Draw], heat: float) -> Batch:
        rollout = self.config.rollout
        samples = [self.sampler.params(heat, rollout.top_p, rollout.top_k)] * self.n
        batch, costs = self.sampler.groups(draws, samples + [self.sampler.params(0.0)] * self.greedy)
        for name, amount in costs.items():
            self.metrics.add(name, amount)
        if self.config.reward.overlong_buffer.enable:
            batch["score"] = batch["score"] + self._overlong_penalty(batch) * batch["scored"]
        if self.greedy:
            greedy = batch["score"][batch["branch"] == 0][self.n :: self.n + 1]
            batch["greedy_score"] = greedy[batch.episodes // (self.n + 1)]
            batch = batch.select(batch["temperature"] > 0)
        return batch

    def _overlong_penalty(self, batch: Batch) -> Tensor:
        """DAPO's: 0 until the buffer begins, then falling evenly to -factor at the limit."""
        settings, limit = self.config.reward.overlong_buffer, self.config.data.max_response_length
        buffer, lengths = settings.len or max(limit // 5, 1), batch.lengths[batch["branch"] == 0][batch.episodes]
        return (-(lengths.double() - (limit - buffer)) / buffer * settings.penalty_factor).clamp(max=0)

    def _ended(self, kept: int, seen: int, gave_up: bool) -> StreamEnded:
        if not seen:
            return StreamEnded("the data ended (trainer.total_epochs)", is_fault=False)
        rules = " and ".join(name for name, _ in self.filters)
        tally = f"only {kept} of {seen} groups passed {rules}, and a batch needs {self.config.data.train_batch_size}"
        if not gave_up:
            return StreamEnded(
                f"the data ended (trainer.total_epochs) while refilling a batch: {tally}", is_fault=False
            )
        return StreamEnded(
            f"{tally}. The task may be too hard or too easy for the model. Raise rollout.n or "
            "algorithm.filter_groups.max_num_gen_batches, or change the data",
            is_fault=True,
        )
