"""Probe messages. What a chat template does is learned by rendering them, since its source can do anything."""

import re
from collections.abc import Callable
from typing import Any

from verl_like.chat.messages import Message
from verl_like.prefix import common_prefix_length

Render = Callable[..., str]
"""Renders messages to text. It takes tools and template arguments too, and may raise anything."""

# Texts that are easy to find in what a template renders, and that no filter of Jinja changes.
USER_TEXT, ASSISTANT_TEXT, REASONING_TEXT, REPLY_TEXT, ARGUMENT_TEXT = (f"{letter}zq0zq" for letter in "uarty")
USER = {"role": "user", "content": USER_TEXT}
ASSISTANT = {"role": "assistant", "content": ASSISTANT_TEXT}

TOOL_NAME, _CALL_ID = "fzq0zq", "call00000"  # Mistral's templates refuse an id that is not nine letters and digits.
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": TOOL_NAME, "description": "x", "parameters": _PARAMETERS}}]
ARGUMENTS = {"x": ARGUMENT_TEXT}
TOOL_REPLY = {"role": "tool", "name": TOOL_NAME, "tool_call_id": _CALL_ID, "content": REPLY_TEXT}

TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,20}\]")
REASONING_WORD = re.compile("think|thought|reason", re.IGNORECASE)  # In the name of a tag.
_PIECE = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)


def call_message(arguments: Any = ARGUMENTS, content: Any = "") -> Message:
    """Build an assistant's message that calls the probe's tool."""
    call = {"id": _CALL_ID, "type": "function", "function": {"name": TOOL_NAME, "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def split_pieces(text: str) -> list[str]:
    """Split rendered text into tags, words and other characters. Two renderings part between those, never in one."""
    return _PIECE.findall(text)


def measure_shared_start(first: str, second: str) -> int:
    """Count the characters with which two renderings both begin, in whole pieces."""
    pieces = split_pieces(first)
    return len("".join(pieces[: common_prefix_length(pieces, split_pieces(second))]))


def try_render(render: Render, *args: Any, **options: Any) -> str:
    """Render a probe, or return no text if the template refuses it."""
    try:
        return render(*args, **options)
    except Exception:  # A template can raise anything.
        return ""
