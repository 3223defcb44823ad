"""Anthropic's messages API."""

# ruff: noqa: RUF012  # Pydantic copies the mutable defaults of fields.

import json
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Annotated, Any, ClassVar

from pydantic import Field

from verl_like.chat.messages import Message, Messages
from verl_like.chat.wire import history
from verl_like.chat.wire.events import format_named_events
from verl_like.chat.wire.fields import (
    NO_HOSTED_TOOLS,
    NO_SERVER_STATE,
    Json,
    JsonObjects,
    PositiveInt,
    RequestBody,
    StopStrings,
    Unsupported,
    build_refusal,
    expect,
    get_optional,
    list_stop_strings,
    read_tool_choice,
)
from verl_like.chat.wire.formats import read_format
from verl_like.chat.wire.types import ChatReply, ChatRequest, Choice
from verl_like.errors import RequestError

# Claude Code begins its system prompt with such a block. It is meant for the API, and changes with each request.
_BILLING_BLOCK = "x-anthropic-billing-header"
_SIGNATURE = "unsigned"  # Clients drop a thinking block that has none.


class MessagesBody(RequestBody):
    """`POST messages` and `POST messages/count_tokens`."""

    # Whether the model thinks is up to it and its chat template. Nothing is cleared from a conversation here.
    IGNORED: ClassVar[frozenset[str]] = RequestBody.IGNORED | {
        *("thinking", "context_management", "compaction", "betas", "anthropic_beta", "anthropic_version"),
        *("speed", "inference_geo", "diagnostics", "billing_policy", "fallbacks", "server_timeout_minutes"),
        *("user_profile_id", "workspace_id"),
    }
    UNSUPPORTED: ClassVar[Mapping[str, Unsupported]] = {
        **RequestBody.UNSUPPORTED,
        "output_format": Unsupported("Use output_config.format, which has replaced it."),
        "mcp_servers": Unsupported(NO_HOSTED_TOOLS, ([],)),
        "container": Unsupported(NO_HOSTED_TOOLS),
        "thread": Unsupported(NO_SERVER_STATE),
    }

    messages: Annotated[JsonObjects, Field(min_length=1)]
    system: str | JsonObjects = ""
    max_tokens: PositiveInt | None = None
    stop_sequences: StopStrings = []
    tools: JsonObjects = []
    tool_choice: Json = {"type": "auto"}
    output_config: Json = {}
    chat_template_kwargs: Json = {}


def decode_request(body: MessagesBody) -> ChatRequest:
    """Bring a request to normal form. A last message of the assistant's is a prefill, which the model continues."""
    messages = _read_system(body.system)
    for index, message in enumerate(body.messages):
        messages += _read_message(message, f"messages[{index}]")
    messages = _join_assistant_messages(messages)
    if len(messages) > 1 and messages[-1] == history.build_assistant_message(""):  # An empty prefill.
        messages.pop()
    is_prefill = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    tools = [_read_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools)]
    return ChatRequest(
        messages=history.link_tool_replies(messages),
        max_tokens=body.max_tokens,
        stop=list_stop_strings(body.stop_sequences),
        constraint=read_format(
            get_optional(body.output_config, "format", dict, "output_config"), "output_config.format"
        ),
        parallel_tool_calls=not body.tool_choice.get("disable_parallel_tool_use"),
        template_options=({"continue_final_message": True} if is_prefill else {}) | body.chat_template_kwargs,
        **read_tool_choice(body.tool_choice, tools),
        **body.get_shared_fields(),
    )


def _read_tool(tool: Json, path: str) -> Json:
    if (kind := tool.get("type")) not in ("custom", None):
        raise build_refusal(f"{path}, of the type {kind!s:.60},", NO_HOSTED_TOOLS)
    return history.read_tool(tool, path, "input_schema")


def _read_system(system: str | list[Json]) -> Messages:
    if isinstance(system, list):
        system = [block for block in system if not str(block.get("text")).startswith(_BILLING_BLOCK)]
    message = history.build_message("system", system, "system")
    return [message] if message["content"] else []


def _read_message(fields: Json, path: str) -> Messages:
    """Read one message into one or more: the tools' results in a user's message are messages of their own."""
    role, content = fields.get("role"), fields.get("content")
    if role not in ("user", "assistant", "system"):
        raise RequestError(f"{path}.role must be user, assistant or system, not {role!r:.60}.")
    path = f"{path}.content"
    if not isinstance(content, list):
        return [history.build_message(role, content, path)]
    if role == "assistant":
        return [_read_assistant_blocks(content, path)]
    messages: Messages = []
    others: list[Any] = []
    for index, block in enumerate(content):
        if _get_type(block) == "tool_result":
            call_id = get_optional(block, "tool_use_id", str, f"{path}[{index}]")
            messages.append(history.build_tool_reply(call_id, block.get("content"), f"{path}[{index}].content"))
            block = ""  # In its place, so that an error gives the right index for the blocks after it.
        others.append(block)
    if len(messages) < len(content) or not content:
        messages.append(history.build_message(role, others, path))
    return messages


def _read_assistant_blocks(blocks: list[Any], path: str) -> Message:
    thoughts, calls, others = [], [], []
    for index, block in enumerate(blocks):
        kind, block_path = _get_type(block), f"{path}[{index}]"
        if kind == "thinking":
            thoughts.append(get_optional(block, "thinking", str, block_path))
        elif kind == "tool_use":
            call_id = get_optional(block, "id", str, block_path)
            name = expect(block.get("name"), str, f"{block_path}.name")
            calls.append(history.build_call(call_id, name, get_optional(block, "input", dict, block_path)))
        others.append("" if kind in ("thinking", "redacted_thinking", "tool_use") else block)
    text = history.build_message("assistant", others, path)["content"]
    return history.build_assistant_message(text, "\n".join(thoughts), calls)


def _join_assistant_messages(messages: Messages) -> Messages:
    """Make one turn of each run of the assistant's messages, such as a prefill and its continuation."""
    joined: Messages = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role == "assistant" and len(run) > 1:
            text = "".join(message["content"] for message in run)
            reasoning = "\n".join(message["reasoning_content"] for message in run if "reasoning_content" in message)
            calls = [call for message in run for call in message.get("tool_calls", ())]
            run = [history.build_assistant_message(text, reasoning, calls)]
        joined += run
    return joined


def _get_type(block: Any) -> Any:
    return block.get("type") if isinstance(block, dict) else None


def encode_reply(reply: ChatReply) -> Json:
    """Build the `message` object: any thinking, a text block unless the turn has only calls, and the calls."""
    [choice] = reply.choices
    text, calls = choice.message["content"], choice.message.get("tool_calls", ())
    blocks = []
    if reasoning := choice.message.get("reasoning_content"):
        blocks.append({"type": "thinking", "thinking": reasoning, "signature": _SIGNATURE})
    if text or not calls:
        blocks.append({"type": "text", "text": text})
    for call in calls:
        function = call["function"]
        blocks.append({"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]})
    stop_reason = _get_stop_reason(choice)
    return {
        "id": reply.id,
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": blocks,
        "stop_reason": stop_reason,
        "stop_sequence": choice.stop_string if stop_reason == "stop_sequence" else None,
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "output_tokens": len(choice.token_ids),
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 0,
        },
    }


def _get_stop_reason(choice: Choice) -> str:
    if choice.finish_reason == "stop":
        return "stop_sequence" if choice.stop_string else "end_turn"
    return "tool_use" if choice.finish_reason == "tool_calls" else "max_tokens"


def format_stream(message: Json) -> str:
    """Format a message as a stream, with each block's content in one delta."""
    return format_named_events(_iter_events(message))


def _iter_events(message: Json) -> Iterator[Json]:
    ending = {name: message[name] for name in ("stop_reason", "stop_sequence")}
    begun: Json = message | dict.fromkeys(ending) | {"content": [], "usage": message["usage"] | {"output_tokens": 0}}
    yield {"type": "message_start", "message": begun}
    for index, block in enumerate(message["content"]):
        empty, deltas = _split_block(block)
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}


def _split_block(block: Json) -> tuple[Json, list[Json]]:
    """Split a block into the empty block that begins it in a stream, and the deltas that fill it."""
    if block["type"] == "tool_use":
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    names = [name for name in block if name != "type"]  # `text`, or `thinking` and `signature`.
    return block | dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]
