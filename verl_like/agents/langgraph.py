"""The LangGraph adapter: a LangChain chat model that is the policy, so that an unchanged graph can be trained."""

import asyncio
import json
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import count
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, convert_to_openai_messages
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.errors import GraphRecursionError

from verl_like.agents.conversation import Conversation
from verl_like.agents.replies import to_openai_message
from verl_like.agents.tree import ContextTooLong, EpisodeTree, Turn, TurnRequest
from verl_like.agents.user_code import EXECUTOR
from verl_like.chat.messages import Messages, ToolSchemas, normalize_message
from verl_like.errors import ConfigError, UserError, WorkerError, describe_error, describe_user_code_error
from verl_like.plugins import load_callable
from verl_like.rpc import clock

_CURRENT_EPISODE: ContextVar["_GraphEpisode"] = ContextVar("episode")
# A graph may pass these options with these values, since the policy behaves so anyway.
_NO_OP_OPTIONS = {"tool_choice": "auto", "parallel_tool_calls": True, "strict": False, "stream": False, "n": 1}


class _EpisodeOver(Exception):
    """The episode has used up its turns, tokens or time."""


class PolicyChatModel(BaseChatModel):
    """The policy as a LangChain chat model.

    It generates for whichever episode calls it, so one compiled graph serves them all.
    """

    has_bound_tools: bool = False

    @property
    def _llm_type(self) -> str:
        return "verl_like"

    def bind_tools(self, tools: Sequence[Any], **options: Any) -> Any:
        """Return this model with tools, whose schemas then go into its prompts."""
        self.has_bound_tools = True
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **options)

    async def _agenerate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        return await asyncio.wrap_future(self._submit(messages, stop, options))

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        # LangGraph runs a plain node on a thread. A call that blocked the event loop would wait for itself.
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return self._submit(messages, stop, options).result()
        raise UserError("An async node of the graph calls the model's invoke. Write await model.ainvoke(...).")

    def _submit(self, messages: list[BaseMessage], stop: Any, options: dict[str, Any]) -> Any:
        """Check a call's options, and start it on the current episode's event loop. Returns a concurrent future."""
        if stop:
            raise UserError(
                "The policy takes no stop strings from a graph. Set rollout.stop or rollout.stop_token_ids."
            )
        for name, value in options.items():
            if name != "tools" and value not in (None, _NO_OP_OPTIONS.get(name)):
                raise UserError(
                    f"The graph asks the policy for {name}={value!r:.60}, and it samples as the run's config says. "
                    "Remove that, and set data.max_response_length, rollout.temperature or the like."
                )
        if not (episode := _CURRENT_EPISODE.get(None)):
            raise UserError("The policy's chat model answers only inside an episode of a run.")
        return asyncio.run_coroutine_threadsafe(episode.respond(messages, options.get("tools", [])), episode.loop)


class GraphAgent:
    """An agent loop that runs the user's graph.

    `name` is the import path of a function from a chat model to a graph.
    """

    def __init__(self, name: str, key: str) -> None:
        build: Callable[..., Any] = load_callable(name, key)
        model = PolicyChatModel()
        try:
            graph = build(model)
            self._graph = graph if hasattr(graph, "ainvoke") else graph.compile()
        except Exception as error:
            cause = describe_user_code_error(error) or describe_error(error)
            raise ConfigError(f"{cause}\n{key}: {name} must take a chat model, and return a graph.") from None
        self.binds_tools = model.has_bound_tools  # As far as is known now: a node may bind some when it runs.

    async def __call__(self, conversation: Conversation) -> None:
        """Run the graph on the row's messages, until it ends or the episode reaches a limit."""
        episode = _GraphEpisode(conversation)
        _CURRENT_EPISODE.set(episode)
        # Plain nodes and tools run on the loop's executor, and the default one has only a few threads.
        episode.loop.set_default_executor(EXECUTOR)
        row = conversation.row
        settings = {"thread_id": f"{conversation.seed}-{id(episode)}", "extra_info": row.extra_info}
        try:
            run = self._graph.ainvoke(
                {"messages": list(map(to_openai_message, row.messages))}, {"configurable": settings}
            )
            async with clock.timeout(lambda: conversation.time_budget.seconds_left):
                await run
        except (_EpisodeOver, GraphRecursionError):
            pass
        except Exception as error:
            if not conversation.time_budget.is_spent:
                conversation.fail(f"{describe_user_code_error(error) or describe_error(error)}\nin the graph")
            if isinstance(error, UserError):
                raise
        finally:
            episode.end()
        conversation.count_timeout()
        await episode.drain_requests()


class _GraphEpisode:
    """Answers a graph's calls to the chat model, each of which has the whole history, from an episode's tree."""

    def __init__(self, conversation: Conversation) -> None:
        self.loop = asyncio.get_running_loop()
        self._conversation = conversation
        self._tree = EpisodeTree(conversation)
        self._has_ended = False
        self._call_numbers = count()
        self._requests: list[asyncio.Task[Turn]] = []

    def end(self) -> None:
        """Refuse any further call, such as one from a node that still runs on a thread."""
        self._has_ended = True

    async def drain_requests(self) -> None:
        """Wait for the requests to the engine, so that none outlives its batch.

        An engine's error belongs to the run, so it is raised here even if the graph caught it.
        """
        for outcome in await asyncio.gather(*self._requests, return_exceptions=True):
            if isinstance(outcome, WorkerError | UserError):
                raise outcome

    async def respond(self, messages: list[BaseMessage], tools: ToolSchemas) -> ChatResult:
        """Generate the policy's turn after these messages."""
        conversation = self._conversation
        if self._has_ended or conversation.is_over:
            raise _EpisodeOver
        if tools:
            conversation.parser.check()
        turn_request = TurnRequest(messages=_from_langchain(messages), template=conversation.template, tools=tools)
        self._requests.append(request := asyncio.create_task(self._tree.sample(turn_request)))
        try:
            turn = await asyncio.shield(request)
        except ContextTooLong:
            if conversation.turns:
                raise _EpisodeOver from None
            raise
        if turn.branch.trajectory.truncated:
            raise _EpisodeOver
        message = self._build_ai_message(list(conversation.strip_stop_token(turn.generation.token_ids)), tools)
        [turn.told] = _from_langchain([message])
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _build_ai_message(self, turn_ids: list[int], tools: ToolSchemas) -> AIMessage:
        """Convert a sampled turn to a LangChain message, with its tool calls parsed."""
        parser = self._conversation.parser
        turn = parser.parse(turn_ids)
        extras = {"reasoning_content": turn.reasoning} if turn.reasoning else {}
        if not (calls := turn.calls if tools else []):
            return AIMessage(turn.text, additional_kwargs=extras)
        schemas = {tool["function"]["name"]: tool for tool in tools}
        num_malformed = len([call for call in calls if call.error])
        self._conversation.add_counts({"tools/calls": len(calls), "tools/bad_calls": num_malformed})
        valid, invalid = [], []
        for call in calls:
            entry = {"name": call.name, "id": parser.assign_id(call, next(self._call_numbers))}
            if call.error:
                invalid.append(entry | {"args": "", "error": call.error})
            else:
                arguments = call.coerce_arguments(schemas[call.name]) if call.name in schemas else call.arguments
                valid.append(entry | {"args": arguments})
        return AIMessage(turn.content, additional_kwargs=extras, tool_calls=valid, invalid_tool_calls=invalid)


def _from_langchain(messages: Sequence[BaseMessage]) -> Messages:
    """Convert a graph's messages to normal form, in which a tool's reply has the name of its call."""
    names = {call["id"]: call["name"] for message in messages for call in getattr(message, "tool_calls", ())}
    converted = [normalize_message(each, "a message of the graph") for each in convert_to_openai_messages(messages)]
    for message in converted:
        for call in message.get("tool_calls", ()):  # Templates want the arguments as an object.
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        if message.get("tool_call_id") in names:
            message["name"] = names[message["tool_call_id"]]
    return converted
