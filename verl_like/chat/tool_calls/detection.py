"""Finding a chat template's tool-call format: the one that reads back exactly what the template writes for a call."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from verl_like.chat.probes import try_render
from verl_like.chat.tool_calls.blocks import BlockFormat
from verl_like.chat.tool_calls.call import ParsedTurn, ToolCall, ToolFormat
from verl_like.chat.tool_calls.formats import FORMATS
from verl_like.chat.tool_calls.json_calls import build_named_call, read_json_calls
from verl_like.chat.tool_calls.probe import PROBE_CALL, TURN_MARK, CallProbe

_TYPED_ARGUMENTS = {"count": 3, "exact": False, "items": ["a", 1], "options": {"depth": 0.5}}
_TYPES = {"count": "integer", "exact": "boolean", "items": "array", "options": "object", "text": "string"}
_SCHEMA = {"function": {"parameters": {"properties": {name: {"type": kind} for name, kind in _TYPES.items()}}}}
_PLAIN_CALL = replace(PROBE_CALL, arguments=_TYPED_ARGUMENTS | PROBE_CALL.arguments)
# It tells the formats that escape a string from those that do not.
_QUOTED_CALL = replace(PROBE_CALL, arguments=_TYPED_ARGUMENTS | {"text": f'it\'s "so",\n\\n {TURN_MARK}'})
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]|```\w*"

Example = tuple[Sequence[ToolCall], str]
"""Calls, and what the template writes for them."""


@dataclass(frozen=True)
class ResponseTemplateFormat:
    """The format that a tokenizer's `response_template` describes, which Transformers parses."""

    tokenizer: Any
    generation_prompt: str
    closing: str  # What ends a turn with calls. A response template may match on it.
    has_text_arguments: bool

    def parse(self, text: str) -> ParsedTurn:
        """Split a response. Transformers gives up at a malformed call, which then stands for all the turn's calls."""
        try:
            message = self.tokenizer.parse_response(text + self.closing, prefix=self.generation_prompt)
            calls = [self._build_call(entry.get("function", entry)) for entry in message.get("tool_calls") or ()]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return ParsedTurn(text=text, content=text, calls=[ToolCall(error="it is malformed")])
        reasoning = message.get("reasoning_content") or message.get("thinking") or ""
        content = str(message.get("content") or "").removesuffix(self.closing)
        return ParsedTurn(text=text if calls else content, content=content, calls=calls, reasoning=str(reasoning))

    def _build_call(self, function: dict[str, Any]) -> ToolCall:
        name, arguments = str(function["name"]), function.get("arguments") or {}
        if isinstance(arguments, str):
            return build_named_call(name, arguments)
        return ToolCall(name, {**arguments}, has_text_arguments=self.has_text_arguments)


def detect_format(probe: CallProbe) -> tuple[str, ToolFormat] | None:
    """Return the name and parser of the format in which a template writes calls, or None if none reads them."""
    for call in (_QUOTED_CALL, _PLAIN_CALL):  # Some templates write a string with quotes in it beyond recovery.
        examples = _render_examples(probe, call)
        for name, tool_format in _list_candidates(probe):
            if _reads_back(tool_format, examples):
                return name, tool_format
    return None


def reads_template(tool_format: ToolFormat, probe: CallProbe) -> bool:
    """Tell whether a format reads the calls that a template writes."""
    return _reads_back(tool_format, _render_examples(probe, _PLAIN_CALL))


def _render_examples(probe: CallProbe, call: ToolCall) -> list[Example]:
    turns = [[call], [call, PROBE_CALL]] if probe.writes_parallel_calls else [[call]]
    try:
        return [(calls, probe.render_response(calls)) for calls in turns]
    except ValueError:  # The template may take only strings as arguments.
        return [([PROBE_CALL], try_render(probe.render_response, [PROBE_CALL]))]


def _reads_back(tool_format: ToolFormat, examples: list[Example]) -> bool:
    def describe(calls: Sequence[ToolCall]) -> str:  # As JSON, in which 0 is not false.
        parts = [(call.name, call.coerce_arguments(_SCHEMA), call.error) for call in calls]
        return json.dumps(parts, sort_keys=True, default=str)

    return all(describe(tool_format.parse(text).calls) == describe(calls) for calls, text in examples)


def _list_candidates(probe: CallProbe) -> Iterator[tuple[str, ToolFormat]]:
    """Yield the formats to try. The built-in ones come first, since they report each malformed call on its own."""
    yield from FORMATS.items()
    try:
        response, closing = probe.split_response([PROBE_CALL])
    except ValueError:
        return
    if getattr(tokenizer := probe.template.tokenizer, "response_template", None):
        for has_text_arguments in (False, True):
            yield (
                "response_template",
                ResponseTemplateFormat(tokenizer, probe.generation_prompt, closing, has_text_arguments),
            )
    if tagged := _derive_tagged_json(response):
        yield "tagged_json", tagged


def _derive_tagged_json(response: str) -> BlockFormat | None:
    """Build the format of a template that writes JSON between tags of its own, with the name in it or before it."""
    if not (found := re.fullmatch(r"(.*?)((?:\[\s*)?\{.*\}(?:\s*\])?)(.*)", response, re.DOTALL)):
        return None
    before, name, separator = found[1].rpartition(PROBE_CALL.name)
    lead = before if name else found[1]
    starts = [tag.start() for tag in re.finditer(r"<[^<>\s]|\[[A-Z_]|```", lead)]
    if not (opening := lead[starts[-1] if starts else 0 :].strip()):
        return None
    closing_tag = re.search(_TAG, found[3])
    closing = re.escape(closing_tag[0]) if closing_tag else f"(?={re.escape(opening)})"
    if not name:
        return BlockFormat(re.escape(opening), closing, read_json_calls)
    named_call = re.compile(rf"\s*+([\w.-]+)\s*+{re.escape(separator.strip())}(.*)", re.DOTALL)

    def read_named_call(block: str) -> list[ToolCall]:
        if not (call := named_call.match(block)):
            raise ValueError("it must have a name and arguments")
        return [build_named_call(call[1], call[2])]

    return BlockFormat(re.escape(opening), closing, read_named_call)
