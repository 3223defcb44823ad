"""The LangGraph adapter: a LangChain chat model that is the policy, so that an unchanged graph can be trained."""

import asyncio
import json
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, convert_to_openai_messages
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.errors import GraphRecursionError

from verl_like.agents.conversation import Branch, Conversation
from verl_like.agents.replies import Reply, address_reply
from verl_like.agents.user_code import EXECUTOR
from verl_like.chat.messages import IMAGE_TAG, Messages, ToolSchemas, normalize_message
from verl_like.data.images import picture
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
            raise UserError("The policy takes no stop strings. Use rollout.stop_token_ids.")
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
            run = self._graph.ainvoke({"messages": list(map(_to_langchain, row.messages))}, {"configurable": settings})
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


@dataclass(frozen=True, kw_only=True)
class _Turn:
    """The state of an episode just after one of the policy's turns, from which a later call can continue."""

    history: list[str]  # The fingerprints of the graph's messages, this turn's included.
    tools: ToolSchemas
    branch: Branch
    length: int  # Of the branch's trajectory at that point.
    messages: Messages  # Of the branch at that point.


class _GraphEpisode:
    """Maps a graph's calls to the chat model onto the branches of a conversation.

    A graph sends its whole history in each call. The part of it that the policy has already seen keeps its sampled
    token ids, and only the rest is tokenized.
    """

    def __init__(self, conversation: Conversation) -> None:
        self.loop = asyncio.get_running_loop()
        self._conversation = conversation
        self._has_ended = False
        self._turns: list[_Turn] = []
        self._tips: dict[Branch, _Turn] = {}  # The last turn of each branch that no call is extending.
        self._call_numbers = count()
        self._requests: list[asyncio.Task[list[int] | None]] = []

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
        history = list(map(_fingerprint, messages))
        longest_first = sorted(self._turns, key=lambda turn: -len(turn.history))
        prefixes = (
            turn for turn in longest_first if turn.tools == tools and turn.history == history[: len(turn.history)]
        )
        previous = next(prefixes, None)
        unseen = messages[len(previous.history) :] if previous else messages
        names = {call["id"]: call["name"] for message in messages for call in getattr(message, "tool_calls", ())}
        new_messages = [self._from_langchain(message, names) for message in convert_to_openai_messages(unseen)]
        branch = self._claim_branch(previous, new_messages, tools)

        request = asyncio.create_task(conversation.generate_turn(branch, new_messages if previous else None, tools))
        self._requests.append(request)
        turn_ids = await asyncio.shield(request)
        if turn_ids is None and not conversation.turns:
            raise ValueError(
                f"a prompt of {len(branch.prompt_ids)} tokens leaves no room. Raise data.max_prompt_length"
            )
        if turn_ids is None or branch.trajectory.truncated:
            raise _EpisodeOver

        message = self._build_ai_message(turn_ids, tools)
        turn = _Turn(
            history=[*history, _fingerprint(message)],
            tools=tools,
            branch=branch,
            length=len(branch.trajectory.token_ids),
            messages=branch.messages,
        )
        self._turns.append(turn)
        self._tips[branch] = turn
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _claim_branch(self, previous: _Turn | None, new_messages: Messages, tools: ToolSchemas) -> Branch:
        """Take the branch that ends at `previous`, or fork one if it has moved on or there is no previous turn."""
        conversation = self._conversation
        if previous is None:
            template = conversation.template
            [prompt_ids] = template.encode_prompts([template.render(new_messages, tools)])
            return conversation.fork(prompt_ids, new_messages)
        branch = previous.branch
        if self._tips.get(branch) is previous:
            del self._tips[branch]
            return branch
        return conversation.fork(
            [*branch.prompt_ids, *branch.trajectory.token_ids[: previous.length]], previous.messages
        )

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

    def _from_langchain(self, converted: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
        """Convert a graph's message, which LangChain has put in OpenAI's format, to what the chat template takes.

        `names` has the tool's name for each call's id.
        """
        template = self._conversation.template
        message = normalize_message(converted, "a message of the graph")
        if "images" in message:
            message["images"] = list(map(picture, message["images"]))
        for call in message.get("tool_calls", ()):  # Templates want the arguments as an object.
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        if message["role"] != "tool":
            return message
        images = message.get("images", [])
        reply = Reply(message["content"].replace(IMAGE_TAG, "", len(images)), images)
        call_id = str(message.get("tool_call_id"))
        name = names.get(call_id) or message.get("name", "")
        answer = reply.to_message(self._conversation.reply_encoder.tool_role, template)
        return address_reply(answer, name, call_id, template)


def _to_langchain(message: dict[str, Any]) -> dict[str, Any]:
    """Convert a row's message to what LangChain takes, where images are content parts with data URLs."""
    if "images" not in message:
        return message
    first, *others = ({"type": "text", "text": text} for text in message["content"].split(IMAGE_TAG))
    images = ({"type": "image_url", "image_url": {"url": image.data_url()}} for image in message["images"])
    parts = [first, *(part for pair in zip(images, others, strict=True) for part in pair)]
    return {"role": message["role"], "content": [part for part in parts if part.get("text") != ""]}


def _fingerprint(message: BaseMessage) -> str:
    """Serialize what identifies a message in a history. Ids and metadata are left out."""
    calls = [(call["name"], call["args"]) for call in getattr(message, "tool_calls", ())]
    return json.dumps([message.type, message.content, calls], default=str)
