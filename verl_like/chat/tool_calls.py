"""Finding the calls in what the model wrote."""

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
class Call:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None  # Why it cannot be read.
    are_text: bool = False  # Whether the format gives arguments no types.

    def typed(self, schema: dict[str, Any]) -> dict[str, Any]:
        """The arguments, with text read as JSON wherever the tool's schema wants no string."""
        if not self.are_text:
            return self.arguments
        properties = schema["function"].get("parameters", {}).get("properties", {})
        return {name: _typed(text, properties.get(name, {"type": "string"})) for name, text in self.arguments.items()}


def parse_calls(text: str, form: str) -> list[Call]:
    """A call that the model only thinks about is none."""
    return list(_FORMATS[form](text.rpartition("</think>")[2]))


def without_calls(text: str, form: str) -> str:
    if form == "llama3_json":
        return text.partition(_PYTHON_TAG)[0].strip() if _PYTHON_TAG in text else ""
    return _BLOCK.sub("", text).strip()


def _hermes(text: str) -> Iterator[Call]:
    for block in _BLOCK.findall(text):
        yield from list(_objects(block)) or [Call(fault="it is empty")]


def _qwen3(text: str) -> Iterator[Call]:
    """Qwen3 writes Hermes' JSON, and Qwen3-Coder writes tags."""
    for block in _BLOCK.findall(text):
        if function := _FUNCTION.match(block):
            yield Call(function[1].strip(), dict(_PARAMETER.findall(function[2])), are_text=True)
        else:
            yield from _hermes(f"<tool_call>{block}")


def _llama3(text: str) -> Iterator[Call]:
    if _PYTHON_TAG in text:
        yield from _objects(text.partition(_PYTHON_TAG)[2])
    elif re.match(r'\s*\[?\s*\{\s*"(name|type)"', text):
        yield from _objects(text)


def _objects(text: str) -> Iterator[Call]:
    while text := text.lstrip(" \t\r\n;,"):
        try:
            value, end = _DECODER.raw_decode(text)
        except (ValueError, RecursionError) as error:
            yield Call(fault=f"it is not valid JSON ({getattr(error, 'msg', 'too large')})")
            return
        yield from map(_call, value if isinstance(value, list) else [value])
        text = text[end:]


def _call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return Call(fault="it must be an object with a name and arguments")
    arguments = value.get("arguments", value.get("parameters")) or {}
    arguments = _typed(arguments, {}) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        return Call(value["name"], fault="its arguments must be an object")
    return Call(value["name"], arguments)


def _typed(text: str, schema: dict[str, Any]) -> Any:
    if any("string" in option.get("type", "") for option in (schema, *schema.get("anyOf", ()))):
        return text
    try:
        return _DECODER.decode({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text


_FORMATS: dict[str, Callable[[str], Iterator[Call]]] = {
    "hermes": _hermes,
    "llama3_json": _llama3,
    "qwen3": _qwen3,
    "qwen3_coder": _qwen3,
}
