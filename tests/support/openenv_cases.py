"""Environments for the tests, which run in openenv's interpreter. `python FILE CLASS DESCRIPTOR` serves one."""

import os
import socket
import sys
import time
from typing import Literal

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_app,
)
from openenv.core.rubrics import Rubric


class Move(Action):
    way: Literal["left", "right", "raise", "die", "hang"]
    steps: int


class View(Observation):
    position: int
    note: str = ""


class Distance(Rubric):
    def forward(self, action, observation):
        return action.steps


class Half(Rubric):
    def __init__(self):
        super().__init__()
        self.distance = Distance()

    def forward(self, action, observation):
        return self.distance(action, observation) / 2


class Corridor(Environment):
    """It has the task API and a rubric, and its type of action is only in an annotation."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        super().__init__(rubric=Half())

    def list_splits(self):
        return ["train", {"name": "test"}]

    def num_tasks(self, split):
        return {"train": 3, "test": 2}[split]

    def reset(self, split, index, note=""):
        self.position = index
        return View(position=index, note=note or split, metadata={"exit": "secret"})

    def step(self, action: Move):
        {"raise": lambda: 1 / 0, "die": lambda: os._exit(1), "hang": lambda: time.sleep(3600)}.get(action.way, int)()
        self.position += action.steps if action.way == "right" else -action.steps
        view = View(position=self.position, done=self.position >= 5, metadata={"position": self.position})
        view.reward = self._apply_rubric(action, view)
        return view


class Till(MCPEnvironment):
    """Its instances share their total, so they must not overlap."""

    total = 0
    state = State()

    def __init__(self):
        server = FastMCP("till")

        @server.tool
        def add(amount: int) -> str:
            """Add to the total."""
            Till.total += amount
            return f"total {Till.total}"

        super().__init__(server)

    def reset(self, **kwargs):
        Till.total = 0
        return Observation(metadata={"task": "Reach 5."})

    async def step_async(self, action, **kwargs):
        observation = await super().step_async(action, **kwargs)
        observation.done = observation.reward = Till.total == 5
        return observation

    def _step_impl(self, action, **kwargs):
        raise NotImplementedError


if __name__ == "__main__":
    served = {"Corridor": (Corridor, Move, View), "Till": (Till, CallToolAction, CallToolObservation)}[sys.argv[1]]
    uvicorn.Server(uvicorn.Config(create_app(*served), log_level="error")).run([socket.socket(fileno=int(sys.argv[2]))])
