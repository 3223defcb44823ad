"""RewardManager: which rewards score an episode, when, and their sum."""

import asyncio
import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from verl_like.agents.conversation import Conversation
from verl_like.config import Config
from verl_like.config.keys import AUTO
from verl_like.config.secrets import sanitize_text
from verl_like.data.rows import Row
from verl_like.rewards.answers.time_limit import stop_verifier
from verl_like.rewards.function import Reward, SampleFunction
from verl_like.rewards.function_set import FunctionSet
from verl_like.rewards.group_function import Completion, TrainerState, get_row_fields
from verl_like.rewards.judge import Judge
from verl_like.rewards.mix import RewardMix
from verl_like.rewards.pool import RewardPool
from verl_like.rewards.score import Score
from verl_like.sampling.scoring.completions import build_empty_completion
from verl_like.sampling.scoring.readable import make_readable, make_transcript
from verl_like.sampling.scoring.reward_model import RewardModel
from verl_like.tracking.recoveries import Recoveries

logger = logging.getLogger(__name__)

_MAX_AUTO_PROCESSES = 8


@dataclass(frozen=True, kw_only=True)
class CallRewards:
    """The reward functions of the groups that were started together."""

    rule: FunctionSet
    is_own: bool  # They came with the call, and take the place of all the run's rewards.
    column_names: Collection[str]  # What a function of TRL's kind gets, though a row may lack it.


@dataclass(kw_only=True)
class PartialScores:
    """An episode's scores so far."""

    rewards: CallRewards | None = None  # None if no reward function scores it.
    by_function: dict[str, Score] = field(default_factory=dict)
    by_component: dict[str, Score | None] = field(default_factory=dict)  # The reward model's is None until it has run.
    is_forfeited: bool = False  # A limit stopped the program that alone could have scored it.


class RewardManager:
    """Scores in three stages: each episode as it ends, then each group, and then the batch by the reward model.

    The first is for verl's kind of function, the judge and the environment, and the second for TRL's kind.
    """

    def __init__(
        self, config: Config, mix: RewardMix, model: RewardModel | None, *, directory: Path, recoveries: Recoveries
    ) -> None:
        self._mix, self._model, settings = mix, model, config.reward
        processes = settings.num_workers
        if processes == AUTO:
            processes = 0 if config.trainer.launcher == "local" else min(os.cpu_count() or 1, _MAX_AUTO_PROCESSES)
        self._pool = RewardPool(settings.custom_reward_function, int(processes), settings.timeout, recoveries, mix.code)
        self._judge = Judge(settings.judge, mix.rubric, directory / "verdicts.sqlite") if mix.rubric else None
        self._has_warned_of_program = False
        self._state = TrainerState(max_steps=config.trainer.total_training_steps or 1)

    async def check_judge(self) -> None:
        """Raise now if there is a judge and it cannot be used."""
        if self._judge:
            await self._judge.check()

    def set_step(self, step: int, total_steps: int, epoch: float) -> None:
        """Set `trainer_state` for a step, counted from 1, and for the validation that comes before it."""
        self._state = TrainerState(global_step=step - 1, max_steps=max(total_steps, 1), epoch=epoch)

    def select_rewards(self, rows: Sequence[Row], reward: Reward | None) -> CallRewards:
        """Select the functions for these rows: `reward`, or else the run's. Refuses one whose column none has."""
        rule = self._mix.rule if reward is None else FunctionSet.from_objects(reward)
        names = dict.fromkeys(self._mix.column_names if reward is None else ())
        if rule.per_group:
            names |= {name: None for row in rows for name in row.columns}
        if rows and (reward is not None or not self._mix.column_names):  # The data's were checked when it was read.
            for function in rule.per_group:
                function.check_columns(names, {name for row in rows for name in get_row_fields(row)})
        return CallRewards(rule=rule, is_own=reward is not None, column_names=names)

    async def score_episode(self, conversation: Conversation, rewards: CallRewards | None) -> PartialScores:
        """The scores of verl's kind of function, the judge and the agent. With no `rewards` there are none."""
        row, scores = conversation.row, PartialScores()
        if conversation.failure:
            scores.by_component["episode"] = Score(failure=conversation.failure)
        if conversation.failure or rewards is None:
            return scores
        wanted = ("rule",) if rewards.is_own else self._select_components(conversation)
        functions: list[SampleFunction] = []
        if "rule" in wanted:
            scores.rewards = rewards
            functions = rewards.rule.per_sample if rewards.is_own else self._mix.select_sample_functions(row)
        pending = [self._call_on_episode(function, conversation) for function in functions]
        if self._judge and "judge" in wanted:
            transcript = None if conversation.last_branch.trajectory.is_all_sampled else make_transcript(conversation)
            response = make_readable(conversation.policy_text, conversation.template)
            pending.append(self._judge.score(row, response, transcript))
        # A single call, as is usual, needs no task of its own.
        results = [await pending[0]] if len(pending) == 1 else list(await asyncio.gather(*pending))
        if len(results) > len(functions):
            scores.by_component["judge"] = results.pop()
        scores.by_function = {function.name: score for function, score in zip(functions, results, strict=True)}
        if not rewards.is_own:
            for name, value in conversation.rewards.items():
                scores.by_component[name] = Score(value, failure=conversation.reward_failures.get(name))
            if conversation.score:
                own = scores.by_component["program"] = self._get_program_score(conversation, conversation.score, wanted)
                scores.is_forfeited = conversation.is_cut_short and not own.is_absent
        if "model" in wanted:
            scores.by_component["model"] = None
        return scores

    def _select_components(self, conversation: Conversation) -> Collection[str]:
        """Select the run's rewards for an episode. A program's own score takes the place of them all."""
        if conversation.score and not conversation.score.is_absent:
            if not (self._mix.is_built_in or self._has_warned_of_program):
                self._has_warned_of_program = True
                logger.warning("The run's rewards are not asked where a program returns a score, and not None.")
            return ()
        agent_can_score = bool(conversation.score) or "environment" in conversation.rewards
        return self._mix.select_components(conversation.row, agent_can_score)

    def _get_program_score(self, conversation: Conversation, score: Score, wanted: Collection[str]) -> Score:
        """A program's part of its episode's score, given the run's rewards that are `wanted` for it."""
        if not score.is_absent or wanted or "turns" in conversation.rewards or not self._mix.config.required:
            return score
        if conversation.is_cut_short:
            return Score(0.0)
        return Score(
            failure="the program returned no reward, and the run has none for its row. Return one, or give the row a "
            "ground truth and a data_source with a built-in scorer, or set reward.custom_reward_function.path."
        )

    async def _call_on_episode(self, function: SampleFunction, conversation: Conversation) -> Score:
        text = conversation.policy_text if function.is_built_in else conversation.text
        arguments = function.build_arguments(conversation.row, text, conversation.last_branch.messages)
        [score] = await self._pool.score(function, arguments)
        return score

    async def score_group(
        self, rewards: CallRewards, row: Row, completions: Sequence[Completion], *, number: int, has_baseline: bool
    ) -> list[dict[str, Score]]:
        """Each sample's scores from the functions of TRL's kind, by their names. `number` is the group's.

        With `has_baseline` the last completion is ReMax's greedy one, which is no member of the group. It is scored in
        a second call, in the place of the last member, so that its score is on the scale of theirs.
        """
        if not has_baseline:
            return await self._call_on_group(rewards, row, completions, number)
        *members, greedy = completions
        groups = (members, [*members[:-1], greedy])
        scores, with_greedy = await asyncio.gather(
            *(self._call_on_group(rewards, row, each, number) for each in groups)
        )
        return [*scores, with_greedy[-1]]

    async def _call_on_group(
        self, rewards: CallRewards, row: Row, completions: Sequence[Completion], number: int
    ) -> list[dict[str, Score]]:
        functions = rewards.rule.per_group
        calls = [(each, each.build_inputs(row, completions, rewards.column_names, self._state)) for each in functions]
        results = await asyncio.gather(*(self._pool.score(function, inputs, number) for function, inputs in calls))
        return [
            {function.name: scores[index] for function, scores in zip(functions, results, strict=True)}
            for index in range(len(completions))
        ]

    async def score_empty_response(self, row: Row, group_size: int) -> Score:
        """The reward functions' weighted score for a response that says nothing. It is absent if none applies."""
        if "rule" not in self._mix.select_components(row, agent_can_score=True):
            return Score(is_absent=True)
        rewards, completions = self.select_rewards([row], None), [build_empty_completion(row)] * group_size
        [scores, *_] = await self._call_on_group(rewards, row, completions, number=0)
        for function in self._mix.select_sample_functions(row):
            [scores[function.name]] = await self._pool.score(function, function.build_arguments(row, ""))
        return self._combine(PartialScores(rewards=rewards, by_function=scores), {})

    def score_batch(self, samples: Sequence[tuple[Conversation, PartialScores]]) -> list[Score]:
        """Run the reward model where it is needed, and combine each episode's scores into one."""
        waiting = [conversation for conversation, parts in samples if "model" in parts.by_component]
        model_scores = iter(self._model.score(waiting) if self._model and waiting else ())
        return [
            self._combine(parts, {name: score or next(model_scores) for name, score in parts.by_component.items()})
            for _, parts in samples
        ]

    def _combine(self, parts: PartialScores, components: Mapping[str, Score]) -> Score:
        if not parts.rewards:
            return self._mix.combine(components)
        rule = parts.rewards.rule.sum_scores(parts.by_function)
        if parts.rewards.is_own:
            return replace(rule, failure=sanitize_text(rule.failure)) if rule.failure else rule
        return self._mix.combine({"rule": rule, **components})

    def take_counts(self) -> dict[str, float]:
        """The judge's and the reward model's counters since the last call."""
        counts = self._judge.take_counts() if self._judge else {}
        if self._model:
            counts["reward_model/cut"] = self._model.take_num_truncated()
        return counts

    async def close(self) -> None:
        """End the reward processes and the judge's connections."""
        self._pool.close()
        stop_verifier()
        if self._judge:
            await self._judge.close()
