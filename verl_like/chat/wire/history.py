"""Building a request's messages and tools in the normal form that is the same for every API.

Only what a chat template reads is kept. So a reply that a client sends back equals the reply that it got, whatever
fields its library has added.
"""

import json
from collections.abc import Sequence
from typing import Any

from verl_like.chat.messages import IMAGE_PARTS, IMAGE_TAG, TEXT_PARTS, Message, Messages
from verl_like.chat.wire.fields import Json, build_refusal, expect, get_optional
from verl_like.errors import RequestError


def build_message(role: str, content: Any, path: str) -> Message:
    """Build a message from text, or from a list of any API's text and image parts. `path` names the content."""
    if isinstance(content, str) or (content is None and role in ("assistant", "tool")):
        return {"role": role, "content": content or ""}
    if not isinstance(content, list):
        raise RequestError(f"{path} must be text or a list of parts, not {content!r:.60}.")
    texts, images = [], []
    for index, part in enumerate(content):
        if isinstance(part, str):  # LangChain mixes these with parts.
            texts.append(part)
            continue
        part_path = f"{path}[{index}]"
        kind = get_optional(expect(part, dict, part_path), "type", str, part_path) or "text"
        if key := TEXT_PARTS.get(kind):
            texts.append(expect(part.get(key), str, f"{part_path}.{key}"))
        elif kind in IMAGE_PARTS and role != "assistant":
            texts.append(IMAGE_TAG)
            images.append(_read_image(part, part_path))
        else:
            raise build_refusal(f"{part_path}, of the type {kind:.60},", "Send its content as text.")
    message = {"role": role, "content": "".join(texts)}
    return message | {"images": images} if images else message


def _read_image(part: Json, path: str) -> str:
    """Return an image as a `data:` URL. Nothing is ever fetched or opened for a client."""
    url = part.get("image_url")
    if isinstance(url, dict):
        url = url.get("url")
    elif isinstance(source := part.get("source"), dict) and source.get("type") == "base64":
        url = f"data:{source.get('media_type')};base64,{expect(source.get('data'), str, f'{path}.source.data')}"
    if not (isinstance(url, str) and url.startswith("data:")):
        raise build_refusal(f"{path}, an image by reference,", "Send the image itself in base64, as in a data: URL.")
    return url


def build_assistant_message(content: str, reasoning: str = "", calls: Sequence[Json] = ()) -> Message:
    """Build an assistant's message, which has `reasoning_content` and `tool_calls` only if they are not empty."""
    message: Message = {"role": "assistant", "content": content}
    if reasoning.strip():
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = list(calls)
    return message


def build_call(call_id: str, name: str, arguments: Json) -> Json:
    """Build a tool call. It has no `id` if that is empty."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": call_id, **call} if call_id else call


def read_call(call_id: str, function: Json, path: str) -> Json:
    """Read a call from one of OpenAI's objects with `name` and `arguments`, which are JSON text or an object."""
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments, strict=False) if arguments.strip() else {}
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{path}.arguments is not valid JSON ({error}).") from None
    name = expect(function.get("name"), str, f"{path}.name")
    return build_call(call_id, name, expect(arguments, dict, f"{path}.arguments"))


def format_arguments(call: Json) -> str:
    """Return a call's arguments as JSON text."""
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def build_tool_reply(call_id: str, content: Any, path: str) -> Message:
    """Build a tool's message. `link_tool_replies` then gives it the name of its call."""
    message = build_message("tool", content, path)
    return message | {"tool_call_id": call_id} if call_id else message


def link_tool_replies(messages: Messages) -> Messages:
    """Give each tool's message, in place, the name and the id of its call, and return the messages.

    A message with no id answers the first call of the last turn that has no reply yet.
    """
    calls_by_id: dict[str, Json] = {}
    unanswered: dict[str | int, Json] = {}  # By id, or else by position.
    for message in messages:
        if calls := message.get("tool_calls"):
            calls_by_id.update((call["id"], call) for call in calls if "id" in call)
            unanswered = {call.get("id", index): call for index, call in enumerate(calls)}
        elif message["role"] == "tool":
            key = message.get("tool_call_id") or next(iter(unanswered), "")
            if call := unanswered.pop(key, None) or calls_by_id.get(str(key)):
                message["name"] = call["function"]["name"]
                if "id" in call:
                    message["tool_call_id"] = call["id"]
    return messages


def read_tool(function: Json, path: str, parameters_key: str = "parameters") -> Json:
    """Read a function's name, description and parameters into a tool's schema, without fields such as `strict`."""
    schema: Json = {"name": expect(function.get("name"), str, f"{path}.name")}
    if function.get("description") is not None:
        schema["description"] = expect(function["description"], str, f"{path}.description")
    if function.get(parameters_key) is not None:
        schema["parameters"] = expect(function[parameters_key], dict, f"{path}.{parameters_key}")
    return {"type": "function", "function": schema}
