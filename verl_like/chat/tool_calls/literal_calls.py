"""Reading calls that look like code: Python's `name(key=value)`, and Gemma's `call:name{key:value}`."""

import re
from collections.abc import Iterator
from typing import Any

from verl_like.chat.tool_calls.call import ToolCall
from verl_like.chat.tool_calls.literals import GemmaReader, LiteralReader

_NAME = re.compile(r"[\w.-]+")
_GEMMA_NAME = re.compile(r"call:([^\s{]+)")
# With no escapes, only what follows a quote tells that it closes the string: another argument, or the call's end.
_UNESCAPED_STRING = re.compile(r"""(['"])(.*?)\1(?=, [\w.-]+=|\)(?:, [\w.-]+\(|\]\s*\Z))""", re.DOTALL)
_QUOTE = re.compile(r"""\s*(?=['"])""")


def read_python_calls(block: str, has_escapes: bool = True) -> Iterator[ToolCall]:
    """Read calls with keyword arguments, in a list or one to a line.

    Without `has_escapes`, a string argument is written between its quotes as it is.
    """
    reader = LiteralReader(block)

    def read_argument() -> tuple[str, Any]:
        key = reader.read(_NAME, "a keyword argument")[0]
        reader.expect("=")
        if not has_escapes and reader.match(_QUOTE):
            return key, reader.read(_UNESCAPED_STRING, "a closed string")[2]
        return key, reader.read_value()

    def read_call() -> ToolCall:
        name = reader.read(_NAME, "a tool's name")[0]
        reader.expect("(")
        return ToolCall(name, dict(reader.read_items(")", read_argument)))

    while not reader.is_at_end():
        yield from reader.read_items("]", read_call) if reader.accept("[") else [read_call()]
        reader.accept(",")


def read_gemma_calls(block: str, delimiter: str) -> Iterator[ToolCall]:
    """Read Gemma's calls, whose strings stand between two `delimiter` tokens."""
    reader = GemmaReader(block, delimiter)
    while not reader.is_at_end():
        name = reader.read(_GEMMA_NAME, "call: and a tool's name")[1]
        if not isinstance(arguments := reader.read_value(), dict):
            raise ValueError("its arguments must be an object")
        yield ToolCall(name, arguments)
