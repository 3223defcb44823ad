"""The rows of an evaluation, read and checked with no model: for slices, for a hosted endpoint and for early checks."""

from dataclasses import dataclass
from functools import cached_property

from verl_like.agents.registry import AgentRegistry
from verl_like.config import Config
from verl_like.config.sections.data import is_supervised
from verl_like.data.prompts import Prompt
from verl_like.data.rows import Row
from verl_like.data.sources import open_training_data
from verl_like.rewards.function import Reward
from verl_like.rewards.mix import RewardMix
from verl_like.sampling.input_rows import build_scored_prompts, read_splits


@dataclass(frozen=True)
class EvalPrompts:
    """The rows, rewards and agents of a config from `build_eval_config`. Each is read when it is first needed."""

    config: Config
    reward: Reward | None

    @cached_property
    def agents(self) -> AgentRegistry:
        """The agents. None of their processes is started."""
        return AgentRegistry(self.config.rollout)

    @cached_property
    def rewards(self) -> RewardMix:
        """The rewards. They know the data's columns once `rows` has been read."""
        return RewardMix(self.config.reward, self.reward)

    @cached_property
    def rows(self) -> list[Row]:
        """Every row, also one that is too long for some model."""
        _, files = open_training_data(self.config.data)
        _, rows, _ = read_splits(self.config, [], files, self.rewards, self.agents, makes_own_prompts=False)
        if not is_supervised(self.config.data):
            return list(rows)
        examples = [Prompt(row, ()) for row in rows]
        return [prompt.row for prompt in build_scored_prompts(self.config, examples, self.rewards, self.agents)]
