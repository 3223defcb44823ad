"""Stream: the scored groups of rollouts that an RL dataflow trains on, with DAPO's dynamic sampling as a filter."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, NamedTuple

from verl_like.algorithms.reward_shaping import extract_greedy_baseline, overlong_penalty
from verl_like.algorithms.rollout_correction import STALE_COLUMN
from verl_like.algorithms.schedules import compute_temperature
from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.config.keys import MAX_SAMPLES
from verl_like.config.sections.data import is_supervised
from verl_like.data.prompts import Prompt
from verl_like.errors import ConfigError, UserError
from verl_like.rewards.function import Reward
from verl_like.roles import Model
from verl_like.rollout.requests import SamplingParams
from verl_like.sampling.episode_runner import EpisodeRunner, Group
from verl_like.sampling.generate import GenerateCalls, GeneratedBatch, PromptLike, PromptReader, TokenIds, list_prompts
from verl_like.sampling.horizon import estimate_last_step
from verl_like.sampling.source import Measure, StreamEnded, ValGenerations, check_has_prompts, check_stream_name
from verl_like.sampling.staleness import InFlightGroups
from verl_like.sampling.state import Draw, StreamState
from verl_like.sampling.validation import validate
from verl_like.tracking.data_metrics import compute_data_metrics
from verl_like.tracking.metrics import StepMetrics

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 10
_MAX_BATCHES_REJECTED = 10  # Once a filter has kept a group, it gives up after so many, or an epoch if that is more.


class GroupFilter(NamedTuple):
    """A rule by which groups are kept, and its name in messages."""

    name: str
    keep: Callable[[Batch], bool]


class _IdleTimer:
    """Measures the shares of a step in which the trainer waits for samples, and the engines have no request."""

    def start(self, busy_seconds: float) -> None:
        self._started, self._busy_at_start = time.perf_counter(), busy_seconds

    def batch_is_ready(self) -> None:
        self._waited = time.perf_counter() - self._started

    def stop(self, busy_seconds: float) -> dict[str, float]:
        seconds = time.perf_counter() - self._started
        busy = min(busy_seconds - self._busy_at_start, seconds)
        return {"perf/idle/trainer": self._waited / seconds, "perf/idle/rollout": 1 - busy / seconds}


@dataclass(frozen=True, kw_only=True)
class Stream:
    """A BatchSource of a policy's scored rollouts, from `job.rollout(policy)`.

    `sample`, `filter` and `measured_by` return changed copies, which share the position in the data. `generate`
    samples from the dataflow's own prompts.
    """

    config: Config
    episode_runner: EpisodeRunner
    state: StreamState
    get_state: Callable[[str], StreamState]
    metrics: StepMetrics
    prompt_reader: PromptReader
    generate_calls: GenerateCalls
    n: int = 1
    greedy: bool = False
    filters: tuple[GroupFilter, ...] = ()
    measure: Measure | None = None
    _in_flight: InFlightGroups = field(default_factory=InFlightGroups, init=False)
    _idle_timer: _IdleTimer = field(default_factory=_IdleTimer, init=False)

    def sample(self, n: int | None = None, greedy: bool = False) -> "Stream":
        """Groups of `n` responses (by default `rollout.n`). `greedy` adds `greedy_score` and `greedy_scored`."""
        stream = replace(self, n=group_size(self.config, n), greedy=greedy)
        settings = self.config.algorithm.filter_groups
        if not settings.enable:
            return stream
        column = "acc" if settings.metric == "acc" else "score"
        name = f"algorithm.filter_groups (their {settings.metric} must differ)"
        return stream.filter(lambda group: group[column].max() > group[column].min(), name)

    def filter(self, keep: Callable[[Batch], bool], name: str = "the dataflow's filter") -> "Stream":
        """Dynamic sampling: groups that `keep` rejects are replaced by further ones. It sees their scored samples."""
        return replace(self, filters=(*self.filters, GroupFilter(name, keep)))

    def measured_by(self, measure: Measure) -> "Stream":
        """Log `measure` of each validation batch too, under `validation/`."""
        return replace(self, measure=measure)

    def named(self, name: str) -> "Stream":
        """The same stream under another name in metrics and dumps, with a position and seeds of its own."""
        return replace(self, state=self.get_state(check_stream_name(name)))

    def generate(
        self,
        prompts: Iterable[PromptLike],
        n: int = 1,
        reward: Reward | None = None,
        *,
        prefixes: Iterable[TokenIds] | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        name: str | None = None,
    ) -> Batch:
        """Sample a group of `n` responses to each prompt with the policy's current weights, prompt by prompt.

        A prompt is text, a list of messages, a row or token ids. `reward` scores the responses. Without it the run's
        own rewards score those to rows, and the others stay unscored. Every response to prompt i begins with the token
        ids `prefixes[i]`, which are masked. `name` is the batch's stream in metrics and dumps.
        """
        listed, calls, runner = list_prompts(prompts), self.generate_calls, self.episode_runner
        params = self._generate_params(temperature, max_tokens)
        sampling_params = [params] * group_size(self.config, n, "generate")
        name = name if name is None else check_stream_name(name)
        draws = calls.draw(
            self.model.name,
            self.prompt_reader.read(listed, uses_run_rewards=reward is None),
            self.prompt_reader.read_prefixes(
                [()] * len(listed) if prefixes is None else prefixes, len(listed), params.max_tokens
            ),
            is_scored=[isinstance(prompt, Mapping) for prompt in listed],
        )
        with calls.interruptible():
            batch, sampling_metrics = runner.finish(runner.start(draws, sampling_params, reward))
        if reward is None:
            self._penalize_overlong(batch)
        if not params.temperature:  # A greedy response's log-probs are at temperature 1.
            batch["temperature"] = batch["temperature"] + 1
        if len(batch):
            self.model.flops.record(batch)
            calls.add(GeneratedBatch(policy=self.model.name, name=name, batch=batch, sampling_metrics=sampling_metrics))
        return batch

    def _generate_params(self, temperature: float | None, max_tokens: int | None) -> SamplingParams:
        settings, limit = self.config.rollout, self.config.data.max_response_length
        if temperature is None:
            temperature = self.generate_calls.temperature or settings.temperature
        if not _is_within(temperature, Real, 0, sys.float_info.max):
            raise ConfigError(f"generate(temperature={temperature!r}) needs a number, from 0 for greedy decoding.")
        if max_tokens is not None and not _is_within(max_tokens, Integral, 1, limit):
            raise ConfigError(
                f"generate(max_tokens={max_tokens!r}) must be from 1 to data.max_response_length={limit}."
            )
        params = self.episode_runner.params(float(temperature), settings.top_p, settings.top_k, settings.min_p)
        return replace(params, max_tokens=int(max_tokens or limit))

    @property
    def model(self) -> Model:
        return self.episode_runner.rollout.policy

    def check_has_data(self) -> None:
        if is_supervised(self.config.data):
            raise UserError(
                f"data.kind={self.config.data.kind} is supervised data. Use job.examples, or data.kind=prompts."
            )
        if not self.config.trainer.val_only:
            check_has_prompts(self.state)
            self.prompt_reader.check_data_is_scorable()

    def estimate_last_step(self, num_steps: int, total_steps: int) -> float:
        batch_size, is_filtered = self.config.data.train_batch_size, bool(self.filters)
        return estimate_last_step(
            self.state, num_steps=num_steps, total_steps=total_steps, batch_size=batch_size, is_filtered=is_filtered
        )

    def next_batch(self, step: int, total_steps: int) -> Batch:
        rollout, settings = self.episode_runner.rollout, self.config.rollout
        self._idle_timer.start(rollout.fleet.busy_seconds())
        self._in_flight.begin_step(rollout.policy.version, settings.max_staleness, total_steps - step)
        self.state.consume(0)  # A step that was dropped used none.
        last_step = self.estimate_last_step(step - 1, total_steps)
        self.metrics.record({"rollout/temperature": compute_temperature(settings, step, last_step)})
        batch, used = self._fill_batch(step, last_step)
        self.state.consume_draws(used)
        self._in_flight.forget(used)
        rollout.policy.flops.record(batch)
        self._idle_timer.batch_is_ready()
        self._mark_off_policy_tokens(batch)
        return batch

    def end_step(self, batch: Batch) -> None:
        rollout = self.episode_runner.rollout
        self.metrics.add_all(compute_data_metrics(batch))
        if not rollout.fleet.is_time_shared:  # Or the next policy's turn would undo it.
            rollout.sync_weights()
        self.metrics.record(self._idle_timer.stop(rollout.fleet.busy_seconds()) | rollout.fleet.take_metrics())

    def validate(self, prompts: Sequence[Prompt], step: int) -> tuple[dict[str, float], ValGenerations]:
        return validate(self.config, self.episode_runner, prompts, measure=self.measure, worst=self.state.worst_scores)

    def _fill_batch(self, step: int, last_step: float) -> tuple[Batch, list[Draw]]:
        """A full batch of groups that pass the filters, and the draws that it took, the rejected ones included."""
        batch_size, epoch_size = self.config.data.train_batch_size, self.state.order.epoch_size
        kept: list[Batch] = []
        used: list[Draw] = []
        upcoming: list[Draw] = []  # The first draws that are not used, as far as later steps may start them.
        give_up_after, reported_at = epoch_size, -math.inf
        while (num_missing := batch_size - len(kept)) > 0:
            max_draws, num_seen = self._max_draws_per_step or give_up_after, len(used)
            if num_seen >= 3 * batch_size and time.monotonic() > reported_at + _SECONDS_BETWEEN_REPORTS:
                logger.info(
                    "Step %d is still filling its batch: %s.", step, self._describe_filtering(len(kept), num_seen)
                )
                reported_at = time.monotonic()
            num_wanted = batch_size * (1 + self._in_flight.steps_ahead) - len(upcoming)
            upcoming += self.state.peek(num_wanted, skip=num_seen + len(upcoming))
            # As many as the pass rate so far suggests. Seeds belong to draws, so the number changes no sample.
            estimate = math.ceil(num_missing * num_seen / len(kept)) if kept else batch_size
            draws = upcoming[: min(estimate, batch_size, max_draws - num_seen)]
            if not draws or (len(draws) < batch_size and not self.filters):
                raise self._ended(len(kept), num_seen, gave_up=num_seen >= max_draws)
            self._start_groups(draws, step, last_step)
            self._start_later_steps(upcoming[num_missing:], step, last_step)
            groups = self._choose_groups(upcoming, len(draws), num_seen)
            batch = self._finish_groups(groups)
            if not self.filters:
                return batch, [group.draw for group in groups]
            for group, rows in zip(groups, batch.rows_by("group"), strict=True):
                if len(kept) < batch_size:
                    used.append(group.draw)
                    if self._passes_filters(samples := batch.select(rows)):
                        kept.append(samples)
                        give_up_after = len(used) + max(epoch_size, _MAX_BATCHES_REJECTED * batch_size)
            just_used = {draw.number for draw in used[num_seen:]}
            upcoming = [draw for draw in upcoming if draw.number not in just_used]
        self.metrics.record({"training/groups_sampled": len(used), "training/groups_rejected": len(used) - batch_size})
        return Batch.concat(kept), used

    def _choose_groups(self, upcoming: list[Draw], count: int, num_seen: int) -> list[Group]:
        """The next `count` groups: without staleness those of the next draws, and with it those that finish first.

        No draw overtakes one of an earlier epoch, so each epoch trains on each prompt once.
        """
        left_in_epoch = (self.state.left_in_epoch - num_seen - 1) % self.state.order.epoch_size + 1
        groups = self._in_flight.get(upcoming[: max(count, left_in_epoch)])
        if not self._in_flight.steps_ahead or len(groups) == count:
            return groups[:count]
        with self.metrics.timed("gen"):
            waiting = self._in_flight.wait_for_first(groups, count, self.config.data.train_batch_size)
            return self.episode_runner.wait_for(waiting)

    @property
    def _max_draws_per_step(self) -> int | None:
        """The limit that `max_num_gen_batches` sets, if it sets one."""
        data, rounds = self.config.data, self.config.algorithm.filter_groups.max_num_gen_batches
        return rounds * (data.gen_batch_size or data.train_batch_size) if rounds > 0 and self.filters else None

    def _passes_filters(self, group: Batch) -> bool:
        scored = group.select(group["scored"] & (group["branch"] == 0))
        return len(scored) > 0 and all(bool(each.keep(scored)) for each in self.filters)

    def _start_later_steps(self, later: list[Draw], step: int, last_step: float) -> None:
        """Start the groups of the steps within the staleness bound, from the draws after those that this one needs.

        Each later step takes at least a whole batch, so together they can train on all of these in time.
        """
        batch_size = self.config.data.train_batch_size
        for ahead in range(self._in_flight.steps_ahead):
            draws = later[ahead * batch_size : (ahead + 1) * batch_size]
            if len(draws) == batch_size:
                self._start_groups(draws, step + 1 + ahead, last_step)

    def _start_groups(self, draws: list[Draw], step: int, last_step: float) -> None:
        """Start those that are not in flight, at the temperature of the step that is expected to train on them."""
        settings = self.config.rollout
        temperature = compute_temperature(settings, step, last_step)
        params = self.episode_runner.params(temperature, settings.top_p, settings.top_k, settings.min_p)
        sampling_params = [params] * self.n
        if self.greedy:
            sampling_params.append(self.episode_runner.params(0.0))
        self._in_flight.add(self.episode_runner.start(self._in_flight.not_started(draws), sampling_params))

    def _finish_groups(self, groups: list[Group]) -> Batch:
        """Wait for the groups and their scores, and shape the rewards."""
        batch, sampling_metrics = self.episode_runner.finish(groups)
        self.metrics.add_all(sampling_metrics)
        self._penalize_overlong(batch)
        return extract_greedy_baseline(batch, self.n) if self.greedy else batch

    def _penalize_overlong(self, batch: Batch) -> None:
        if (overlong := self.config.reward.overlong_buffer).enable:
            max_length = self.config.data.max_response_length
            penalty = overlong_penalty(
                batch, max_length, overlong.len or max(max_length // 5, 1), overlong.penalty_factor
            )
            batch["score"].add_(penalty * batch["scored"])  # Assigning the column would score the unscored.

    def _mark_off_policy_tokens(self, batch: Batch) -> None:
        """Log the tokens' staleness, and mark those of older weights for truncated importance sampling."""
        staleness = (self.episode_runner.rollout.policy.version - batch["version"]).masked_fill_(~batch.mask, 0)
        mean = staleness.sum() / batch.mask.count_nonzero().clamp(min=1)
        self.metrics.record({"training/staleness/max": staleness.max(), "training/staleness/mean": mean})
        if self.config.rollout.correct_staleness and staleness.any():
            batch[STALE_COLUMN] = staleness > 0

    def _describe_filtering(self, num_kept: int, num_seen: int) -> str:
        names, batch_size = " and ".join(each.name for each in self.filters), self.config.data.train_batch_size
        return f"only {num_kept} of {num_seen} groups passed {names}, and a batch needs {batch_size}"

    def _ended(self, num_kept: int, num_seen: int, gave_up: bool) -> StreamEnded:
        if not num_seen:
            return StreamEnded("the data ended (trainer.total_epochs)", is_error=False)
        progress = self._describe_filtering(num_kept, num_seen)
        if not gave_up:
            return StreamEnded(
                f"the data ended (trainer.total_epochs) while refilling a batch: {progress}", is_error=False
            )
        return StreamEnded(
            f"{progress}. The task may be too hard or too easy for the model. Raise rollout.n or "
            "algorithm.filter_groups.max_num_gen_batches, or change the data",
            is_error=True,
        )


def group_size(config: Config, n: int | None, method: str = "sample") -> int:
    """The checked `n` of `sample` or `generate`, which is by default `rollout.n`."""
    size = config.rollout.n if n is None else n
    if not _is_within(size, Integral, 1, MAX_SAMPLES):
        raise ConfigError(f"{method}(n={n!r}) needs at least one sample, and at most {MAX_SAMPLES}.")
    return int(size)


def _is_within(value: Any, kind: type, lowest: float, highest: float) -> bool:
    """Whether a dataflow's argument is a number of this kind, NumPy's included, in a closed range."""
    is_of_kind = isinstance(value, kind)
    return is_of_kind and lowest <= value <= highest
