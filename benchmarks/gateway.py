"""Measure the CPU time that the gateway adds to a turn, in the controller, with many episodes open at once.

The same episodes run through the built-in tool_agent, and through a program that uses OpenAI's or Anthropic's client.
The tokenizer and the chat template are the model's. A script stands in for the engine, so that only the controller's
own work is timed. It answers no episode's first request until all of them are waiting.
"""

import argparse
import asyncio
import json
import logging
import statistics
import tempfile
import time
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import gateway_agents
import workloads
from step_time import processor
from workloads import format_spread

from verl_like import load_config
from verl_like.agents.conversation import Conversation, EpisodeContext
from verl_like.agents.registry import AgentRegistry
from verl_like.chat.images import ImageStore
from verl_like.chat.template import ChatTemplate
from verl_like.config.sections.agents import TOOL_AGENT
from verl_like.data.location import RowLocation
from verl_like.data.rows import Row
from verl_like.models.loading import ModelSource
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.tracking.recoveries import Recoveries

PROGRAM = "benchmark"
MAX_TOKENS = 2**20
WARM_UP_EPISODES = 8


class ScriptedPolicy:
    """Says one episode's turns in order. The first waits at a barrier for every other episode's."""

    def __init__(self, turns: list[list[int]], all_open: asyncio.Barrier) -> None:
        self._turns, self._all_open = turns, all_open
        self._num_said = 0

    async def __call__(self, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        if not self._num_said:
            await self._all_open.wait()
        await asyncio.sleep(0)
        token_ids = self._turns[self._num_said]
        self._num_said += 1
        return Generation(list(token_ids), [-1.0] * len(token_ids), "stop", 0)


class Controller:
    """The part of a run that plays episodes: its agents, with the gateway and the program's processes."""

    def __init__(self, model: str, episodes: int, scratch: Path) -> None:
        agents_file = gateway_agents.__file__
        settings = [
            f"rollout.multi_turn.tools={agents_file}:look_up",
            "rollout.multi_turn.max_tool_response_length=999",
        ]
        entry = f"+rollout.agent.programs.{PROGRAM}"
        settings += [f"{entry}.function={agents_file}:program", f"{entry}.max_concurrent={episodes}"]
        rollout = load_config(settings).rollout
        self._template = ChatTemplate(ModelSource(model).tokenizer(), {})
        self._context = EpisodeContext(self._template, rollout.multi_turn, ImageStore(scratch), MAX_TOKENS)
        self.agents = AgentRegistry(rollout)
        self.agents.start(scratch, Recoveries())

    async def play(self, agent: str, episodes: int, turns: int, **options: Any) -> tuple[float, list[list[int]]]:
        """Play the episodes at once. Returns this process's CPU milliseconds for a turn, and each episode's tokens."""
        all_open = asyncio.Barrier(episodes)
        conversations = [
            self._prepare(agent, number, ScriptedPolicy(self._write_turns(number, turns), all_open), options)
            for number in range(episodes)
        ]

        async def run_episode(conversation: Conversation) -> None:
            await self.agents.run_episode(conversation)
            if conversation.failure or conversation.turns != turns or len(conversation.trainable_branches) != 1:
                raise RuntimeError(conversation.failure or f"An episode is not one sequence of {turns} turns.")

        started = time.process_time()
        await asyncio.gather(*map(run_episode, conversations))
        milliseconds = 1000 * (time.process_time() - started) / (episodes * turns)
        return milliseconds, [conversation.last_branch.trajectory.token_ids for conversation in conversations]

    def _prepare(self, agent: str, number: int, policy: ScriptedPolicy, options: dict[str, Any]) -> Conversation:
        question = f"Find record {number} in the archive."
        row = Row(RowLocation("benchmark", number), question, "archive", None, options, agent=agent)
        [prompt_ids] = self._template.encode_prompts(
            [self._template.render(question, self.agents.get_tool_schemas(row))]
        )
        params = SamplingParams(MAX_TOKENS, stop_ids=self._template.stop_ids, seed=number)
        return Conversation(self._context, row, tuple(prompt_ids), policy, params)

    def _write_turns(self, number: int, turns: int) -> list[list[int]]:
        """Each turn but the last calls the tool. No two calls are the same."""
        calls = ({"name": "look_up", "arguments": {"record": number * turns + turn}} for turn in range(turns - 1))
        thought = "That shelf did not have it, so I will read the next record, which may say where it has gone."
        texts = [*(f"{thought}\n<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls), "It is lost."]
        tokenizer = self._template.tokenizer
        return tokenizer([text + tokenizer.eos_token for text in texts], add_special_tokens=False)["input_ids"]


async def compare(controller: Controller, episodes: int, turns: int, repeats: int, api: str, stream: bool) -> str:
    """Time the peer and the program in turns, and return a row of the table."""
    own, peer = [], []
    for _ in range(repeats):
        peer_milliseconds, expected = await controller.play(TOOL_AGENT, episodes, turns)
        milliseconds, token_ids = await controller.play(PROGRAM, episodes, turns, api=api, stream=stream)
        if token_ids != expected:
            raise RuntimeError(f"Through {api}, the episodes have other tokens than through {TOOL_AGENT}.")
        own.append(milliseconds)
        peer.append(peer_milliseconds)
    added = [with_gateway - without for with_gateway, without in zip(own, peer, strict=True)]
    cells = [episodes, turns, round(statistics.fmean(map(len, token_ids))), api, "yes" if stream else "no"]
    return f"| {' | '.join(map(str, [*cells, *map(format_spread, (peer, own, added))]))} |"


async def run(options: argparse.Namespace, scratch: Path) -> None:
    controller = Controller(options.model, max(options.episodes, options.long_episodes, WARM_UP_EPISODES), scratch)
    cases = list(product(options.apis, (False, True)))
    try:
        for api, stream in cases:  # Warm-up: it starts the processes, and probes the template.
            await compare(controller, WARM_UP_EPISODES, 3, 1, api, stream)
        print(f"{options.model} on {processor()}. CPU ms for a turn: medians and ranges of {options.repeats} run(s).\n")
        print(f"| episodes open at once | turns | tokens | API | streamed | {TOOL_AGENT} | program | gateway adds |")
        print("|---|---|---|---|---|---|---|---|", flush=True)
        for episodes, turns in ((options.episodes, options.turns), (options.long_episodes, options.long_turns)):
            for api, stream in cases if episodes else ():
                print(await compare(controller, episodes, turns, options.repeats, api, stream), flush=True)
    finally:
        await controller.agents.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=workloads.MODEL, help="only its tokenizer is loaded")
    parser.add_argument("--apis", nargs="+", choices=gateway_agents.APIS, default=list(gateway_agents.APIS))
    parser.add_argument("--episodes", type=int, default=256)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--long-episodes", type=int, default=8, help="with a long history; 0 leaves them out")
    parser.add_argument("--long-turns", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if min(options.turns, options.long_turns, options.repeats) < 1 or min(options.episodes, options.long_episodes) < 0:
        parser.error("it needs at least 1 turn and repeat, and no negative number of episodes")
    logging.getLogger("verl_like").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(run(options, Path(scratch)))


if __name__ == "__main__":
    main()
