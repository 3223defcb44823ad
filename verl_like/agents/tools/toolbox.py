"""Answering an episode's calls. Whatever goes wrong becomes a reply, which the model can learn from."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from verl_like.agents.conversation import Conversation
from verl_like.agents.replies import Reply
from verl_like.agents.stopwatch import Stopwatch
from verl_like.agents.tools.tool import Options, Tool
from verl_like.chat.tool_calls import Call, parse_calls
from verl_like.config.secrets import safe_text
from verl_like.data.rows import without_nulls
from verl_like.errors import blame_user_code, cause_of
from verl_like.rpc import clock

logger = logging.getLogger(__name__)

_COUNTS = ("calls", "bad_calls", "errors", "timeouts", "cut_replies", "wait_seconds")
_CUT = "...(cut)..."


class Toolbox:
    def __init__(self, tools: Iterable[Tool] = ()) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self.schemas = [tool.schema for tool in self.tools.values()]
        self._reported: set[tuple[str, type]] = set()

    @asynccontextmanager
    async def session(self, conversation: Conversation) -> AsyncIterator["Session"]:
        session = Session(self, conversation)
        try:
            yield session
        finally:
            await session.close()

    def report(self, tool: str, error: Exception) -> None:
        """A broken tool would otherwise show only as a count."""
        if (tool, type(error)) not in self._reported:
            self._reported.add((tool, type(error)))
            cause = safe_text(blame_user_code(error) or cause_of(error))
            logger.warning("%.2000s\nThe tool %s failed. Further errors of this type are only counted.", cause, tool)

    async def close(self) -> None:
        for tool in self.tools.values():
            await tool.shut_down()


class Session:
    def __init__(self, toolbox: Toolbox, conversation: Conversation) -> None:
        self._toolbox, self._conversation, self._limits = toolbox, conversation, conversation.limits
        self._states: dict[str, asyncio.Task[Any]] = {}
        if toolbox.tools:
            conversation.counts.update({f"tools/{name}": 0 for name in _COUNTS})
            conversation.reward("tools", 0.0)

    def calls_in(self, token_ids: Sequence[int]) -> list[Call]:
        if not self._toolbox.tools:
            return []
        return parse_calls(self._conversation.template.decode(token_ids, special=True), self._limits.format)

    async def reply(self, call: Call, number: int) -> dict[str, Any]:
        self._count("calls")
        if refusal := self._refusal(call, number):
            return self._error(call, "bad_calls", refusal)
        conversation, tool = self._conversation, self._toolbox.tools[call.name]
        try:
            async with self._turn(tool), self._deadline():
                if call.name not in self._states:
                    self._states[call.name] = asyncio.create_task(tool.open(self._options(call.name)))
                state = await asyncio.shield(self._states[call.name])
                reply = await tool.run(state, call.typed(tool.schema), self._options(call.name))
            message = self._message(call, reply)
            self._earn(reply.reward)
        except TimeoutError:
            return self._error(call, "timeouts", "it gave no result in time")
        except Exception as error:
            self._toolbox.report(call.name, error)
            return self._error(call, "errors", cause_of(error))
        conversation.metrics |= {f"tools/{call.name}/{name}": value for name, value in reply.metrics.items()}
        return message

    @asynccontextmanager
    async def _turn(self, tool: Tool) -> AsyncIterator[None]:
        """The queue is not the model's doing, so it counts towards neither the call's time nor the episode's."""
        queued_at = time.monotonic()
        async with AsyncExitStack() as stack:
            with self._conversation.off_the_clock():
                await stack.enter_async_context(tool.turn())
            waited = time.monotonic() - queued_at
            self._conversation.counts["tools/wait_seconds"] += round(waited, 2)  # type: ignore[assignment]
            yield

    @asynccontextmanager
    async def _deadline(self) -> AsyncIterator[None]:
        limit, watch = min(self._limits.tool_timeout, self._conversation.seconds_left), Stopwatch(clock.now)
        try:
            with self._conversation.off_the_clock():
                async with clock.timeout(lambda: limit - watch.seconds()):
                    yield
        finally:
            self._conversation.charge(watch.seconds())

    def _refusal(self, call: Call, number: int) -> str | None:
        if number >= self._limits.max_parallel_calls:
            return f"a turn may make {self._limits.max_parallel_calls} call(s), so this one was not run"
        if call.fault:
            return f"the call cannot be read: {call.fault}"
        if call.name not in self._toolbox.tools:
            return f"there is no tool {call.name:.60}; there are {', '.join(self._toolbox.tools)}"
        return None

    def _error(self, call: Call, kind: str, cause: str) -> dict[str, Any]:
        self._count(kind)
        return self._message(call, Reply(f"Error: {safe_text(cause)}"))

    def _message(self, call: Call, reply: Reply) -> dict[str, Any]:
        text, most, template = reply.text, self._limits.max_tool_response_length, self._conversation.template
        if len(text) > most:
            self._count("cut_replies")
            head = {"left": most, "right": 0, "middle": most // 2}[self._limits.tool_response_truncate_side]
            text = text[:head] + _CUT + text[len(text) - (most - head) :]
        return Reply(text, reply.images).message("tool" if template.has_tool_role else "user", template)

    def _options(self, tool: str) -> Options:
        return without_nulls((self._conversation.row.extra_info.get("tools_kwargs") or {}).get(tool) or {})

    def _count(self, kind: str) -> None:
        self._conversation.counts[f"tools/{kind}"] += 1

    def _earn(self, reward: float) -> None:
        if not math.isfinite(reward):
            self._conversation.reward_failures["tools"] = f"a tool's reward is {reward}"
            raise ValueError(f"its reward is {reward}")
        self._conversation.reward("tools", reward)

    async def close(self) -> None:
        for name, opening in self._states.items():
            if not opening.done() or opening.cancelled() or opening.exception():
                opening.cancel()
                continue
            try:
                async with clock.timeout(self._limits.tool_timeout):
                    self._earn(await self._toolbox.tools[name].close(opening.result(), self._options(name)))
            except Exception as error:
                self._conversation.reward_failures["tools"] = f"the tool {name} gave no reward: {cause_of(error)}"
                self._toolbox.report(name, error)
                self._count("timeouts" if isinstance(error, TimeoutError) else "errors")
