"""How openenv's observations become text for the model, and its text becomes typed actions. Both are JSON here."""

import json
import re
from contextlib import suppress
from typing import Any

_NUMBER = re.compile(r"(?<![\w.])-?\d{1,18}(?:\.\d{1,18})?(?!\d)")
_OBJECT_START = re.compile(r'\{\s*["}]')


class InvalidAction(Exception):
    """The model's turn is no action of the environment. The message tells the model why."""


class ActionFormat:
    """The way to write the actions of one JSON schema: as an object, or bare if only one field is needed."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._fields = {name: each for name, each in schema.get("properties", {}).items() if name != "metadata"}
        self._schema = schema | {"properties": self._fields}
        needed = list(self._fields) if len(self._fields) == 1 else schema.get("required", [])
        self._main_field = needed[0] if len(needed) == 1 else None

    def describe(self) -> str:
        """Write the instruction that tells the model how to act."""
        field = self._fields.get(self._main_field, {})
        if len(self._fields) == 1 and field.get("type") in ("string", "integer", "number"):
            choices = f" It is one of {', '.join(map(str, field['enum']))}." if "enum" in field else ""
            return f"Reply with your {self._main_field} alone.{choices} {field.get('description', '')}".strip()
        return f"End each reply with your action, a JSON object with this schema: {_to_text(self._schema)}"

    def parse(self, turn: str) -> dict[str, Any]:
        """Read the action in a turn, after its reasoning. The environment validates it. Raises InvalidAction."""
        text = turn.rpartition("</think>")[2].strip()
        if not text:
            raise InvalidAction("the reply is empty")
        action = _find_last_object(text)
        if action is not None and (self._main_field is None or self._main_field in action):
            action.pop("metadata", None)  # That is the caller's, and an environment may trust it.
            return action
        if self._main_field is None:
            raise InvalidAction("the reply has no JSON object")
        return {self._main_field: _parse_value(text, self._fields[self._main_field].get("type"))}


def _parse_value(text: str, json_type: str | None) -> Any:
    if json_type in ("integer", "number") and (numbers := _NUMBER.findall(text)):
        return float(numbers[-1]) if "." in numbers[-1] else int(numbers[-1])
    if json_type != "string":
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text


def _find_last_object(text: str) -> dict[str, Any] | None:
    """Find the last JSON object that is not inside another."""
    decoder, found, position = json.JSONDecoder(), None, 0
    while match := _OBJECT_START.search(text, position):
        try:
            found, position = decoder.raw_decode(text, match.start())
        except (ValueError, RecursionError):
            position = match.start() + 1
    return found


def render_observation(observation: dict[str, Any]) -> str:
    """Write an observation's one field, or else a line for each that has a value.

    `metadata` may hold what the model must not see, so it is shown only for an observation that has no other field.
    """
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    fields = fields or observation.get("metadata") or {}
    if len(fields) == 1:
        [value] = fields.values()
        return "" if value is None else _to_text(value)
    return "\n".join(f"{name}: {_to_text(value)}" for name, value in fields.items() if value not in (None, "", [], {}))


def render_tool_result(observation: dict[str, Any]) -> str:
    """Write the observation that answers a call of an MCP tool."""
    if "tool_name" not in observation:
        return render_observation(observation)
    if error := observation.get("error"):
        return f"Error: {error['message']}"
    result = observation.get("result")
    blocks = result.get("content") if isinstance(result, dict) else None
    if isinstance(blocks, list) and all(isinstance(block, dict) and "type" in block for block in blocks):
        return "\n".join(block["text"] for block in blocks if "text" in block)
    return "" if result is None else _to_text(result)


def _to_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
