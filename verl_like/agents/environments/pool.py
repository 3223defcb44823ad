"""The controller's side of an environment: its pool of processes, and each episode's session with one of them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from verl_like.agents.conversation import Conversation
from verl_like.agents.environments.spec import EnvironmentSpec
from verl_like.chat.messages import Messages
from verl_like.rpc import clock
from verl_like.rpc.children import ChildFailed, ChildLost, ChildProcess
from verl_like.tracking.recoveries import Recoveries


class EnvironmentPool:
    """The processes of one environment. Episodes are assigned round-robin, and each process serves many at once."""

    def __init__(self, name: str, spec: EnvironmentSpec, logs: Path, recoveries: Recoveries) -> None:
        self.name = name
        self._log = logs / f"{name}.log"
        self._shared = [_EnvironmentProcess(name, spec, self._log, recoveries) for _ in range(spec.num_workers)]
        self._spare = _EnvironmentProcess(name, spec, self._log, recoveries)  # It runs one episode at a time.
        self._spare_lock = asyncio.Lock()
        self._numbers = count()

    async def run_episode(
        self, conversation: Conversation, agent: Callable[["EnvironmentSession"], Awaitable[None]]
    ) -> None:
        """Run an agent loop against a new instance of the environment.

        If the process dies, the episode runs again. Its third attempt is alone in the spare process, so an episode
        that kills its process cannot make the others fail.
        """
        process = self._shared[next(self._numbers) % len(self._shared)]
        if not (
            await self._try_episode(conversation, agent, process)
            or await self._try_episode(conversation, agent, process)
        ):
            async with self._spare_lock:
                if not await self._try_episode(conversation, agent, self._spare):
                    conversation.fail(f"the process of the environment {self.name} died; see {self._log}")
        prefix = f"env/{self.name}"
        conversation.add_counts({f"{prefix}/episodes": 1, f"{prefix}/failures": int(bool(conversation.failure))})
        if not conversation.failure:
            conversation.record_metrics(
                prefix, {"reward": conversation.rewards["environment"], "turns": conversation.turns}
            )

    async def _try_episode(
        self,
        conversation: Conversation,
        agent: Callable[["EnvironmentSession"], Awaitable[None]],
        process: "_EnvironmentProcess",
    ) -> bool:
        """Run the episode from its start in one process. Returns False if the process was lost."""
        conversation.restart()
        conversation.add_reward("environment", 0.0)
        row = conversation.row
        task = {"messages": row.messages, "data_source": row.data_source, "ground_truth": row.ground_truth}
        try:
            with conversation.time_budget.pause():  # The process may have to start.
                session = EnvironmentSession(self.name, await process.connect(), next(self._numbers), conversation)
            await session.request("start", task | {"extra_info": row.extra_info, "seed": conversation.seed})
            try:
                await agent(session)
            except BaseException:
                session.abandon()
                raise
            await session.request("close")
        except ChildLost:  # Another episode may have killed the process.
            return False
        except ChildFailed as error:
            conversation.fail(f"{error}\nin the environment {self.name}")
        return True

    def close(self) -> None:
        """Stop the processes."""
        for process in (*self._shared, self._spare):
            process.stop()


class EnvironmentSession:
    """One episode's handle on its instance of the environment, which lives in another process."""

    def __init__(self, name: str, connection: "_Connection", episode_id: int, conversation: Conversation) -> None:
        self._name = name
        self._connection = connection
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
                    result, own_seconds = await self._connection.child.call(method, self._episode_id, *arguments)
        except TimeoutError:
            self._connection.stop_as_lost(f"missed its deadline in {method}")
            raise ChildFailed(f"no result within rollout.multi_turn.tool_timeout={seconds:g} s") from None
        self._conversation.time_budget.charge(own_seconds)
        return result

    def abandon(self) -> None:
        """Close the instance without waiting, for an episode that has failed or is cancelled."""
        self._connection.child.call("close", self._episode_id)


class _EnvironmentProcess:
    """One slot of the pool. Its process is started on first use, and again after it is lost."""

    def __init__(self, name: str, spec: EnvironmentSpec, log: Path, recoveries: Recoveries) -> None:
        self._name = name
        self._spec = spec
        self._log = log
        self._recoveries = recoveries
        self._connection: _Connection | None = None
        self._start_lock = asyncio.Lock()

    async def connect(self) -> "_Connection":
        async with self._start_lock:
            if not (self._connection and self._connection.child.is_running):
                self.stop()
                self._log_event("starting")
                self._connection = _Connection(ChildProcess(f"{__package__}.process", self._log), self._report_loss)
                await self._connection.open(self._name, self._spec)
            return self._connection

    def _report_loss(self, cause: str) -> None:
        self._log_event(cause)
        description = f"A process of the environment {self._name} {cause}; see {self._log}."
        self._recoveries.record(
            "environment_restarts", description, "It is replaced, and its episodes are played again"
        )

    def _log_event(self, event: str) -> None:
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError), self._log.open("a") as log:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), f"A process of {self._name}: {event}", file=log)

    def stop(self) -> None:
        if self._connection:
            self._connection.child.stop()


class _Connection:
    """One life of a process. Its loss is reported once, however many episodes notice it."""

    def __init__(self, child: ChildProcess, report_loss: Callable[[str], None]) -> None:
        self.child, self._report_loss = child, report_loss

    async def open(self, name: str, spec: EnvironmentSpec) -> None:
        try:
            await self.child.start(name, spec, on_loss=lambda: self.stop_as_lost("died"))
        except BaseException:
            self.child.stop()
            raise

    def stop_as_lost(self, cause: str) -> None:
        if self.child.is_running:
            self._report_loss(cause)
            self.child.stop()
