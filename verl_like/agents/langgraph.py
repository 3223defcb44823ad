"""A LangChain chat model that is the policy, so that a LangGraph graph trains as it is."""

import asyncio
import json
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, convert_to_openai_messages
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.errors import GraphRecursionError

from verl_like.agents.calling import THREADS
from verl_like.agents.conversation import Branch, Conversation
from verl_like.agents.replies import Reply
from verl_like.chat.template import IMAGE, Messages, Schemas
from verl_like.chat.tool_calls import parse_calls, without_calls
from verl_like.data.images import picture
from verl_like.data.rows import message_of
from verl_like.errors import ConfigError, UserError, WorkerError, blame_user_code, cause_of
from verl_like.plugins import load_callable
from verl_like.rpc import clock

_EPISODE: ContextVar["_Episode"] = ContextVar("episode")
_AS_IT_IS = {"tool_choice": "auto", "parallel_tool_calls": True, "strict": False, "stream": False, "n": 1}


class _Over(Exception):
    """The episode has used up its turns, tokens or time."""


class PolicyChatModel(BaseChatModel):
    """It answers for whichever episode calls it, so one compiled graph serves them all."""

    @property
    def _llm_type(self) -> str:
        return "verl_like"

    def bind_tools(self, tools: Sequence[Any], **options: Any) -> Any:
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **options)

    async def _agenerate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        return await asyncio.wrap_future(self._ask(messages, stop, options))

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        """LangGraph runs a plain node on a thread. One that blocked the loop would wait for itself."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return self._ask(messages, stop, options).result()
        raise UserError("An async node of the graph calls the model's invoke. Write await model.ainvoke(...).")

    def _ask(self, messages: list[BaseMessage], stop: Any, options: dict[str, Any]) -> Any:
        if stop:
            raise UserError("The policy takes no stop strings. Use rollout.stop_token_ids.")
        for name, value in options.items():
            if name != "tools" and value not in (None, _AS_IT_IS.get(name)):
                raise UserError(
                    f"The graph asks the policy for {name}={value!r:.60}, and it samples as the run's config says. "
                    "Remove that, and set data.max_response_length, rollout.temperature or the like."
                )
        if not (episode := _EPISODE.get(None)):
            raise UserError("The policy's chat model answers only inside an episode of a run.")
        return asyncio.run_coroutine_threadsafe(episode.answer(messages, options.get("tools", [])), episode.loop)


class GraphAgent:
    def __init__(self, name: str, key: str) -> None:
        build: Callable[..., Any] = load_callable(name, key)
        try:
            graph = build(PolicyChatModel())
            self._graph = graph if hasattr(graph, "ainvoke") else graph.compile()
        except Exception as error:
            cause = blame_user_code(error) or cause_of(error)
            raise ConfigError(f"{cause}\n{key}: {name} must take a chat model, and return a graph.") from None

    async def __call__(self, conversation: Conversation) -> None:
        episode, row = _Episode(conversation), conversation.row
        _EPISODE.set(episode)
        episode.loop.set_default_executor(THREADS)  # For plain nodes and tools. Its own has only a few threads.
        settings = {"thread_id": f"{conversation.seed}-{id(episode)}", "extra_info": row.extra_info}
        try:
            run = self._graph.ainvoke(
                {"messages": list(map(episode.outward, row.messages))}, {"configurable": settings}
            )
            async with clock.timeout(lambda: conversation.seconds_left):
                await run
        except (_Over, GraphRecursionError):
            pass
        except Exception as error:
            if conversation.seconds_left > 0:
                conversation.failure = f"{blame_user_code(error) or cause_of(error)}\nin the graph"
            if isinstance(error, UserError):
                raise
        finally:
            episode.has_ended = True
        conversation.counts["episodes/timeouts"] += conversation.seconds_left <= 0
        # No request may outlive its batch. And the graph may have caught an engine's error, which is the run's.
        for outcome in await asyncio.gather(*episode.requests, return_exceptions=True):
            if isinstance(outcome, WorkerError | UserError):
                raise outcome


@dataclass(frozen=True)
class _Turn:
    """The graph's history just after an answer, and the tokens that it was."""

    history: list[str]
    tools: Schemas
    branch: Branch
    length: int
    messages: Messages


class _Episode:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation, self.loop, self.has_ended = conversation, asyncio.get_running_loop(), False
        self._turns: list[_Turn] = []
        self._ends: dict[Branch, _Turn] = {}  # Of the branches that no call is extending.
        self.requests: list[asyncio.Task[list[int] | None]] = []

    async def answer(self, given: list[BaseMessage], tools: Schemas) -> ChatResult:
        conversation = self._conversation
        if self.has_ended or conversation.is_over:
            raise _Over
        history = list(map(_identity, given))
        earlier = [turn for turn in self._turns if turn.tools == tools and turn.history == history[: len(turn.history)]]
        known = max(earlier, key=lambda turn: len(turn.history), default=None)
        new = list(map(self._inward, convert_to_openai_messages(given[len(known.history) if known else 0 :])))
        if known is None:
            branch = conversation.fork(
                conversation.template.prompts([conversation.template.render(new, tools)])[0], new
            )
        elif self._ends.get(known.branch) is known:
            branch = self._ends.pop(known.branch).branch
        else:
            branch = conversation.fork(
                [*known.branch.prompt_ids, *known.branch.episode.token_ids[: known.length]], known.messages
            )
        self.requests.append(asyncio.create_task(conversation.speak(branch, new if known else None)))
        said = await asyncio.shield(self.requests[-1])
        if said is None and not conversation.turns:
            raise ValueError(
                f"a prompt of {len(branch.prompt_ids)} tokens leaves no room. Raise data.max_prompt_length"
            )
        if said is None or branch.episode.truncated:
            raise _Over
        message = self._message(said, tools)
        turn = _Turn([*history, _identity(message)], tools, branch, len(branch.episode.token_ids), branch.messages)
        self._turns.append(turn)
        self._ends[branch] = turn
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _message(self, said: list[int], tools: Schemas) -> AIMessage:
        template, form = self._conversation.template, self._conversation.limits.format
        text, schemas = template.decode(said, special=True), {tool["function"]["name"]: tool for tool in tools}
        if not (calls := parse_calls(text, form) if tools else []):
            return AIMessage(template.decode(said))
        self._conversation.counts.update(
            {"tools/calls": len(calls), "tools/bad_calls": sum(bool(c.fault) for c in calls)}
        )
        good, bad = [], []
        for number, call in enumerate(calls):
            named = {"name": call.name, "id": f"call_{len(self._turns)}_{number}"}
            if call.fault:
                bad.append(named | {"args": "", "error": call.fault})
            else:
                good.append(
                    named | {"args": call.typed(schemas[call.name]) if call.name in schemas else call.arguments}
                )
        return AIMessage(without_calls(text, form), tool_calls=good, invalid_tool_calls=bad)

    def outward(self, message: dict[str, Any]) -> dict[str, Any]:
        """A row's message as LangChain takes it."""
        if "images" not in message:
            return message
        first, *others = ({"type": "text", "text": text} for text in message["content"].split(IMAGE))
        images = ({"type": "image_url", "image_url": {"url": each.data_url()}} for each in message["images"])
        parts = [first, *(part for pair in zip(images, others, strict=True) for part in pair)]
        return {"role": message["role"], "content": [part for part in parts if part.get("text") != ""]}

    def _inward(self, converted: dict[str, Any]) -> dict[str, Any]:
        template, message = self._conversation.template, message_of(converted, "a message of the graph")
        if "images" in message:
            message["images"] = list(map(picture, message["images"]))
        for call in message.get("tool_calls", ()):  # Templates want the arguments as an object.
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        if message["role"] != "tool":
            return message
        reply = Reply(message["content"].replace(IMAGE, "", len(images := message.get("images", []))), images)
        return reply.message("tool" if template.has_tool_role else "user", template)


def _identity(message: BaseMessage) -> str:
    calls = [(call["name"], call["args"]) for call in getattr(message, "tool_calls", ())]
    return json.dumps([message.type, message.content, calls], default=str)
