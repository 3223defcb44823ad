"""Parsing the tool calls in a model's response, in the formats of Hermes, Qwen3, Qwen3-Coder and Llama 3."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

_BLOCK = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>\n]*)>(.*)", re.DOTALL)
_PARAMETER = re.compile(
    r"<parameter=([^>\n]*)>\n?(.*?)\n?(?:</parameter>|(?=<parameter=)|(?=</function>)|\Z)", re.DOTALL
)
_PYTHON_TAG = "<|python_tag|>"
_DECODER = json.JSONDecoder(strict=False)  # Models write code with real line ends in it.


@dataclass(frozen=True)
class ToolCall:
    """One tool call that the model wrote, or the reason why it is malformed."""

    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # Why the call could not be parsed.
    has_text_arguments: bool = False  # The format has no types, so every argument is a string.

    def coerce_arguments(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments, with text parsed as JSON wherever the tool's schema does not want a string."""
        if not self.has_text_arguments:
            return self.arguments
        properties = schema["function"].get("parameters", {}).get("properties", {})
        return {
            name: _coerce_value(text, properties.get(name, {"type": "string"})) for name, text in self.arguments.items()
        }


def parse_tool_calls(text: str, tool_format: str) -> list[ToolCall]:
    """Parse the tool calls in a response. A call inside the reasoning, before `</think>`, does not count."""
    return list(_PARSERS[tool_format](text.rpartition("</think>")[2]))


def strip_tool_calls(text: str, tool_format: str) -> str:
    """Return the text of a response that has tool calls, with the calls removed."""
    if tool_format == "llama3_json":
        return text.partition(_PYTHON_TAG)[0].strip() if _PYTHON_TAG in text else ""
    return _BLOCK.sub("", text).strip()


def _parse_hermes(text: str) -> Iterator[ToolCall]:
    for block in _BLOCK.findall(text):
        yield from list(_parse_json_calls(block)) or [ToolCall(error="it is empty")]


def _parse_qwen3(text: str) -> Iterator[ToolCall]:
    """Parse either of Qwen3's formats: Hermes' JSON, or the XML tags of Qwen3-Coder."""
    for block in _BLOCK.findall(text):
        if function := _FUNCTION.match(block):
            yield ToolCall(function[1].strip(), dict(_PARAMETER.findall(function[2])), has_text_arguments=True)
        else:
            yield from _parse_hermes(f"<tool_call>{block}")


def _parse_llama3(text: str) -> Iterator[ToolCall]:
    if _PYTHON_TAG in text:
        yield from _parse_json_calls(text.partition(_PYTHON_TAG)[2])
    elif re.match(r'\s*\[?\s*\{\s*"(name|type)"', text):
        yield from _parse_json_calls(text)


def _parse_json_calls(text: str) -> Iterator[ToolCall]:
    """Parse a run of JSON objects or arrays of them. Invalid JSON ends the run with a malformed call."""
    while text := text.lstrip(" \t\r\n;,"):
        try:
            value, end = _DECODER.raw_decode(text)
        except (ValueError, RecursionError) as error:
            yield ToolCall(error=f"it is not valid JSON ({getattr(error, 'msg', 'too large')})")
            return
        yield from map(_build_call, value if isinstance(value, list) else [value])
        text = text[end:]


def _build_call(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return ToolCall(error="it must be an object with a name and arguments")
    arguments = value.get("arguments", value.get("parameters")) or {}
    arguments = _coerce_value(arguments, {}) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        return ToolCall(value["name"], error="its arguments must be an object")
    return ToolCall(value["name"], arguments)


def _coerce_value(text: str, schema: dict[str, Any]) -> Any:
    """Parse text as JSON, unless the parameter's schema allows a string or the text is not JSON."""
    if any("string" in option.get("type", "") for option in (schema, *schema.get("anyOf", ()))):
        return text
    try:
        return _DECODER.decode({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text


_PARSERS: dict[str, Callable[[str], Iterator[ToolCall]]] = {
    "hermes": _parse_hermes,
    "llama3_json": _parse_llama3,
    "qwen3": _parse_qwen3,
    "qwen3_coder": _parse_qwen3,
}
