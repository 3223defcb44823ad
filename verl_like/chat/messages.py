"""Chat messages: their normal form, and the conversion from and to OpenAI's lists of content parts."""

from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]
"""A message in OpenAI's format, with `content` as one string. Each of its `images` has an IMAGE_TAG in that string."""
Messages = list[Message]
ToolSchemas = Sequence[dict[str, Any]]
"""Function schemas in OpenAI's format."""

IMAGE_TAG = "<image>"
_ROLES = ("user", "system", "assistant", "tool")


def as_messages(text: str | Messages, role: str = "user") -> Messages:
    """Wrap plain text in one message of `role`. A list of messages is returned as it is, not copied."""
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def join_content(text: str | Messages) -> str:
    """Concatenate the content of the messages. Plain text is returned as it is."""
    return text if isinstance(text, str) else "".join(message["content"] for message in text)


def normalize_message(message: Any, name: str) -> Message:
    """Validate a message and bring it to the form of `Message`. A ValueError refers to the message as `name`."""
    if (
        type(message) is dict
        and len(message) == 2
        and message.get("role") in _ROLES
        and type(message.get("content")) is str
    ):
        return message  # The fast path: nearly all messages are like this, and a large file has millions.
    message = drop_nulls(message)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"{name} must be an object with a role and content, not {message!r:.60}.")
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(map(_is_content_part, content)):
        if images := [image for part in filter(_is_image_part, content) if (image := _get_image(part))]:
            message = {**message, "images": images}
        content = "".join(IMAGE_TAG if _is_image_part(part) else str(part["text"]) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the content of {name} must be text, not {content!r:.60}.")
    role = message["role"].strip().lower()  # A template would write "User" as it is, or drop its message.
    return {**message, "role": role if role in _ROLES else message["role"], "content": content}


def to_content_parts(message: Message) -> dict[str, Any]:
    """Rewrite the content as a list of text and image parts, which is what vision models' templates expect."""
    first, *others = message["content"].split(IMAGE_TAG) if "images" in message else [message["content"]]
    parts = [{"type": "text", "text": first}]
    for text in others:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    fields = {name: value for name, value in message.items() if name != "images"}
    return fields | {"content": [part for part in parts if part.get("text") != ""] or parts}


def drop_nulls(value: Any) -> Any:
    """Remove null entries from nested dicts. Arrow gives every object of a column the others' keys, as nulls."""
    if isinstance(value, dict):
        return {key: drop_nulls(entry) for key, entry in value.items() if entry is not None}
    return [drop_nulls(entry) for entry in value] if isinstance(value, list) else value


def _is_content_part(part: Any) -> bool:
    return isinstance(part, dict) and (_is_image_part(part) or "text" in part)


def _is_image_part(part: dict[str, Any]) -> bool:
    return part.get("type") in ("image", "image_url")


def _get_image(part: dict[str, Any]) -> Any:
    return next((part[name] for name in ("image", "image_url", "bytes", "path", "url") if name in part), None)
