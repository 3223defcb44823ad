"""The formats in which calls stand in blocks of the response's text, and the reasoning that hides a block."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from verl_like.chat.tool_calls.call import ParsedTurn, ToolCall

ReadBlock = Callable[[str], Iterable[ToolCall]]
"""Reads the calls between a block's tags. It may raise ValueError, with the cause, at a malformed call."""

_REASONING_START = r"<(?:\w+:)?think>|\[THINK\]|<\|channel>|<\|START_THINKING\|>"
_REASONING_END = re.compile(r"</(?:\w+:)?think>|\[/THINK\]|<channel\|>|<\|END_THINKING\|>")
_MAX_CLOSING_TAGS = 4  # How many may be tried as the end of one block. The bound keeps parsing linear.


class BlockFormat:
    """Calls in blocks, from the pattern `opening` to the pattern `closing` or the end of the text.

    A block inside the reasoning does not count. The generation prompt may have opened the reasoning, so its closing
    tag alone hides all that came before.
    """

    def __init__(self, opening: str, closing: str, read_block: ReadBlock) -> None:
        self._opening = re.compile(opening)
        self._closing = re.compile(rf"{closing}|\Z")
        self._next_tag = re.compile(f"(?P<start>{_REASONING_START})|(?P<end>{_REASONING_END.pattern})|{opening}")
        self._read_block = read_block

    def parse(self, text: str) -> ParsedTurn:
        """Split a response into its calls and the text around them."""
        calls: list[ToolCall] = []
        pieces: list[str] = []  # The text before each block.
        position = after_block = 0
        while tag := self._next_tag.search(text, position):
            if tag["start"]:
                reasoning_end = _REASONING_END.search(text, tag.end())
                position = reasoning_end.end() if reasoning_end else len(text)
                continue
            found, position = (None, tag.end()) if tag["end"] else self._parse_block(text, tag.end())
            if found is None:
                calls, pieces, after_block = [], [], 0
            else:
                calls += found
                pieces.append(text[after_block : tag.start()])
                after_block = position
        content = "".join([*pieces, text[after_block:]]).strip() if calls else text
        return ParsedTurn(text=text, content=content, calls=calls)

    def _parse_block(self, text: str, start: int) -> tuple[list[ToolCall] | None, int]:
        """Return the calls of the block at `start` and its end, or None and the end of the reasoning that it is in."""
        attempts = ((read_calls(self._read_block, text[start : tag.start()]), tag) for tag in self._ends(text, start))
        calls, closing = next(attempts)
        if not _are_valid(calls):
            calls, closing = next((attempt for attempt in attempts if _are_valid(attempt[0])), (calls, closing))
        # The reasoning's closing tag may be in an argument. Or else the reasoning only mentioned the block's tag.
        ends = [tag.end() for tag in _REASONING_END.finditer(text, start, closing.start())]
        if ends and (not _are_valid(calls) or self._opening.search(text, ends[-1], closing.start())):
            return None, ends[-1]
        return calls, closing.end()

    def _ends(self, text: str, start: int) -> Iterator[re.Match[str]]:
        """Yield the closing tags that may end a block. An argument can hold one, so it need not be the first."""
        previous = None
        for closing in islice(self._closing.finditer(text, start), _MAX_CLOSING_TAGS):
            if previous and (not closing[0] or self._opening.search(text, previous.end(), closing.start())):
                return
            yield (previous := closing)


def read_calls(read_block: ReadBlock, block: str) -> list[ToolCall]:
    """Read a block's calls. One that cannot be read ends the list as a malformed call, and so does an empty block."""
    calls = []
    try:
        for call in read_block(block):
            calls.append(call)
    except ValueError as error:
        calls.append(ToolCall(error=str(error)))
    return calls or [ToolCall(error="it is empty")]


def is_reasoning_open(text: str) -> bool:
    """Tell whether a text ends inside reasoning that it has opened."""
    return bool(re.search(_REASONING_START, _REASONING_END.split(text)[-1]))


def _are_valid(calls: list[ToolCall]) -> bool:
    return not any(call.error for call in calls)
