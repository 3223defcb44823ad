"""Reading a column as plain text or as a list of messages."""

import json
import re
from typing import Any

from verl_like.chat.messages import ROLES, Message, Messages, join_content, normalize_message
from verl_like.data.formats import sharegpt
from verl_like.data.formats.values import parse_flag, parse_json

_ANY_ROLE = {*ROLES, *sharegpt.SPEAKERS}
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_FIRST_MESSAGE = re.compile(
    rf"""\s*\[\s*\{{\s*["'](content["']\s*:|(role|from)["']\s*:\s*(["']({"|".join(_ANY_ROLE)})\b|$))""", re.IGNORECASE
)
# The keys by which verl, slime, ms-swift and Axolotl leave a message out of the loss.
_LOSS_KEYS = ("loss_mask", "step_loss_mask", "loss", "train", "training")
_decode_prefix = json.JSONDecoder().raw_decode


def parse_prompt(value: Any, column: str, may_be_empty: bool = False) -> str | Messages:
    """Validate a column's value as plain text or as a list of messages, which may be a JSON string."""
    if isinstance(value, str):
        value = decode_messages(value, column) or value
    if not isinstance(value, str | list):
        raise ValueError(f"{column} must be text or a list of messages, not {value!r:.60}.")
    prompt = value if isinstance(value, str) else _parse_list(value, column)
    if not may_be_empty and not join_content(prompt).strip() and not _has_calls(prompt):
        raise ValueError(f"{column} is empty.")
    return prompt


def parse_conversation(value: Any, column: str) -> Messages:
    """Validate a column that can only be a list of messages."""
    if is_list(value):
        value = parse_json(value, column)
    if not isinstance(value, list) or isinstance(messages := parse_prompt(value, column), str):
        raise ValueError(f"{column} must be a list of messages, not {value!r:.60}.")
    return messages


def is_list(value: Any) -> bool:
    """Tell whether a value is a list, or starts as a JSON list of objects does."""
    return isinstance(value, list) or (isinstance(value, str) and bool(_LIST_OF_OBJECTS.match(value)))


def decode_messages(text: str, column: str) -> list[dict[str, Any]] | None:
    """Parse text that is a JSON list of messages and nothing more. Any other text gives None, though it be JSON.

    Text that starts as such a list and does not parse is refused: it was cut off, or is Python's repr of one.
    """
    if not _LIST_OF_OBJECTS.match(text):
        return None
    try:
        value, end = _decode_prefix(text.strip())
    except (ValueError, RecursionError):
        if _FIRST_MESSAGE.match(text):
            parse_json(text, column)
        return None
    is_conversation = all(map(_is_message, value)) and any(get_speaker(entry) in _ANY_ROLE for entry in value)
    return value if is_conversation and end == len(text.strip()) else None


def get_speaker(entry: dict[str, Any]) -> str:
    """Return the role of a message that is not yet normalized, or ShareGPT's word for it."""
    return str(entry.get("role") or entry.get("from")).strip().lower()


def is_json_answer(value: Any) -> bool:
    """Tell whether a value is an object that is no message. An answer may have a field named role or from, too."""
    if not isinstance(value, dict):
        return False
    role = sharegpt.SPEAKERS.get(get_speaker(value))
    return role is None or not (role == "assistant" or _is_message(value))


def _is_message(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False
    has_body = not entry.keys().isdisjoint(("content", "tool_calls", "function_call", "refusal"))
    return ("role" in entry and has_body) or {"from", "value"} <= entry.keys()


def _has_calls(prompt: str | Messages) -> bool:
    return not isinstance(prompt, str) and any(message.get("tool_calls") for message in prompt)


def _parse_list(entries: list[Any], column: str) -> Messages:
    entries = [turn for entry in entries for turn in sharegpt.split_exchange(entry)]
    is_sharegpt = any(map(sharegpt.is_turn, entries))
    messages = []
    for index, entry in enumerate(entries):
        name = f"{column}[{index}]"
        message = normalize_message(sharegpt.convert_turn(entry, name) if is_sharegpt else entry, name)
        messages.append(_read_loss_keys(message, name) if len(message) > 2 else message)
    return messages


def _read_loss_keys(message: Message, name: str) -> Message:
    """Give `weight: 0` to an assistant's message that any trainer's key leaves out of the loss."""
    is_assistant = message["role"] == "assistant"
    if is_assistant and message.get("weight", 1) not in (0, 1):
        raise ValueError(f"the weight of {name} must be 0 or 1, not {message['weight']!r:.60}.")
    for key in _LOSS_KEYS:
        if key not in message:
            continue
        is_trained = parse_flag(message[key], f"{name}.{key}")
        if is_trained and not is_assistant:
            raise ValueError(
                f"{name}.{key} asks to train on the {message['role']}'s message. Only the assistant's are."
            )
        if is_assistant and not is_trained:
            message = {**message, "weight": 0}
    return message
