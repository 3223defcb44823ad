"""A taskset for the tests, with a tool. It runs in verifiers' interpreter, and the model's last word picks a fault."""

import asyncio
import os

import verifiers.v1 as vf

__all__ = ["SumTaskset"]


class Adder(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "math"

    @vf.tool
    def add(self, first: int, second: int) -> int:
        """Add two numbers."""
        return first + second


class SumData(vf.TaskData):
    total: int


class SumTask(vf.Task[SumData]):
    @vf.reward(weight=2.0)
    async def correct(self, trace):
        if trace.last_reply == "raise":
            raise ValueError("the key is sk-12345678")
        if trace.last_reply == "die":
            os._exit(1)
        if trace.last_reply == "hang":
            await asyncio.sleep(3600)
        return float(trace.last_reply == str(self.data.total))

    @vf.reward
    async def effort(self, trace):
        return 0.25

    @vf.metric
    async def tool_replies(self, trace):
        return len(trace.tool_messages)


class SumConfig(vf.TasksetConfig):
    first: int = 0
    has_tool: bool = False
    api_key: str = ""


class SumTaskset(vf.Taskset[SumTask, SumConfig]):
    def load(self):
        totals = range(self.config.first, self.config.first + 10)
        return [SumTask(SumData(prompt=f"Make {total}.", system_prompt="Add.", total=total)) for total in totals]

    @classmethod
    def toolsets(cls, config):
        return [Adder(vf.SharedToolsetConfig())] if config.has_tool else []


async def in_sandbox(trace, runtime):
    return 1.0


if __name__ == "__main__":
    Adder.run()
