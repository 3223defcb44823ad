"""The parser of a model's turns, in the format that `rollout.multi_turn.format` or else the chat template names."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

from verl_like.chat.probes import try_render
from verl_like.chat.template import ChatTemplate
from verl_like.chat.tool_calls.blocks import is_reasoning_open
from verl_like.chat.tool_calls.call import ParsedTurn, ToolCall, ToolFormat
from verl_like.chat.tool_calls.channels import ChannelFormat
from verl_like.chat.tool_calls.detection import detect_format, reads_template
from verl_like.chat.tool_calls.formats import FORMATS
from verl_like.chat.tool_calls.probe import PROBE_CALL, TURN_MARK, CallProbe
from verl_like.config.keys import AUTO
from verl_like.errors import ConfigError

_DEFAULT, _UNKNOWN = "hermes", "unknown"
_KEY = "rollout.multi_turn.format"


class TurnParser:
    """Splits the turns that a model samples under one chat template. The template is probed on first use."""

    def __init__(self, template: ChatTemplate, configured: str) -> None:
        self._template = template
        self._configured = configured
        self._probe = CallProbe(template)

    @property
    def format_name(self) -> str:
        """The name of the format in use. It is `unknown` if the template writes calls that no format reads."""
        return self._format[0]

    @cached_property
    def opens_reasoning(self) -> bool:
        """Whether the generation prompt ends inside the reasoning, or inside a header that comes before any answer."""
        return is_reasoning_open(self._probe.generation_prompt) or isinstance(self._format[1], ChannelFormat)

    def check(self) -> None:
        """Refuse a template whose calls cannot be read. Call this wherever the model has tools."""
        if self.format_name == _UNKNOWN:
            example = try_render(self._probe.render_response, [PROBE_CALL]).replace(TURN_MARK, "...")
            raise ConfigError(
                f"{_KEY}={AUTO} finds no format that reads the tool calls of {self._template.name}, which writes "
                f"{example!r:.300}. Describe it in the tokenizer's "
                f"response_template, set model.custom_chat_template, or set {_KEY} to one that the prompts teach."
            )

    def describe_mismatch(self) -> str | None:
        """Return a warning if the format in use may not be that of the template's calls."""
        if self._configured == AUTO:
            try:
                self._probe.render_response([PROBE_CALL])
            except ValueError as error:
                return (
                    f"{_KEY}={AUTO} takes {_DEFAULT}, since {self._template.name} fails on a tool call "
                    f"({error.__context__ or error}). Set the key if the model writes another format."
                )
            return None
        if not self._template.dialect.renders_calls or reads_template(self._format[1], self._probe):
            return None
        own = resolve_tool_format(self._template, AUTO)
        remedy = "The prompts must teach it." if own == _UNKNOWN else f"Set it to {AUTO}, which finds {own}."
        return f"{_KEY}={self._configured} does not read the tool calls of {self._template.name}. {remedy}"

    def assign_id(self, call: ToolCall, number: int) -> str:
        """Return the id that the model gave a call, or else make one from `number` that the template accepts."""
        return call.id or self._probe.build_id(call.name, number)

    def parse(self, token_ids: Sequence[int], is_cut_short: bool = False) -> ParsedTurn:
        """Split a sampled turn, given without its stop token.

        Where the generation prompt opens the reasoning, a model may go straight to a call and stop. So a call in
        reasoning that the response neither opens nor closes counts, unless a limit has cut the turn short.
        """
        text = self._template.decode(token_ids, special=True)  # A call's tags may be special tokens.
        turn = self._format[1].parse(text)
        if not turn.calls and self._also_reads_hermes and (taught := FORMATS[_DEFAULT].parse(turn.text)).calls:
            turn = replace(taught, reasoning=turn.reasoning)
        if turn.calls and is_cut_short and is_reasoning_open(self._probe.generation_prompt + text):
            turn = replace(turn, content=turn.text, calls=[])
        if turn.text != text:
            return turn
        plain = self._template.decode(token_ids)
        return replace(turn, text=plain, content=turn.content if turn.calls else plain)

    @cached_property
    def _format(self) -> tuple[str, ToolFormat]:
        if self._configured != AUTO:
            return self._configured, FORMATS[self._configured]
        if not self._template.dialect.renders_calls:
            return _DEFAULT, FORMATS[_DEFAULT]
        return detect_format(self._probe) or (_UNKNOWN, FORMATS[_DEFAULT])

    @cached_property
    def _also_reads_hermes(self) -> bool:
        """Whether the prompts may teach the default format, since the template tells the model nothing of tools."""
        return (
            self._configured == AUTO and self._template.dialect.renders_calls and not self._template.writes_tool_schemas
        )


@lru_cache(maxsize=64)
def get_turn_parser(template: ChatTemplate, configured: str) -> TurnParser:
    """Return a template's parser, which is shared so that the template is probed once."""
    return TurnParser(template, configured)


def resolve_tool_format(template: ChatTemplate, configured: str) -> str:
    """Return the name of the tool-call format that a run uses, given the value of `rollout.multi_turn.format`."""
    return get_turn_parser(template, configured).format_name
