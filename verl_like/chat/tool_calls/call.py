"""A parsed turn and its tool calls, and the typing of arguments by a tool's schema."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from verl_like.chat.tool_calls.literals import parse_literal


@dataclass(frozen=True)
class ToolCall:
    """One tool call that the model wrote, or the reason why it is malformed."""

    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # Why the call could not be parsed.
    has_text_arguments: bool = False  # The format has no types, so every argument is a string.
    id: str | None = None  # In the formats where the model writes one.

    def coerce_arguments(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments, with text parsed as a value wherever the tool's schema does not want a string."""
        if not self.has_text_arguments:
            return self.arguments
        properties = _get_object(_get_object(schema["function"], "parameters"), "properties")
        return {
            name: _coerce_value(text, properties[name]) if name in properties and isinstance(text, str) else text
            for name, text in self.arguments.items()
        }


@dataclass(frozen=True, kw_only=True)
class ParsedTurn:
    """An assistant's turn, split into its parts.

    Reasoning between tags such as `<think>` stays in the text, where chat templates expect it. Reasoning that is a
    message of its own, as in Harmony, is taken out, with the headers of the turn's messages.
    """

    text: str  # With the calls left in, for a reader that runs none.
    content: str  # Without the calls.
    calls: list[ToolCall]
    reasoning: str = ""


class ToolFormat(Protocol):
    """One way in which models write tool calls."""

    def parse(self, text: str) -> ParsedTurn:
        """Split a response, which has its special tokens but not its stop token."""


def _coerce_value(text: str, schema: Any) -> Any:
    """Parse text as JSON or a Python literal, unless the parameter may be a string or the text is neither."""
    types = set(_list_types(schema))
    if "null" in types and text.strip() in ("null", "None"):
        return None
    if "string" in types:
        return text
    try:
        return parse_literal(text)
    except ValueError:
        return text


def _list_types(schema: Any) -> Iterator[str]:
    """Yield the JSON types that a parameter's schema names. A client's schema may be malformed."""
    if not isinstance(schema, dict):
        return
    declared = schema.get("type")
    yield from map(str, declared if isinstance(declared, list) else [declared])
    if schema.get("nullable"):
        yield "null"
    if any(isinstance(value, str) for value in (schema.get("const"), *_get_list(schema, "enum"))):
        yield "string"
    for option in (*_get_list(schema, "anyOf"), *_get_list(schema, "oneOf")):
        yield from _list_types(option)


def _get_object(schema: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := schema.get(key), dict) else {}


def _get_list(schema: dict[str, Any], key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []
