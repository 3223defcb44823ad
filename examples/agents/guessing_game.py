"""An environment that brings its own tasks. Add this to a training command, in place of data.train_files:

+rollout.agent.environments.guess=examples/agents/guessing_game.py:GuessingGame
"""

import re
from typing import Any


class GuessingGame:
    """A multi-turn game: guess a secret number from hints of higher and lower."""

    def __init__(self, highest: int = 20) -> None:
        self.highest = highest

    def tasks(self, split: str) -> list[dict[str, Any]]:
        """List one training task for each secret number."""
        question = f"Guess my number, from 1 to {self.highest}."
        secrets = range(1, self.highest + 1)
        return [
            {"prompt": question, "reward_model": {"ground_truth": secret}} for secret in secrets if split == "train"
        ]

    def reset(self, ground_truth: int) -> None:
        """Start an episode."""
        self.secret = ground_truth

    def step(self, answer: str) -> tuple[str, float, bool]:
        """Return the reply to the model's turn, its reward, and whether the episode is done."""
        if not (guesses := re.findall(r"\d{1,9}", answer)):
            return "Say a number.", -0.2, False
        if (guess := int(guesses[-1])) == self.secret:
            return "", 1.0, True
        return "Higher." if guess < self.secret else "Lower.", -0.1, False
