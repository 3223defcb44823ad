"""The formats in which a turn is several messages, each with a header that says what it is: Harmony and its kin."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from verl_like.chat.tool_calls.blocks import read_calls
from verl_like.chat.tool_calls.call import ParsedTurn, ToolCall
from verl_like.chat.tool_calls.json_calls import build_named_call, read_json_calls
from verl_like.chat.tool_calls.xml_calls import INVOKE

_RECIPIENT = re.compile(r"to=([^\s<]+)")


@dataclass(frozen=True, kw_only=True)
class ChannelFormat:
    """A turn of messages, each a header and a body. The generation prompt has begun the first header."""

    header_end: re.Pattern[str]
    message_end: re.Pattern[str]
    reasoning_end: re.Pattern[str]  # Only this ends reasoning, whatever other tokens it mentions.
    is_reasoning: Callable[[str], bool]  # Takes the header.
    find_calls: Callable[[str, str], list[ToolCall]]  # Takes the header and the body.

    def parse(self, text: str) -> ParsedTurn:
        """Split a response into its reasoning, its calls and its text."""
        reasoning, bodies, content, calls = [], [], [], []
        for header, body in self._split_messages(text):
            if self.is_reasoning(header):
                reasoning.append(body)
            elif found := self.find_calls(header, body):
                calls += found
                bodies.append(body)
            else:
                content.append(body)
                bodies.append(body)
        return ParsedTurn(
            text="\n".join(bodies), content="\n".join(content), calls=calls, reasoning="\n".join(reasoning)
        )

    def _split_messages(self, text: str) -> Iterator[tuple[str, str]]:
        position = 0
        while header_end := self.header_end.search(text, position):
            header = text[position : header_end.end()]
            ending = self.reasoning_end if self.is_reasoning(header) else self.message_end
            end = ending.search(text, header_end.end())
            yield header, text[header_end.end() : end.start() if end else None]
            position = end.end() if end else len(text)
        # What is left is a header with no body, or the plain text of a model that has not learnt the format.
        rest = text[position:]
        if "<|" not in rest and rest.strip():
            yield "", rest
        elif self.find_calls(rest, ""):
            yield rest, ""


def _find_recipient(header: str) -> str | None:
    return recipient[1] if (recipient := _RECIPIENT.search(header)) else None


def _find_harmony_calls(header: str, body: str) -> list[ToolCall]:
    if (recipient := _find_recipient(header)) in (None, "user", "assistant", "all"):
        return []
    name = str(recipient).removeprefix("functions.")
    return [build_named_call(name, body) if header.endswith("<|message|>") else ToolCall(name, error="it is empty")]


def _find_muse_calls(header: str, body: str) -> list[ToolCall]:
    if _find_recipient(header) in (None, "user", "commentary", "self"):
        return []
    return read_calls(INVOKE.read_calls, body)


def _find_inkling_calls(header: str, body: str) -> list[ToolCall]:
    return read_calls(read_json_calls, body) if header.endswith("<|content_invoke_tool_json|>") else []


HARMONY = ChannelFormat(
    header_end=re.compile(r"<\|message\|>"),
    message_end=re.compile(r"<\|(?:end|call|return)\|>"),
    reasoning_end=re.compile(r"<\|end\|>"),
    # A message to a tool is a call on any channel: the model ends its turn there, and waits for the reply.
    is_reasoning=lambda header: "<|channel|>analysis" in header and not _find_recipient(header),
    find_calls=_find_harmony_calls,
)
MUSE = ChannelFormat(
    header_end=re.compile(r"<\|message\|>"),
    message_end=re.compile(r"<\|eo[mt]\|>"),
    reasoning_end=re.compile(r"<\|eom\|>"),
    is_reasoning=lambda header: _find_recipient(header) == "self",
    find_calls=_find_muse_calls,
)
INKLING = ChannelFormat(
    header_end=re.compile(r"<\|content_(?:text|thinking|invoke_tool_json)\|>"),
    message_end=re.compile(r"<\|end_message\|>"),
    reasoning_end=re.compile(r"<\|end_message\|>"),
    is_reasoning=lambda header: header.endswith("<|content_thinking|>"),
    find_calls=_find_inkling_calls,
)
