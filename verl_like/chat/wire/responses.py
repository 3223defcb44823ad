"""Requests to OpenAI's responses API, whose conversation is a flat list of items, several to an assistant's turn."""

# ruff: noqa: RUF012  # Pydantic copies the mutable defaults of fields.

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from verl_like.chat.messages import Message, Messages
from verl_like.chat.wire import history
from verl_like.chat.wire.fields import (
    NO_HOSTED_TOOLS,
    NO_SERVER_STATE,
    Json,
    JsonObjects,
    PositiveInt,
    RequestBody,
    StopStrings,
    Texts,
    Unsupported,
    build_refusal,
    expect,
    get_optional,
    list_stop_strings,
    read_tool_choice,
)
from verl_like.chat.wire.formats import read_format
from verl_like.chat.wire.response_store import ResponseStore
from verl_like.chat.wire.types import ChatRequest
from verl_like.errors import RequestError

_ITEM_ID = re.compile(r"[a-z]+_(.+)_item\d+")


class ResponseBody(RequestBody):
    """`POST responses`."""

    # Nothing is truncated or compacted here: a conversation that is too long gets an error.
    IGNORED: ClassVar[frozenset[str]] = RequestBody.IGNORED | {
        *("truncation", "context_management", "max_tool_calls", "stream_options"),
        *("client_metadata", "storage_routing", "image"),
    }
    UNSUPPORTED: ClassVar[Mapping[str, Unsupported]] = {
        **RequestBody.UNSUPPORTED,
        "background": Unsupported("Remove it, and wait for the response.", (False,)),
        "conversation": Unsupported(f"{NO_SERVER_STATE} Or use previous_response_id."),
        "prompt": Unsupported("No prompts are stored here: send the text as instructions."),
    }

    input: str | JsonObjects = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: PositiveInt | None = None
    stop: str | StopStrings = []
    tools: JsonObjects = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    include: Texts = []
    reasoning: Json = {}
    text: Json = {}
    chat_template_kwargs: Json = {}


def build_item_id(kind: str, response_id: str, index: int) -> str:
    """Build the id of an output item. When the item is sent back, its id tells which turn it belongs to."""
    return f"{kind}_{response_id}_item{index}"


def _find_response_id(item: Json) -> str | None:
    match = _ITEM_ID.fullmatch(item["id"]) if isinstance(item.get("id"), str) else None
    return match[1] if match else None


def list_items(body: ResponseBody, store: ResponseStore) -> list[Json]:
    """Return the request's whole conversation: that of the previous response, and then its own input."""
    earlier = store.get(body.previous_response_id) if body.previous_response_id else []
    if isinstance(body.input, str):
        return [*earlier, {"role": "user", "content": body.input}]
    return [*earlier, *(_resolve_reference(item, store) for item in body.input)]


def _resolve_reference(item: Json, store: ResponseStore) -> Json:
    """Return the output item that an `item_reference` names. Any other item is returned as it is."""
    if item.get("type") != "item_reference":
        return item
    if response_id := _find_response_id(item):
        for stored in reversed(store.get(response_id)):
            if stored.get("id") == item["id"]:
                return stored
    raise RequestError(f"No item has the id {item.get('id')!r:.100}. Send the item itself.")


def decode_request(body: ResponseBody, items: list[Json]) -> ChatRequest:
    """Bring a request to normal form, given its items from `list_items`."""
    messages = _read_items(items, num_earlier=len(items) - (1 if isinstance(body.input, str) else len(body.input)))
    if body.instructions:  # As at OpenAI, those of the previous response do not carry over.
        messages.insert(0, {"role": "system", "content": body.instructions})
    if not messages:
        raise RequestError("input must have at least one item.")
    tools = [_read_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools)]
    effort = get_optional(body.reasoning, "effort", str, "reasoning")
    return ChatRequest(
        messages=history.link_tool_replies(messages),
        max_tokens=body.max_output_tokens,
        stop=list_stop_strings(body.stop),
        constraint=read_format(get_optional(body.text, "format", dict, "text"), "text.format"),
        logprobs="message.output_text.logprobs" in body.include,
        parallel_tool_calls=body.parallel_tool_calls,
        template_options=({"reasoning_effort": effort} if effort else {}) | body.chat_template_kwargs,
        **read_tool_choice(body.tool_choice, tools),
        **body.get_shared_fields(),
    )


def _read_tool(tool: Json, path: str) -> Json:
    if (kind := tool.get("type")) != "function":
        raise build_refusal(f"{path}, of the type {kind!s:.60},", NO_HOSTED_TOOLS)
    return history.read_tool(tool, path)


@dataclass
class _Turn:
    """An assistant's turn, while its items are gathered."""

    response_id: str | None  # Known only if this server gave the items their ids.
    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    is_answered: bool = False

    def takes(self, kind: str, response_id: str | None) -> bool:
        """Tell whether an item belongs to this turn. With no ids, a turn is reasoning, one message, and calls."""
        if response_id and self.response_id:
            return response_id == self.response_id
        if self.is_answered:
            return False
        if kind == "reasoning":
            return not self.texts and not self.calls
        return kind == "function_call" or not self.texts

    def add(self, kind: str, item: Json, path: str) -> None:
        """Add a reasoning item, a message or a function call."""
        if kind == "reasoning":
            self.reasoning.append(_read_reasoning(item, path))
        elif kind == "message":
            self.texts.append(history.build_message("assistant", item.get("content"), f"{path}.content")["content"])
        else:
            self.calls.append(history.read_call(get_optional(item, "call_id", str, path), item, path))

    def build_message(self) -> Message:
        """Build the turn's message."""
        return history.build_assistant_message("".join(self.texts), "\n".join(self.reasoning), self.calls)


def _read_items(items: list[Json], num_earlier: int) -> Messages:
    """Read items into messages. The first `num_earlier` are not the request's own, and have been read before."""
    entries: list[Message | _Turn] = []
    turn: _Turn | None = None  # The last one, while only tools have replied to it.
    for index, item in enumerate(items, -num_earlier):
        path = f"input[{index}]"
        kind = get_optional(item, "type", str, path) or "message"
        if kind == "function_call_output":
            call_id = get_optional(item, "call_id", str, path)
            entries.append(history.build_tool_reply(call_id, item.get("output"), f"{path}.output"))
            if turn:
                turn.is_answered = True
        elif kind == "message" and item.get("role") != "assistant":
            role = expect(item.get("role"), str, f"{path}.role")
            entries.append(history.build_message(role, item.get("content"), f"{path}.content"))
            turn = None
        elif kind in ("reasoning", "message", "function_call"):
            response_id = _find_response_id(item)
            if not (turn and turn.takes(kind, response_id)):
                entries.append(turn := _Turn(response_id))
            turn.add(kind, item, path)
        else:
            remedy = "Send only messages, reasoning, function calls and their outputs."
            raise build_refusal(f"{path}, of the type {kind:.60},", remedy)
    return [entry.build_message() if isinstance(entry, _Turn) else entry for entry in entries]


def _read_reasoning(item: Json, path: str) -> str:
    """Return the text of a reasoning item, or else its summary."""
    key = "content" if item.get("content") else "summary"
    parts = (expect(part, dict, f"{path}.{key}") for part in get_optional(item, key, list, path))
    return "\n".join(get_optional(part, "text", str, f"{path}.{key}") for part in parts)
