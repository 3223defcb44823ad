"""The controller's side of an environment: its processes, and each episode's visit to one."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from verl_like.agents.conversation import Conversation
from verl_like.agents.environments.spec import EnvironmentSpec
from verl_like.chat.template import Messages
from verl_like.rpc import clock
from verl_like.rpc.children import Child, ChildFailed, ChildLost
from verl_like.tracking.recoveries import Recoveries


class EnvironmentPool:
    def __init__(self, name: str, spec: EnvironmentSpec, logs: Path, recoveries: Recoveries) -> None:
        self.name, self._log = name, logs / f"{name}.log"
        *self._shared, self._spare = (_Process(name, spec, self._log, recoveries) for _ in range(spec.num_workers + 1))
        self._spare_is_free, self._numbers = asyncio.Lock(), count()

    async def host(self, conversation: Conversation, agent: Callable[["Visit"], Awaitable[None]]) -> None:
        """An episode whose process dies is played again, and the third time alone, so one cannot doom the others."""
        process = self._shared[next(self._numbers) % len(self._shared)]
        if not (await self._play(conversation, agent, process) or await self._play(conversation, agent, process)):
            async with self._spare_is_free:
                if not await self._play(conversation, agent, self._spare):
                    conversation.failure = f"the process of the environment {self.name} died; see {self._log}"
        prefix = f"env/{self.name}"
        conversation.counts.update({f"{prefix}/episodes": 1, f"{prefix}/failures": int(bool(conversation.failure))})
        if not conversation.failure:
            conversation.metrics[f"{prefix}/reward"] = conversation.rewards["environment"]
            conversation.metrics[f"{prefix}/turns"] = conversation.turns

    async def _play(
        self, conversation: Conversation, agent: Callable[["Visit"], Awaitable[None]], process: "_Process"
    ) -> bool:
        conversation.restart()
        conversation.reward("environment", 0.0)
        row = conversation.row
        task = {"messages": row.messages, "data_source": row.data_source, "ground_truth": row.ground_truth}
        try:
            with conversation.off_the_clock():  # The process may have to start.
                visit = Visit(self.name, await process.connection(), next(self._numbers), conversation)
            await visit.ask("start", task | {"extra_info": row.extra_info, "seed": conversation.seed})
            try:
                await agent(visit)
            except BaseException:
                visit.leave()
                raise
            await visit.ask("close")
        except ChildLost:  # Perhaps through another episode's fault.
            return False
        except ChildFailed as error:
            conversation.failure = f"{error}\nin the environment {self.name}"
        return True

    def close(self) -> None:
        for process in (*self._shared, self._spare):
            process.stop()


class Visit:
    def __init__(self, name: str, connection: "_Connection", number: int, conversation: Conversation) -> None:
        self._name, self._connection, self._number, self._conversation = name, connection, number, conversation

    async def step(self, answer: str) -> Messages:
        """Its reply, or none if the episode is over."""
        conversation = self._conversation
        reply, is_done = await self.ask("step", answer)
        conversation.reward("environment", reply.reward)
        conversation.metrics |= {f"env/{self._name}/{name}": value for name, value in reply.metrics.items()}
        try:
            return [] if is_done else [reply.message("user", conversation.template)]
        except ValueError as error:
            raise ChildFailed(str(error)) from None

    async def ask(self, method: str, *arguments: Any) -> Any:
        seconds = self._conversation.limits.tool_timeout
        try:
            with self._conversation.off_the_clock():
                async with clock.timeout(seconds):
                    result, own_seconds = await self._connection.child.call(method, self._number, *arguments)
        except TimeoutError:
            self._connection.lose(f"missed its deadline in {method}")
            raise ChildFailed(f"no result within rollout.multi_turn.tool_timeout={seconds:g} s") from None
        self._conversation.charge(own_seconds)
        return result

    def leave(self) -> None:
        self._connection.child.call("close", self._number)


class _Process:
    """Started on first use, and again after it is lost."""

    def __init__(self, name: str, spec: EnvironmentSpec, log: Path, recoveries: Recoveries) -> None:
        self._name, self._spec, self._log, self._recoveries = name, spec, log, recoveries
        self._connection: _Connection | None = None
        self._starting = asyncio.Lock()

    async def connection(self) -> "_Connection":
        async with self._starting:
            if not (self._connection and self._connection.child.is_running):
                self.stop()
                self._record("starting")
                self._connection = _Connection(Child(f"{__package__}.process", self._log), self._note_loss)
                await self._connection.open(self._name, self._spec)
            return self._connection

    def _note_loss(self, cause: str) -> None:
        self._record(cause)
        loss = f"A process of the environment {self._name} {cause}; see {self._log}."
        self._recoveries.note("environment_restarts", loss, "It is replaced, and its episodes are played again")

    def _record(self, event: str) -> None:
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError), self._log.open("a") as log:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), f"A process of {self._name}: {event}", file=log)

    def stop(self) -> None:
        if self._connection:
            self._connection.child.stop()


class _Connection:
    def __init__(self, child: Child, note_loss: Callable[[str], None]) -> None:
        self.child, self._note_loss = child, note_loss

    async def open(self, name: str, spec: EnvironmentSpec) -> None:
        try:
            await self.child.start(name, spec, on_loss=lambda: self.lose("died"))
        except BaseException:
            self.child.stop()
            raise

    def lose(self, cause: str) -> None:
        if self.child.is_running:
            self._note_loss(cause)
            self.child.stop()
