"""Reading calls whose arguments stand in tags: Qwen's XML, GLM, DeepSeek's DSML and their kin.

An XML parser would not do, since nothing in a value is escaped.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from verl_like.chat.tool_calls.call import ToolCall
from verl_like.chat.tool_calls.literals import parse_literal


@dataclass(frozen=True, kw_only=True)
class XmlSyntax:
    """The tags of a call and of its parameters, as patterns."""

    call: str  # With the group `name`.
    call_end: str | None
    parameter: str  # With the group `key`. A group `is_string` says `true` or `false` of the value.
    parameter_end: str
    pads_values: bool = False  # A line end on each side of a value is not part of it.

    def read_calls(self, block: str) -> Iterator[ToolCall]:
        """Read each call in a block."""
        if not (calls := list(_split_at(self.call, block))) and block.strip():
            raise ValueError("it must begin with the tool's name")
        for tag, body in calls:
            name, has_types = tag["name"].strip(), "is_string" in self.parameter
            try:
                yield ToolCall(name, self._read_arguments(body), has_text_arguments=not has_types)
            except ValueError as error:
                yield ToolCall(name, error=str(error))

    def _read_arguments(self, body: str) -> dict[str, Any]:
        body, after_call = _cut_at_last(self.call_end, body) if self.call_end else (body, None)
        if after_call and re.search(self.parameter, after_call):  # That closing tag was in a value.
            raise ValueError("it is not closed")
        parameters = list(_split_at(self.parameter, body))
        if body[: parameters[0][0].start() if parameters else None].strip():
            raise ValueError("it has text outside of its parameters")
        arguments = {}
        for number, (tag, text) in enumerate(parameters, 1):
            key = tag["key"].strip()
            value, rest = _cut_at_last(self.parameter_end, text)
            # Models leave a value's closing tag out. Only another tag after it shows that the value is whole.
            if rest is None and number == len(parameters) and after_call is None:
                raise ValueError(f"its parameter {key:.60} is not closed")
            if rest and rest.strip():
                raise ValueError("it has text outside of its parameters")
            if self.pads_values:
                value = value.removeprefix("\n").removesuffix("\n")
            arguments[key] = parse_literal(value) if tag.groupdict().get("is_string") == "false" else value
        return arguments


QWEN = XmlSyntax(
    call=r"<function=(?P<name>[^<>\n]*)>",
    call_end="</function>",
    parameter=r"<parameter=(?P<key>[^<>\n]*)>",
    parameter_end="</parameter>",
    pads_values=True,
)
SEED = XmlSyntax(call=QWEN.call, call_end=QWEN.call_end, parameter=QWEN.parameter, parameter_end=QWEN.parameter_end)
GLM = XmlSyntax(
    call=r"\A\s*+(?P<name>[^\s<>{}\"]+)",
    call_end=None,
    parameter=r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>",
    parameter_end="</arg_value>",
)
INVOKE = XmlSyntax(
    call=r'<(?:\w+:)?invoke name="(?P<name>[^"<>]*)">',
    call_end=r"</(?:\w+:)?invoke>",
    parameter=r'<(?:\w+:)?parameter name="(?P<key>[^"<>]*)">',
    parameter_end=r"</(?:\w+:)?parameter>",
)
DSML = XmlSyntax(
    call=r'<｜DSML｜ ?invoke name="(?P<name>[^"<>]*)">',
    call_end="</｜DSML｜ ?invoke>",
    parameter=r'<｜DSML｜ ?parameter name="(?P<key>[^"<>]*)" string="(?P<is_string>true|false)">',
    parameter_end="</｜DSML｜ ?parameter>",
)


def _split_at(pattern: str, text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Yield each match of an opening tag, with the text from there to the next."""
    for tag, following in pairwise([*re.finditer(pattern, text), None]):
        assert tag is not None
        yield tag, text[tag.end() : following.start() if following else None]


def _cut_at_last(pattern: str, text: str) -> tuple[str, str | None]:
    """Return the text before and after the last match of a closing tag, or all the text and None."""
    tags = list(re.finditer(pattern, text))
    return (text[: tags[-1].start()], text[tags[-1].end() :]) if tags else (text, None)
