"""EpisodeRunner: from draws to a scored Batch. Episodes are coroutines, so scoring overlaps generation."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, TypeVar

from verl_like.agents.conversation import Conversation, EpisodeContext
from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.config.sections.agents import SINGLE_TURN
from verl_like.data.rows import Row
from verl_like.errors import ConfigError, UserError, WorkerLost
from verl_like.rewards.function import Reward
from verl_like.rewards.score import Score
from verl_like.roles import Rollout
from verl_like.roles.rollout import collect_results
from verl_like.rollout.requests import Generate, SamplingParams
from verl_like.sampling.draft_hints import DraftHints
from verl_like.sampling.inputs import Inputs
from verl_like.sampling.samples import Sample, collate_samples
from verl_like.sampling.scoring import CallRewards, RewardManager
from verl_like.sampling.scoring.completions import build_completion
from verl_like.sampling.source import SamplingCancelled
from verl_like.sampling.state import Draw
from verl_like.tracking.recoveries import Recoveries

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """The episodes of one draw, in flight. They make progress whenever the controller waits for anything."""

    draw: Draw
    sampling_params: Sequence[SamplingParams]
    version: int  # The policy's when they started. None of their tokens is older.
    episodes: list[asyncio.Task[Sample]]
    rewards: CallRewards | None  # None if the samples are left unscored.

    @property
    def has_group_rewards(self) -> bool:
        """Whether a function of TRL's kind scores it."""
        return bool(self.rewards and self.rewards.rule.per_group)

    @property
    def has_baseline(self) -> bool:
        """Whether its last episode is ReMax's greedy one, after those that are sampled."""
        return self.sampling_params[-1].temperature == 0 < self.sampling_params[0].temperature

    def cancel(self) -> None:
        """Cancel the episodes, and with them their requests."""
        for episode in self.episodes:
            episode.cancel()


class EpisodeRunner:
    """Runs each prompt's agent against a policy's rollout engines, and scores the trajectories.

    Its counterpart in verl is AgentLoopManager.
    """

    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        rollout: Rollout,
        *,
        rewards: RewardManager,
        recoveries: Recoveries,
        loop: asyncio.AbstractEventLoop,
        draft_hints: DraftHints | None,
    ) -> None:
        self.rollout, self.rewards = rollout, rewards
        self._config, self.inputs = config, inputs
        self._recoveries, self._loop, self._draft_hints = recoveries, loop, draft_hints
        self._episode_context = EpisodeContext(
            inputs.template, config.rollout.multi_turn, inputs.image_store, inputs.longest_sequence
        )
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_cancelled = False
        self._prefill_tokens = 0
        self._needs_routed_experts = rollout.policy.spec.routed_experts != "ignore"
        if self._needs_routed_experts and not rollout.fleet.spec.returns_routed_experts:
            raise ConfigError(
                "These engines return no routed experts. Remove actor.router_replay.mode and "
                "rollout.enable_rollout_routing_replay, or under `verl-like host` set them for the host too."
            )

    def params(self, temperature: float, top_p: float = 1.0, top_k: int = -1, min_p: float = 0.0) -> SamplingParams:
        """Sampling parameters with the run's length limit, stop tokens, stop strings and seed."""
        return SamplingParams(
            max_tokens=self._config.data.max_response_length,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            min_p=min_p,
            stop_ids=self.inputs.stop_ids,
            stop=tuple(self._config.rollout.stop),
            seed=self._config.trainer.seed,
        )

    def start(
        self, draws: Sequence[Draw], sampling_params: Sequence[SamplingParams], reward: Reward | None = None
    ) -> list[Group]:
        """Start one episode of each draw for each of `sampling_params`, without waiting for any.

        `reward` takes the place of all the run's rewards. Without it, a draw that is not `is_scored` gets none.
        """
        is_scored = [reward is not None or draw.is_scored for draw in draws]
        rewards = self.rewards.select_rewards([draw.prompt.row for draw in compress(draws, is_scored)], reward)
        return self._start_groups(draws, sampling_params, [rewards if each else None for each in is_scored])

    def finish(self, groups: Sequence[Group], limit_failures: bool = True) -> tuple[Batch, dict[str, float]]:
        """Wait for the groups, and return their scored Batch with the times and counts that it took.

        With `limit_failures`, more failed scores than `reward.max_failure_share` allows are an error.
        """
        if not groups:
            return collate_samples([], []), {}
        started, trainer = time.perf_counter(), self._config.trainer
        for attempt in range(trainer.max_restarts + 1):
            samples = self._wait_for_samples(groups)
            scores = self.rewards.score_batch([(sample.conversation, sample.partial_scores) for sample in samples])
            scores = _lower_cut_short_scores(samples, scores)
            if attempt == trainer.max_restarts or not (reason := _reason_to_retry(samples, scores)):
                break
            backoff = trainer.retry_backoff * 2**attempt
            self._recoveries.record("batch_retries", reason, f"The batch is drawn again in {backoff:g} s")
            self.wait_for(asyncio.sleep(backoff))
            draws, rewards = [group.draw for group in groups], [group.rewards for group in groups]
            groups = self._start_groups(draws, groups[0].sampling_params, rewards)
        num_failures = self._report_failures(samples, scores, limit_failures)
        if not any(sample.response_ids for sample in samples):
            raise WorkerLost("The engine keeps returning no tokens.")
        for group in groups:
            if self._draft_hints and group.draw.train_index is not None:
                self._draft_hints.put(group.draw.train_index, [each.result().response_ids for each in group.episodes])

        generated_at = max(started, *(sample.generated_at for sample in samples))
        timings = {"timing_s/gen": generated_at - started, "timing_s/reward": time.perf_counter() - generated_at}
        counts = Counter[str]()
        for sample in samples:
            if sample.conversation.counts:
                counts.update(sample.conversation.counts)
        sampling_metrics = {**timings, **counts, **self.rewards.take_counts(), "reward/failures": num_failures}
        if any(group.has_group_rewards for group in groups):
            sampling_metrics["reward/unscored"] = sum(score.is_absent for score in scores)
        return collate_samples(samples, scores), sampling_metrics

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """Generate until `work` ends, and return its result."""
        return self._wait([self._spawn(work)])[0]

    def score_empty_response(self, row: Row, group_size: int) -> Score:
        """What the reward functions give a response that says nothing, in a group of such."""
        return self.wait_for(self.rewards.score_empty_response(row, group_size))

    def take_prefill_tokens(self) -> int:
        """The tokens that the engines have prefilled since the last call, for any episode but a validation's."""
        num_tokens, self._prefill_tokens = self._prefill_tokens, 0
        return num_tokens

    def cancel(self) -> None:
        """Make the sampling in progress, and any later, raise SamplingCancelled."""
        self._is_cancelled = True
        self.rollout.stop()
        for task in self._tasks:
            task.cancel()

    def close(self) -> None:
        """Cancel the episodes, and wait while they release their tools."""
        self.cancel()
        if self._tasks:
            self._loop.run_until_complete(asyncio.wait(set(self._tasks)))  # A copy: finished tasks leave the set.

    def _start_groups(
        self, draws: Sequence[Draw], sampling_params: Sequence[SamplingParams], rewards: Sequence[CallRewards | None]
    ) -> list[Group]:
        if not draws:
            return []
        self.rollout.sync_weights()
        prompt_lengths = [len(draw.prompt.token_ids) for draw in draws]
        routes = self.rollout.route(prompt_lengths, sampling_params, self._config.rollout.max_staleness > 0)
        return [
            self._start_group(draw, sampling_params, route, own)
            for draw, route, own in zip(draws, routes, rewards, strict=True)
        ]

    def _start_group(
        self,
        draw: Draw,
        sampling_params: Sequence[SamplingParams],
        route: Sequence[Generate],
        rewards: CallRewards | None,
    ) -> Group:
        prompt_ids = tuple(draw.prompt.token_ids)
        hints = self._draft_hints.get(draw.train_index) if self._draft_hints and draw.train_index is not None else ()
        experts_start = 0 if self._needs_routed_experts and not draw.is_validation else None
        is_only_turn = self.inputs.agents.get_agent_name(draw.prompt.row) == SINGLE_TURN
        episodes = []
        for index, (params, generate) in enumerate(zip(sampling_params, route, strict=True)):
            params = params.with_derived_seed(
                *draw.seed_key, index, hints=hints, routed_experts_start=experts_start, is_only_turn=is_only_turn
            )
            episodes.append(self._spawn(self._run_episode(draw, index, prompt_ids, params, generate, rewards)))
        return Group(draw, sampling_params, self.rollout.policy.version, episodes, rewards)

    async def _run_episode(
        self,
        draw: Draw,
        index: int,
        prompt_ids: tuple[int, ...],
        params: SamplingParams,
        generate: Generate,
        rewards: CallRewards | None,
    ) -> Sample:
        conversation = Conversation(self._episode_context, draw.prompt.row, prompt_ids, generate, params, draw.prefix)
        await self.inputs.agents.run_episode(conversation)
        if not draw.is_validation:
            self._prefill_tokens += conversation.prefill_tokens
        generated_at = time.perf_counter()
        return Sample(
            draw=draw,
            index=index,
            temperature=params.temperature,
            conversation=conversation,
            partial_scores=await self.rewards.score_episode(conversation, rewards),
            awaits_score=rewards is None and not conversation.failure,
            generated_at=generated_at,
        )

    def _wait_for_samples(self, groups: Sequence[Group]) -> list[Sample]:
        """Wait for the episodes, and for their scores from the functions of TRL's kind."""
        episodes = [episode for group in groups for episode in group.episodes]
        if not any(group.has_group_rewards for group in groups):
            return self._wait(episodes)
        scoring: asyncio.Task[Any] = self._spawn(self._score_groups(groups))
        try:
            return self._wait([*episodes, scoring])[:-1]
        finally:
            scoring.cancel()

    async def _score_groups(self, groups: Sequence[Group]) -> None:
        """Score each group while later ones generate.

        They are begun in order, and only by the step that uses them. So neither a function's own state nor
        `trainer_state` depends on which episode ends first.
        """
        calls = []
        try:
            for group in groups:
                await asyncio.wait(group.episodes)
                calls.append(self._spawn(self._score_group(group)))
            await asyncio.gather(*calls)
        finally:
            for call in calls:
                call.cancel()

    async def _score_group(self, group: Group) -> None:
        """Add the group's scores to its samples. The functions also see the episodes that have failed."""
        samples, draw, agents = collect_results(group.episodes), group.draw, self.inputs.agents
        if not (group.rewards and any(sample.partial_scores.rewards for sample in samples)):
            return
        row = draw.prompt.row
        tools = () if agents.get_agent_name(row) == SINGLE_TURN else agents.get_tool_schemas(row)
        completions = [build_completion(sample.conversation, tools) for sample in samples]
        scores = await self.rewards.score_group(
            group.rewards, row, completions, number=draw.number, has_baseline=group.has_baseline
        )
        for sample, by_function in zip(samples, scores, strict=True):
            sample.partial_scores.by_function |= by_function

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Or asyncio prints it, if the run ends before its step.

    def _wait(self, tasks: list[asyncio.Task[T]]) -> list[T]:
        """The tasks' results, or the error of one that failed."""
        if not self._is_cancelled:
            self.rollout.sync_and_wait(tasks)
        if self._is_cancelled:
            self.close()
            self.rollout.drop_requests()
            raise SamplingCancelled
        return collect_results(tasks)

    def _report_failures(self, samples: list[Sample], scores: list[Score], limit_failures: bool) -> int:
        """Warn of the samples whose scoring failed, or raise if they are too many. Returns their number."""
        failed = [(score.failure, sample) for sample, score in zip(samples, scores, strict=True) if score.failure]
        if not failed:
            return 0
        failure, first = failed[0]
        report = (
            f"{failure}\nScoring failed on {len(failed)} of {len(samples)} samples; "
            f"that was the first, for {first.draw.prompt.row.location}."
        )
        if not limit_failures:
            logger.warning("%s", report)
        elif len(failed) > self._config.reward.max_failure_share * len(samples):
            raise UserError(f"{report} Mend it, or raise reward.max_failure_share.")
        else:
            logger.warning("%s They get advantage 0.", report)
        return len(failed)


def _lower_cut_short_scores(samples: list[Sample], scores: list[Score]) -> list[Score]:
    """Lower the 0 of an episode that only its program could have scored to its group's worst, so that it cannot win."""
    worst: dict[int, float] = {}
    for sample, score in zip(samples, scores, strict=True):
        if not (score.failure or score.is_absent):
            worst[sample.draw.number] = min(worst.get(sample.draw.number, 0.0), score.value)
    return [
        replace(score, value=worst[sample.draw.number]) if sample.partial_scores.is_forfeited else score
        for sample, score in zip(samples, scores, strict=True)
    ]


def _reason_to_retry(samples: list[Sample], scores: list[Score]) -> str | None:
    """Why a batch holds nothing to learn from, if an outage may be the cause."""
    if all(score.failure for score in scores):
        return f"{scores[0].failure}\nScoring failed on all {len(samples)} samples."
    if not any(sample.response_ids for sample in samples):
        return "The engine returned no token for any sample."
    return None
