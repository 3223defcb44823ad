"""A guessing game in verifiers' own API. Run `make install-verifiers`, and add this in place of data.train_files:

'+rollout.agent.environments.guess={verifiers: examples/environments/verifiers_guess.py}'
"""

import random
import re
from collections.abc import Iterator
from itertools import count

import verifiers.v1 as vf

__all__ = ["GuessEnv", "GuessTaskset"]


class GuessData(vf.TaskData):
    """One game."""

    secret: int


class GuessTask(vf.Task[GuessData]):
    """Scores a finished game."""

    @vf.reward
    async def found(self, trace: vf.Trace) -> float:
        return float(read_guess(trace.last_reply) == self.data.secret)

    @vf.reward(weight=-0.1)
    async def unreadable(self, trace: vf.Trace) -> float:
        return sum(read_guess(message.content or "") is None for message in trace.assistant_messages)


class GuessConfig(vf.TasksetConfig):
    """The settings under `config`."""

    highest: int = 20


class GuessTaskset(vf.Taskset[GuessTask, GuessConfig]):
    """Any number of games."""

    INFINITE = True

    def load(self) -> Iterator[GuessTask]:
        prompt = f"Guess my number, from 1 to {self.config.highest}."
        for seed in count():
            secret = random.Random(seed).randint(1, self.config.highest)
            yield GuessTask(GuessData(prompt=prompt, secret=secret), self.config.task)


class GuessEnvConfig(vf.EnvConfig):
    """The settings under `env`."""

    player: vf.AgentConfig = vf.AgentConfig(max_turns=5)


class GuessEnv(vf.Env[GuessEnvConfig]):
    """Answers each guess with a hint."""

    async def run(self, task: GuessTask, agents: vf.Agents) -> None:
        async with agents.player.interaction(task) as interaction:
            segment = await interaction.turn()
            while not segment.terminated and (guess := read_guess(segment.last_reply)) != task.data.secret:
                if guess is None:
                    segment = await interaction.turn("Say a number.")
                else:
                    segment = await interaction.turn("Higher." if guess < task.data.secret else "Lower.")


def read_guess(reply: str) -> int | None:
    """Read the last number of a reply."""
    numbers = re.findall(r"\d{1,9}", reply)
    return int(numbers[-1]) if numbers else None
