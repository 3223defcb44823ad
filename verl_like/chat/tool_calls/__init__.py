"""Parsing the tool calls in a model's response, in the format that its chat template shows."""

from verl_like.chat.tool_calls.call import ParsedTurn, ToolCall
from verl_like.chat.tool_calls.parser import TurnParser, get_turn_parser, resolve_tool_format

__all__ = [
    "ParsedTurn",
    "ToolCall",
    "TurnParser",
    "get_turn_parser",
    "resolve_tool_format",
]
