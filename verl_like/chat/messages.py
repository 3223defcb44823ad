"""Chat messages: their normal form, and the conversion from and to OpenAI's lists of content parts."""

import json
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]
"""A message in OpenAI's format, with `content` as one string. Each of its `images` has an IMAGE_TAG in that string."""
Messages = list[Message]
ToolSchemas = Sequence[dict[str, Any]]
"""Function schemas in OpenAI's format."""

IMAGE_TAG = "<image>"
IMAGE_SIZE_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")  # Of an image in verl's data.
ROLES = ("user", "system", "assistant", "tool", "developer")
IMAGE_PARTS = ("image", "image_url", "input_image")
# By a part's type, the key of its text.
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def as_messages(text: str | Messages, role: str = "user") -> Messages:
    """Wrap plain text in one message of `role`. A list of messages is returned as it is, not copied."""
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def join_content(text: str | Messages) -> str:
    """Concatenate the content of the messages. Plain text is returned as it is."""
    return text if isinstance(text, str) else "".join(message["content"] for message in text)


def normalize_message(message: Any, name: str) -> Message:
    """Validate a message and bring it to the form of `Message`. A ValueError refers to the message as `name`.

    An image part with no image in it gives None among `images`, for the caller to fill or refuse.
    """
    if (
        type(message) is dict
        and len(message) == 2
        and message.get("role") in ROLES
        and type(message.get("content")) is str
    ):
        return message  # The fast path: nearly all messages are like this, and a large file has millions.
    message = _drop_null_fields(message)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"{name} must be an object with a role and content, not {message!r:.60}.")
    if message.get("audio"):
        raise ValueError(f"{name} has audio, and only text and images are supported.")
    role = message["role"].strip().lower()  # A template would write "User" as it is, or drop its message.
    if role in (*ROLES, "function"):  # The latter is OpenAI's older name for a tool.
        message["role"] = role if role in ROLES else "tool"

    if call := message.pop("function_call", None):
        message["tool_calls"] = message.get("tool_calls") or [{"type": "function", "function": call}]
    if "tool_calls" in message:
        message["tool_calls"] = _normalize_tool_calls(message["tool_calls"], f"{name}.tool_calls")
        message.setdefault("content", "")
    if message.get("refusal") and not message.get("content"):
        message["content"] = message.pop("refusal")
    if message["role"] == "tool" and is_structured_result(message.get("content")):
        message["content"] = json.dumps(message["content"], ensure_ascii=False, default=str)
    if isinstance(message.get("content"), list):
        message["content"], images = _join_parts(message["content"], name)
        message["images"] = images or message.get("images")
    if not isinstance(content := message.get("content"), str):
        raise ValueError(f"the content of {name} must be text, not {content!r:.60}.")
    if images := message.pop("images", None):
        message["images"] = images if isinstance(images, list) else [images]
    return message


def to_content_parts(message: Message) -> dict[str, Any]:
    """Rewrite the content as a list of text and image parts, which is what vision models' templates expect."""
    first, *others = message["content"].split(IMAGE_TAG) if "images" in message else [message["content"]]
    parts = [{"type": "text", "text": first}]
    for text in others:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    fields = {name: value for name, value in message.items() if name != "images"}
    return fields | {"content": [part for part in parts if part.get("text") != ""] or parts}


def _drop_null_fields(value: Any) -> Any:
    """Copy an object without its own null fields. Those of the values inside it stay."""
    return {key: entry for key, entry in value.items() if entry is not None} if isinstance(value, dict) else value


def _normalize_tool_calls(calls: Any, name: str) -> list[dict[str, Any]]:
    """Validate a list of calls, which may be a JSON string. Their arguments stay as they are."""
    try:
        calls = json.loads(calls.strip() or "[]") if isinstance(calls, str) else calls
    except ValueError as error:
        raise ValueError(f"{name} is a string but not valid JSON ({error}).") from None
    if not isinstance(calls, list):
        raise ValueError(f"{name} must be a list of calls, not {calls!r:.60}.")
    normalized = list(map(_drop_null_fields, calls))
    for index, call in enumerate(normalized):
        if isinstance(call, dict) and "function" in call:
            call["function"] = function = _drop_null_fields(call["function"])
        else:
            function = call
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(f"{name}[{index}] must be a call of a function with a name, not {call!r:.60}.")
    return normalized


def is_structured_result(content: Any) -> bool:
    """Tell whether a tool's content is the value that it returned, and neither text nor content parts."""
    if not isinstance(content, list):
        return isinstance(content, dict | int | float) and content == content  # NaN is pandas' null.
    parts = list(map(_drop_null_fields, content))
    return not all(isinstance(part, dict) and ("type" in part or part.keys() == {"text"}) for part in parts)


def _join_parts(parts: list[Any], name: str) -> tuple[str, list[Any]]:
    """Concatenate content parts, with an IMAGE_TAG for each image. Returns the text and the images."""
    texts, images = [], []
    for part in map(_drop_null_fields, parts):
        kind = str(part.get("type", "text")) if isinstance(part, dict) else None
        if kind in IMAGE_PARTS:
            texts.append(IMAGE_TAG)
            images.append(_get_image(part))
        elif kind in TEXT_PARTS and isinstance(part.get(TEXT_PARTS[kind]), str):
            texts.append(part[TEXT_PARTS[kind]])
        elif kind is None or kind in TEXT_PARTS:
            raise ValueError(f"the content of {name} must be text, or parts with text, not {part!r:.60}.")
        else:
            raise ValueError(f"{name} has a part of the type {kind:.60}, and only text and images are supported.")
    return "".join(texts), images


def _get_image(part: dict[str, Any]) -> Any:
    """Return a part's image, or the part itself if that also says how to resize it."""
    image = next((part[name] for name in ("image", "image_url", "bytes", "path", "url") if name in part), None)
    return part if image is not None and not part.keys().isdisjoint(IMAGE_SIZE_KEYS) else image
