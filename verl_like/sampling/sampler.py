"""From prompts to a scored Batch. Each sample is a coroutine, so one is scored while the others are still drawn."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from verl_like.agents.conversation import Conversation, Setting
from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.errors import UserError, WorkerLost
from verl_like.rewards.function import Score
from verl_like.roles import Rollout
from verl_like.rollout.requests import Generate, SamplingParams
from verl_like.sampling.draft_hints import Hints
from verl_like.sampling.inputs import Inputs
from verl_like.sampling.prompt_order import Draw
from verl_like.sampling.samples import Sample, as_batch
from verl_like.sampling.scoring import Scoring
from verl_like.tracking.recoveries import Recoveries

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Cancelled(Exception):
    """The run is to stop, and no model has changed since the last step."""


@dataclass(frozen=True)
class Group:
    """A prompt's episodes. They go on whenever the controller waits, for them or for anything else."""

    draw: Draw
    samples: Sequence[SamplingParams]
    version: int  # No token of theirs is older.
    episodes: list[asyncio.Task[Sample]]

    def cancel(self) -> None:
        for episode in self.episodes:
            episode.cancel()


class Sampler:
    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        rollout: Rollout,
        scoring: Scoring,
        recoveries: Recoveries,
        loop: asyncio.AbstractEventLoop,
        hints: Hints | None = None,
    ) -> None:
        self._config, self._inputs, self.rollout, self._scoring = config, inputs, rollout, scoring
        self._recoveries, self._loop, self._hints = recoveries, loop, hints
        self._setting = Setting(inputs.template, config.rollout.multi_turn, inputs.store, inputs.longest_sequence)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_cancelled = False
        self.judges_failures = True  # Or else the caller does, over all its batches.

    def cancel(self) -> None:
        """Make the sampling under way, and any later, raise Cancelled."""
        self._is_cancelled = self.rollout.is_stopping = True
        for task in self._tasks:
            task.cancel()

    def close(self) -> None:
        """Episodes release their tools."""
        self.cancel()
        if self._tasks:
            self._loop.run_until_complete(asyncio.wait(set(self._tasks)))  # The ended ones leave the set.

    def params(self, temperature: float, top_p: float = 1.0, top_k: int = -1) -> SamplingParams:
        length, seed = self._config.data.max_response_length, self._config.trainer.seed
        return SamplingParams(length, temperature, top_p, top_k, self._inputs.stop_ids, seed)

    def groups(self, draws: Sequence[Draw], samples: Sequence[SamplingParams]) -> tuple[Batch, dict[str, float]]:
        return self.finish(self.start(draws, samples))

    def start(self, draws: Sequence[Draw], samples: Sequence[SamplingParams]) -> list[Group]:
        """Begin to answer each prompt once for each of `samples`."""
        if not draws:
            return []
        self.rollout.follow()
        groups, assigned = [], self.rollout.assign([len(draw.prompt.token_ids) for draw in draws], samples)
        for draw, engines in zip(draws, assigned, strict=True):
            ids = tuple(draw.prompt.token_ids)
            hints = self._hints.of(draw.index) if self._hints and _is_trained(draw) else ()
            episodes = [
                self._spawn(self._one(draw, ids, params.seeded(draw.epoch, draw.index, at, hints=hints), engine))
                for at, (params, engine) in enumerate(zip(samples, engines, strict=True))
            ]
            groups.append(Group(draw, samples, self.rollout.policy.version, episodes))
        return groups

    def finish(self, groups: Sequence[Group]) -> tuple[Batch, dict[str, float]]:
        """Their scored samples, and the wait and the failures that they took."""
        started, trainer = time.perf_counter(), self._config.trainer
        for attempt in range(trainer.max_restarts + 1):
            results = self._await([episode for group in groups for episode in group.episodes])
            scores = self._scoring.finish([(result.conversation, result.parts) for result in results])
            if attempt == trainer.max_restarts or not (fault := self._useless(results, scores)):
                break
            seconds = trainer.retry_backoff * 2**attempt
            self._recoveries.note("batch_retries", fault, f"The batch is drawn again in {seconds:g} s")
            self._await([self._spawn(asyncio.sleep(seconds))])
            groups = self.start([group.draw for group in groups], groups[0].samples)
        failures = self._count_failures(results, scores)
        if not any(result.conversation.last.episode.token_ids for result in results):
            raise WorkerLost("The engine keeps returning no tokens.")
        for group in groups:
            if self._hints and _is_trained(group.draw):
                answers = [episode.result().conversation.last.episode.token_ids for episode in group.episodes]
                self._hints.remember(group.draw.index, answers)
        generated, counts = max(started, *(result.generated_at for result in results)), Counter[str]()
        for result in results:
            counts.update(result.conversation.counts)
        costs = {"timing_s/gen": generated - started, "timing_s/reward": time.perf_counter() - generated}
        return as_batch(results, scores), {
            **costs,
            **counts,
            **self._scoring.take_counts(),
            "reward/failures": failures,
        }

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Or asyncio prints it, if the run ends before its step.

    def _await(self, tasks: list[asyncio.Task[T]]) -> list[T]:
        if not self._is_cancelled:
            self.rollout.follow(tasks)
        if self._is_cancelled:
            self.close()
            self.rollout.abandon()
            raise Cancelled
        return [task.result() for task in [task for task in tasks if task.done() and task.exception()] or tasks]

    def _useless(self, results: list[Sample], scores: list[Score]) -> str | None:
        if all(score.failure for score in scores):
            return f"{scores[0].failure}\nScoring failed on all {len(results)} samples."
        if not any(result.conversation.last.episode.token_ids for result in results):
            return "The engine returned no token for any sample."
        return None

    async def _one(self, draw: Draw, prompt_ids: tuple[int, ...], params: SamplingParams, generate: Generate) -> Sample:
        conversation = Conversation(self._setting, draw.prompt.row, prompt_ids, generate, params)
        await self._inputs.roster.play(conversation)
        generated_at = time.perf_counter()
        return Sample(draw, params.temperature, conversation, await self._scoring.start(conversation), generated_at)

    def _count_failures(self, results: list[Sample], scores: list[Score]) -> int:
        failed = [(score.failure, result) for result, score in zip(results, scores, strict=True) if score.failure]
        if failed:
            report = (
                f"{failed[0][0]}\nScoring failed on {len(failed)} of {len(results)} samples; "
                f"that was the first, for {failed[0][1].draw.prompt.row.place}."
            )
            if not self.judges_failures:
                logger.warning("%s", report)
                return len(failed)
            if len(failed) > self._config.reward.max_failure_share * len(results):
                raise UserError(f"{report} Mend it, or raise reward.max_failure_share.")
            logger.warning("%s They get advantage 0.", report)
        return len(failed)


def _is_trained(draw: Draw) -> bool:
    return draw.epoch >= 0
