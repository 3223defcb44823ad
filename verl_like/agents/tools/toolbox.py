"""Executing an episode's tool calls. Whatever goes wrong becomes a reply, which the policy can learn from."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import count
from typing import Any

from verl_like.agents.conversation import Conversation
from verl_like.agents.replies import Reply, address_reply
from verl_like.agents.timing import Stopwatch
from verl_like.agents.tools.tool import Tool, ToolKwargs
from verl_like.chat.messages import ToolSchemas
from verl_like.chat.tool_calls import ToolCall
from verl_like.config.secrets import sanitize_text
from verl_like.data.rows import Row
from verl_like.errors import describe_error, describe_user_code_error
from verl_like.rpc import clock

logger = logging.getLogger(__name__)

_COUNTERS = ("calls", "bad_calls", "errors", "timeouts", "cut_replies", "wait_seconds")
_TRUNCATION_MARKER = "...(cut)..."


class Toolbox:
    """The run's tools by name, which all episodes share."""

    def __init__(self, tools: Iterable[Tool] = ()) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self.schemas = [tool.schema for tool in self.tools.values()]
        self._logged_errors: set[tuple[str, type]] = set()

    def check(self, row: Row) -> None:
        """Raise ValueError if what a row's `extra_info` says about the tools is malformed."""
        by_tool = row.extra_info.get("tools_kwargs") or {}
        if not isinstance(by_tool, dict):
            raise ValueError(f"extra_info.tools_kwargs must be an object, by the tools' names, not {by_tool!r:.60}.")
        for name in by_tool.keys() & self.tools.keys():
            entry = by_tool[name] or {}
            if not isinstance(entry, dict) or not all(isinstance(kwargs or {}, dict) for kwargs in entry.values()):
                raise ValueError(
                    f"extra_info.tools_kwargs.{name} must hold objects such as create_kwargs, not {entry!r:.60}."
                )
        selection = row.extra_info.get("tool_selection") or []
        if not isinstance(selection, list) or not all(isinstance(name, str) for name in selection):
            raise ValueError(f"extra_info.tool_selection must be a list of tools' names, not {selection!r:.60}.")
        if self.tools and (unknown := [name for name in selection if name not in self.tools]):
            raise ValueError(f"extra_info.tool_selection names {unknown[0]}; the tools are {', '.join(self.tools)}.")

    def select(self, row: Row) -> dict[str, Tool]:
        """Return the tools that a row may call: those in its `extra_info.tool_selection`, or else all."""
        selection = row.extra_info.get("tool_selection")
        return {name: self.tools[name] for name in selection} if selection and self.tools else self.tools

    def get_schemas(self, row: Row) -> ToolSchemas:
        """Return the schemas that a row's prompt shows: its own, or else those of the tools that it may call."""
        return row.tools or [tool.schema for tool in self.select(row).values()]

    @asynccontextmanager
    async def open_session(self, conversation: Conversation) -> AsyncIterator["ToolSession"]:
        """Give an episode its session with the tools, and close it when the block ends."""
        session = ToolSession(self, conversation)
        try:
            yield session
        finally:
            await session.close()

    def log_error(self, tool: str, error: Exception) -> None:
        """Log the first error of each type from each tool. A broken tool would otherwise show only as a count."""
        if (tool, type(error)) not in self._logged_errors:
            self._logged_errors.add((tool, type(error)))
            cause = sanitize_text(describe_user_code_error(error) or describe_error(error))
            logger.warning("%.2000s\nThe tool %s failed. Further errors of this type are only counted.", cause, tool)

    async def close(self) -> None:
        """Shut every tool down, at the end of the run."""
        for tool in self.tools.values():
            await tool.shut_down()


class ToolSession:
    """One episode's use of the tools. It holds their per-episode state, and records rewards and counts."""

    def __init__(self, toolbox: Toolbox, conversation: Conversation) -> None:
        self._toolbox = toolbox
        self._conversation = conversation
        self._limits = conversation.limits
        self._tools = toolbox.select(conversation.row)
        self._states: dict[str, asyncio.Task[Any]] = {}  # By tool, the task that opens it for this episode.
        self._call_numbers = count()
        if toolbox.tools:
            conversation.parser.check()  # A row's own template arguments may change the format.
            conversation.add_counts({f"tools/{name}": 0 for name in _COUNTERS})
            conversation.add_reward("tools", 0.0)

    async def execute(self, call: ToolCall, index: int) -> dict[str, Any]:
        """Run call number `index` of a turn, and return the message that replies to it, with a result or an error."""
        call_id = self._conversation.parser.assign_id(call, next(self._call_numbers))
        return address_reply(await self._run(call, index), call.name, call_id, self._conversation.template)

    async def _run(self, call: ToolCall, index: int) -> dict[str, Any]:
        self._count("calls")
        if reason := self._find_rejection_reason(call, index):
            return self._count_and_reply_error("bad_calls", reason)
        tool = self._tools[call.name]
        try:
            async with self._wait_for_slot(tool), self._time_limit():
                if call.name not in self._states:
                    self._states[call.name] = asyncio.create_task(tool.open(self._get_tool_kwargs(call.name)))
                state = await asyncio.shield(self._states[call.name])
                reply = await tool.run(state, call.coerce_arguments(tool.schema), self._get_tool_kwargs(call.name))
            message = self._build_message(reply)
            self._add_reward(reply.reward)
        except TimeoutError:
            return self._count_and_reply_error("timeouts", "it gave no result in time")
        except Exception as error:
            self._toolbox.log_error(call.name, error)
            return self._count_and_reply_error("errors", describe_error(error))
        self._conversation.record_metrics(f"tools/{call.name}", reply.metrics)
        return message

    @asynccontextmanager
    async def _wait_for_slot(self, tool: Tool) -> AsyncIterator[None]:
        """Hold one of a tool's slots. The queue is not the policy's doing, so neither timeout counts the wait."""
        queued_at = time.monotonic()
        async with AsyncExitStack() as stack:
            with self._conversation.time_budget.pause():
                await stack.enter_async_context(tool.acquire_slot())
            waited = time.monotonic() - queued_at
            self._conversation.add_counts({"tools/wait_seconds": round(waited, 2)})
            yield

    @asynccontextmanager
    async def _time_limit(self) -> AsyncIterator[None]:
        """Raise TimeoutError at the call's or the episode's timeout, and charge the episode for the call's own time."""
        limit = min(self._limits.tool_timeout, self._conversation.time_budget.seconds_left)
        stopwatch = Stopwatch(clock.now)
        try:
            with self._conversation.time_budget.pause():
                async with clock.timeout(lambda: limit - stopwatch.seconds()):
                    yield
        finally:
            self._conversation.time_budget.charge(stopwatch.seconds())

    def _find_rejection_reason(self, call: ToolCall, index: int) -> str | None:
        if index >= self._limits.max_parallel_calls:
            return f"a turn may make {self._limits.max_parallel_calls} call(s), so this one was not run"
        if call.error:
            return f"the call cannot be read: {call.error}"
        if call.name not in self._tools:
            return f"there is no tool {call.name:.60}; there are {', '.join(self._tools)}"
        return None

    def _count_and_reply_error(self, counter: str, cause: str) -> dict[str, Any]:
        self._count(counter)
        return self._build_message(Reply(f"Error: {sanitize_text(cause)}"))

    def _build_message(self, reply: Reply) -> dict[str, Any]:
        """Build the message of a reply, truncated to max_tool_response_length characters."""
        text = reply.text
        max_length = self._limits.max_tool_response_length
        if len(text) > max_length:
            self._count("cut_replies")
            head = {"left": max_length, "right": 0, "middle": max_length // 2}[self._limits.tool_response_truncate_side]
            text = text[:head] + _TRUNCATION_MARKER + text[len(text) - (max_length - head) :]
        return Reply(text, reply.images).to_message(
            self._conversation.reply_encoder.tool_role, self._conversation.template
        )

    def _get_tool_kwargs(self, tool: str) -> ToolKwargs:
        return (self._conversation.row.extra_info.get("tools_kwargs") or {}).get(tool) or {}

    def _count(self, counter: str) -> None:
        self._conversation.add_counts({f"tools/{counter}": 1})

    def _add_reward(self, reward: float) -> None:
        if not math.isfinite(reward):
            self._conversation.fail_reward("tools", f"a tool's reward is {reward}")
            raise ValueError(f"its reward is {reward}")
        self._conversation.add_reward("tools", reward)

    async def close(self) -> None:
        """Close each tool that the episode opened, and collect its final reward."""
        for name, opening in self._states.items():
            if not opening.done() or opening.cancelled() or opening.exception():
                opening.cancel()
                continue
            try:
                async with clock.timeout(self._limits.tool_timeout):
                    self._add_reward(await self._tools[name].close(opening.result(), self._get_tool_kwargs(name)))
            except Exception as error:
                self._conversation.fail_reward("tools", f"the tool {name} gave no reward: {describe_error(error)}")
                self._toolbox.log_error(name, error)
                self._count("timeouts" if isinstance(error, TimeoutError) else "errors")
