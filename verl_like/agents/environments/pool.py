"""The controller's side of an environment: its pool of processes, and each episode's session with one of them."""

from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from verl_like.agents.conversation import Conversation
from verl_like.agents.environments.spec import EnvironmentSpec
from verl_like.agents.processes import Worker, WorkerPool
from verl_like.chat.messages import Messages
from verl_like.rpc import clock
from verl_like.rpc.children import ChildFailed, ChildProcess
from verl_like.tracking.recoveries import Recoveries

_SessionAgent = Callable[["EnvironmentSession"], Awaitable[None]]


class EnvironmentPool:
    """The processes of one environment, in which each episode has an instance of its own."""

    def __init__(self, name: str, spec: EnvironmentSpec, logs: Path, recoveries: Recoveries) -> None:
        self.name = name
        self._workers = WorkerPool(
            f"the environment {name}",
            partial(ChildProcess, f"{__package__}.process"),
            (name, spec),
            num_workers=spec.num_workers,
            log=logs / f"{name}.log",
            recoveries=recoveries,
        )
        self._numbers = count()

    async def run_episode(self, conversation: Conversation, agent: _SessionAgent) -> None:
        """Run an agent loop against a new instance of the environment."""
        await self._workers.run_episode(conversation, partial(self._try_episode, conversation, agent))
        prefix = f"env/{self.name}"
        conversation.count_outcome(prefix)
        if not conversation.failure:
            conversation.record_metrics(prefix, {"reward": conversation.rewards["environment"]})

    async def _try_episode(self, conversation: Conversation, agent: _SessionAgent, worker: Worker) -> None:
        conversation.add_reward("environment", 0.0)
        row = conversation.row
        task = {"messages": row.messages, "data_source": row.data_source, "ground_truth": row.ground_truth}
        session = EnvironmentSession(self.name, worker, next(self._numbers), conversation)
        await session.request("start", task | {"extra_info": row.extra_info, "seed": conversation.seed})
        try:
            await agent(session)
        except BaseException:
            session.abandon()
            raise
        await session.request("close")

    def close(self) -> None:
        """Stop the processes."""
        self._workers.close()


class EnvironmentSession:
    """One episode's handle on its instance of the environment, which lives in another process."""

    def __init__(self, name: str, worker: Worker, episode_id: int, conversation: Conversation) -> None:
        self._name = name
        self._worker = worker
        self._episode_id = episode_id
        self._conversation = conversation

    async def step(self, response: str) -> Messages:
        """Send the policy's turn and record its reward. Returns the reply, or no messages if the episode is done."""
        conversation = self._conversation
        reply, is_done = await self.request("step", response)
        conversation.add_reward("environment", reply.reward)
        conversation.record_metrics(f"env/{self._name}", reply.metrics)
        try:
            return [] if is_done else [reply.to_message("user", conversation.template)]
        except ValueError as error:
            raise ChildFailed(str(error)) from None

    async def request(self, method: str, *arguments: Any) -> Any:
        """Call a method in the process, and charge the episode for its own share of the time.

        A call that times out stops the process, since users' code cannot be interrupted.
        """
        seconds = self._conversation.limits.tool_timeout
        try:
            with self._conversation.time_budget.pause():
                async with clock.timeout(seconds):
                    result, own_seconds = await self._worker.child.call(method, self._episode_id, *arguments)
        except TimeoutError:
            self._worker.stop_as_lost(f"missed its deadline in {method}")
            raise ChildFailed(f"no result within rollout.multi_turn.tool_timeout={seconds:g} s") from None
        self._conversation.time_budget.charge(own_seconds)
        return result

    def abandon(self) -> None:
        """Close the instance without waiting, for an episode that has failed or is cancelled."""
        self._worker.child.call("close", self._episode_id)
