"""A guessing game in openenv's own API. Run `make install-openenv`, and add this in place of data.train_files:

'+rollout.agent.environments.guess={openenv: examples/environments/openenv_guess.py:GuessEnvironment}'

Or serve it with `.venv-openenv/bin/python examples/environments/openenv_guess.py 8000`, and add:

'+rollout.agent.environments.guess={openenv: "http://127.0.0.1:8000"}'
"""

import random
import sys
from typing import Any

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_app


class Guess(Action):
    """The model's move."""

    number: int


class Hint(Observation):
    """What the model sees."""

    text: str


class GuessEnvironment(Environment[Guess, Hint, State]):
    """Guess a secret number from hints of higher and lower."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, highest: int = 20, max_guesses: int = 5) -> None:
        super().__init__()
        self.highest, self.max_guesses = highest, max_guesses
        self.guesses = 0

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Hint:
        self.secret, self.guesses = random.Random(seed).randint(1, self.highest), 0
        return Hint(text=f"Guess my number, from 1 to {self.highest}.")

    def step(self, action: Guess, timeout_s: float | None = None, **kwargs: Any) -> Hint:
        self.guesses += 1
        if action.number == self.secret:
            return Hint(text="Right.", reward=1.0, done=True, metadata={"found": True})
        hint = "Higher." if action.number < self.secret else "Lower."
        return Hint(text=hint, reward=0.0, done=self.guesses == self.max_guesses, metadata={"found": False})

    @property
    def state(self) -> State:
        return State(step_count=self.guesses)


if __name__ == "__main__":
    uvicorn.run(create_app(GuessEnvironment, Guess, Hint, max_concurrent_envs=64), port=int(sys.argv[1]))
