"""The stream of scored groups that a dataflow trains on."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from verl_like.algorithms.loss import STALE
from verl_like.algorithms.schedules import temperature
from verl_like.batch import Batch
from verl_like.checkpoint.run_directory import RunDirectory
from verl_like.config import Config
from verl_like.config.keys import MOST_SAMPLES
from verl_like.data.prompts import Prompt
from verl_like.errors import ConfigError
from verl_like.sampling.inputs import Inputs
from verl_like.sampling.prompt_order import Draw
from verl_like.sampling.sampler import Group, Sampler
from verl_like.sampling.samples import dump_samples
from verl_like.sampling.source import Answers, Measure, StreamEnded
from verl_like.sampling.staleness import Lookahead
from verl_like.sampling.validation import WorstScores, validate
from verl_like.tracking.metrics import StepMetrics
from verl_like.tracking.summaries import batch_metrics

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 10
_BATCHES_WITH_NO_GROUP = 10  # Once a filter has kept a group, it gives up after so many, or an epoch if that is more.


@dataclass(frozen=True)
class Stream:
    config: Config
    sampler: Sampler
    inputs: Inputs
    metrics: StepMetrics
    directory: RunDirectory
    worst_scores: WorstScores
    n: int = 1
    greedy: bool = False
    filters: tuple[tuple[str, Callable[[Batch], bool]], ...] = ()
    measure: Measure | None = None
    _ahead: Lookahead = field(default_factory=Lookahead, init=False)
    _clocks: dict[str, float] = field(default_factory=dict, init=False)

    def sample(self, n: int | None = None, greedy: bool = False) -> "Stream":
        """Groups of `n` answers (by default `rollout.n`). `greedy` adds `greedy_score` and `greedy_scored`."""
        stream = replace(self, n=self.config.rollout.n if n is None else n, greedy=greedy)
        if not 1 <= stream.n <= MOST_SAMPLES:
            raise ConfigError(f"sample(n={n}) needs at least one sample, and at most {MOST_SAMPLES}.")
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
        rollout, settings = self.sampler.rollout, self.config.rollout
        self._clocks.update(started=time.perf_counter(), busy=rollout.engines.busy_seconds())
        self._ahead.begin_step(rollout.policy.version, settings.max_staleness, total_steps - step)
        batch, position = self._fill(position, step, total_steps)
        self._ahead.forget_before(position)
        rollout.policy.count_passes(batch)
        self._clocks["waited"] = time.perf_counter() - self._clocks["started"]
        ages = batch.masked(rollout.policy.version - batch["version"])
        mean = ages.sum() / batch.mask.sum().clamp(min=1)
        self.metrics.record({"training/staleness/max": ages.max(), "training/staleness/mean": mean})
        if settings.correct_staleness and ages.any():
            batch[STALE] = ages > 0
        return batch, position

    def end_step(self, batch: Batch, step: int) -> None:
        self.metrics.record(batch_metrics(batch))
        if self.directory.dumps:
            dump_samples(batch, step, self.inputs, self.directory)
        self.sampler.rollout.follow()
        engines, seconds = self.sampler.rollout.engines, time.perf_counter() - self._clocks["started"]
        busy = min(engines.busy_seconds() - self._clocks["busy"], seconds)
        idle = {"perf/idle/trainer": self._clocks["waited"] / seconds, "perf/idle/rollout": 1 - busy / seconds}
        self.metrics.record(idle | engines.take_metrics())

    def validate(self, prompts: Sequence[Prompt], step: int) -> tuple[dict[str, float], Answers]:
        return validate(self.config, self.sampler, prompts, self.measure, self.worst_scores)

    def cancel(self) -> None:
        self.sampler.cancel()

    def close(self) -> None:
        self.sampler.close()
        self.sampler.rollout.abandon()

    def _fill(self, position: int, step: int, total_steps: int) -> tuple[Batch, int]:
        """A full batch from the prompts at `position` on, and the position after the last one that it used.

        Groups are taken in the order of their prompts, however long each takes, so that one number says what is done.
        """
        size, rounds = self.config.data.train_batch_size, self.config.algorithm.filter_groups.max_num_gen_batches
        self.metrics.record({"rollout/temperature": temperature(self.config.rollout, step, total_steps)})
        kept: list[Batch] = []
        seen, patience, reported_at = 0, self.inputs.order.epoch_size, -math.inf
        while len(kept) < size:
            limit = rounds * (self.config.data.gen_batch_size or size) if rounds > 0 and self.filters else patience
            if seen >= 3 * size and time.monotonic() > reported_at + _SECONDS_BETWEEN_REPORTS:
                logger.info("Step %d is still filling its batch: %s.", step, self._tally(len(kept), seen))
                reported_at = time.monotonic()
            # As many as the share kept so far suggests. Seeds belong to prompts, so the number changes no sample.
            wanted = min(math.ceil((size - len(kept)) * seen / len(kept)) if kept else size, size, limit - seen)
            draws = self.inputs.order.draws(position, int(wanted))
            if not draws or (len(draws) < size and not self.filters):
                raise self._ended(len(kept), seen, gave_up=seen >= limit)
            # Any later step takes a whole batch at least, which bounds how late a prompt so far ahead is trained.
            self._start(draws, step, total_steps)
            later = self.inputs.order.draws(position, size - len(kept) + self._ahead.steps * size)[size - len(kept) :]
            for ahead, at in enumerate(range(0, len(later), size), 1):
                if len(later) - at >= size:
                    self._start(later[at : at + size], step + ahead, total_steps)
            batch = self._scored([self._ahead.groups[draw.position] for draw in draws])
            if not self.filters:
                return batch, draws[-1].position + 1
            for draw, rows in zip(draws, batch.rows_by("group"), strict=True):
                if len(kept) < size:
                    seen, position = seen + 1, draw.position + 1
                    if self._accepts(group := batch.select(rows)):
                        kept.append(group)
                        patience = seen + max(self.inputs.order.epoch_size, _BATCHES_WITH_NO_GROUP * size)
        self.metrics.record({"training/groups_sampled": seen, "training/groups_rejected": seen - size})
        return Batch.concat(kept), position

    def _accepts(self, group: Batch) -> bool:
        scored = group.select(group["scored"] & (group["branch"] == 0))
        return len(scored) > 0 and all(bool(keep(scored)) for _, keep in self.filters)

    def _start(self, draws: list[Draw], step: int, total_steps: int) -> None:
        """Those that are not under way, at the temperature of the step that is expected to train them."""
        rollout, heat = self.config.rollout, temperature(self.config.rollout, step, total_steps)
        samples = [self.sampler.params(heat, rollout.top_p, rollout.top_k)] * self.n
        new = [draw for draw in draws if draw.position not in self._ahead.groups]
        for group in self.sampler.start(new, samples + [self.sampler.params(0.0)] * self.greedy):
            self._ahead.groups[group.draw.position] = group

    def _scored(self, groups: list[Group]) -> Batch:
        batch, costs = self.sampler.finish(groups)
        for name, amount in costs.items():
            self.metrics.add(name, amount)
        if self.config.reward.overlong_buffer.enable:
            batch["score"] = batch["score"] + self._overlong_penalty(batch) * batch["scored"]
        if self.greedy:
            for name in ("score", "scored"):
                greedy = batch[name][batch["branch"] == 0][self.n :: self.n + 1]
                batch[f"greedy_{name}"] = greedy[batch.episodes // (self.n + 1)]
            batch = batch.select(batch["temperature"] > 0)
        return batch

    def _overlong_penalty(self, batch: Batch) -> Tensor:
        """DAPO's: 0 until the buffer begins, then falling evenly to -factor at the limit. Replies do not count."""
        settings, limit = self.config.reward.overlong_buffer, self.config.data.max_response_length
        buffer, lengths = settings.len or max(limit // 5, 1), batch.action_counts[batch["branch"] == 0][batch.episodes]
        return (-(lengths.double() - (limit - buffer)) / buffer * settings.penalty_factor).clamp(max=0)

    def _tally(self, kept: int, seen: int) -> str:
        rules = " and ".join(name for name, _ in self.filters)
        return f"only {kept} of {seen} groups passed {rules}, and a batch needs {self.config.data.train_batch_size}"

    def _ended(self, kept: int, seen: int, gave_up: bool) -> StreamEnded:
        if not seen:
            return StreamEnded("the data ended (trainer.total_epochs)", is_fault=False)
        tally = self._tally(kept, seen)
        if not gave_up:
            return StreamEnded(
                f"the data ended (trainer.total_epochs) while refilling a batch: {tally}", is_fault=False
            )
        return StreamEnded(
            f"{tally}. The task may be too hard or too easy for the model. Raise rollout.n or "
            "algorithm.filter_groups.max_num_gen_batches, or change the data",
            is_fault=True,
        )
