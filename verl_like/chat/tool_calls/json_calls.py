"""Reading calls whose arguments are JSON: Hermes, Mistral, DeepSeek V3 and Kimi."""

import json
import re
from collections.abc import Iterator
from typing import Any

from verl_like.chat.tool_calls.call import ToolCall

_DECODER = json.JSONDecoder(strict=False)  # Models write code with real line ends in it.
_SEPARATORS = re.compile(r"[\s;,]*")
_NAME_KEYS, _ARGUMENT_KEYS = ("name", "tool_name"), ("arguments", "parameters", "args")
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's templates refuse any other.

_MISTRAL_CALL = re.compile(r"\s*+([^\s\[]+)\s*+(?:\[CALL_ID\](\w*+)\s*+)?\[ARGS\](.*)", re.DOTALL)
_DEEPSEEK_CALL = re.compile(
    r"(?:function<｜tool▁sep｜>(?P<fenced>[^\s`{]++)\s*+```(?:json)?|\s*+(?P<name>[^\s<]++)\s*+<｜tool▁sep｜>)"
    r"(?P<arguments>.*)",
    re.DOTALL,
)
_KIMI_CALL = re.compile(r"\s*+([^\s<]++)\s*+<\|tool_call_argument_begin\|>(.*)", re.DOTALL)
_KIMI_ID = re.compile(r"(?:functions\.)?([\w.-]+):\d+")


def read_json_calls(block: str) -> Iterator[ToolCall]:
    """Read a run of JSON objects, or arrays of them, each with a name and arguments."""
    position = 0
    while (position := _SEPARATORS.match(block, position).end()) < len(block):  # type: ignore[union-attr]
        value, position = _decode(block, position)
        yield from map(_build_call, value if isinstance(value, list) else [value])


def build_named_call(name: str, arguments: str, call_id: str | None = None) -> ToolCall:
    """Build a call whose name stands apart from its JSON arguments."""
    try:
        return ToolCall(name, _parse_arguments(arguments), id=call_id)
    except ValueError as error:
        return ToolCall(name, error=str(error), id=call_id)


def read_mistral_calls(block: str) -> Iterator[ToolCall]:
    """Read either of Mistral's forms: a JSON list, or `name[ARGS]{...}`."""
    if call := _MISTRAL_CALL.match(block):
        yield build_named_call(call[1], call[3], _check_mistral_id(call[2]))
    else:
        yield from read_json_calls(block)


def read_deepseek_calls(block: str) -> Iterator[ToolCall]:
    """Read the calls of DeepSeek V3 and R1, with arguments in a code fence, or of V3.1, without."""
    for text in _split_calls(block, "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"):
        if not (call := _DEEPSEEK_CALL.match(text)):
            yield ToolCall(error="it must have a name and arguments")
        elif call["fenced"]:
            yield build_named_call(call["fenced"], call["arguments"].rstrip().removesuffix("```"))
        else:
            yield build_named_call(call["name"], call["arguments"])


def read_kimi_calls(block: str) -> Iterator[ToolCall]:
    """Read Kimi K2's calls, which name their tool in an id such as `functions.search:0`."""
    for text in _split_calls(block, "<|tool_call_begin|>", "<|tool_call_end|>"):
        if not (call := _KIMI_CALL.match(text)):
            yield ToolCall(error="it must have a name and arguments")
        elif call_id := _KIMI_ID.fullmatch(call[1]):
            yield build_named_call(call_id[1], call[2], call_id[0])
        else:
            yield build_named_call(call[1].removeprefix("functions."), call[2])


def _split_calls(block: str, opening: str, closing: str) -> list[str]:
    return [text.partition(closing)[0] for text in block.split(opening)[1:]]


def _decode(text: str, position: int = 0) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, position)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({getattr(error, 'msg', 'too large')})") from None


def _parse_arguments(text: str) -> dict[str, Any]:
    if not (text := text.strip()):
        return {}
    arguments, end = _decode(text)
    if end < len(text):
        raise ValueError("it is not valid JSON (Extra data)")
    if not isinstance(arguments, dict):
        raise ValueError("its arguments must be an object")
    return arguments


def _build_call(value: Any) -> ToolCall:
    fields = value if isinstance(value, dict) else {}
    if isinstance(fields.get("function"), dict):  # OpenAI's nesting.
        fields = fields | fields["function"]
    name = next((fields[key] for key in _NAME_KEYS if key in fields), None)
    if not isinstance(name, str):
        return ToolCall(error="it must be an object with a name and arguments")
    arguments = next((fields[key] for key in _ARGUMENT_KEYS if key in fields), None) or {}
    call_id = _check_mistral_id(fields.get("id"))
    if isinstance(arguments, str):
        return build_named_call(name, arguments, call_id)
    if not isinstance(arguments, dict):
        return ToolCall(name, error="its arguments must be an object", id=call_id)
    return ToolCall(name, arguments, id=call_id)


def _check_mistral_id(value: Any) -> str | None:
    return value if isinstance(value, str) and _MISTRAL_ID.fullmatch(value) else None
