"""Probing a chat template: what it writes for a tool call, and where the model would stop."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from verl_like.chat.messages import Message, Messages, ToolSchemas
from verl_like.chat.probes import try_render
from verl_like.chat.template import ChatTemplate
from verl_like.chat.tool_calls.call import ToolCall
from verl_like.prefix import common_prefix_length

# Text that is easy to find in what a template renders. It is random, so that no prompt or reply can hold it.
TURN_MARK, REPLY_MARK, _QUESTION_MARK = (f"z{secrets.token_hex(8)}z" for _ in range(3))

_PARAMETERS = {
    "type": "object",
    "properties": {"text": {"type": "string", "description": "Any."}},
    "required": ["text"],
}
_PROBE_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "Any.", "parameters": _PARAMETERS}}
PROBE_CALL = ToolCall("probe_tool", {"text": TURN_MARK})
QUESTION = {"role": "user", "content": _QUESTION_MARK}
TEXT_TURN = {"role": "assistant", "content": TURN_MARK}


class CallProbe:
    """Renders small conversations with a chat template, to learn how it writes a turn with calls."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template

    @cached_property
    def tools(self) -> ToolSchemas:
        """The tools to render a probe with. Some templates fail with none, and some with any."""
        return [_PROBE_TOOL] if try_render(self.render, [QUESTION], [_PROBE_TOOL]) else []

    @cached_property
    def writes_parallel_calls(self) -> bool:
        """Whether a message may have several calls. Llama 3's templates raise, and gpt-oss's drops all but one."""
        return try_render(self.render_response, [PROBE_CALL] * 2).count(TURN_MARK) == 2

    @cached_property
    def _needs_name_in_id(self) -> bool:
        """Whether the template writes a call's id in place of its name, as Kimi's does."""
        response = try_render(self.render_response, [replace(PROBE_CALL, id="call00000")])
        return "call00000" in response and PROBE_CALL.name not in response

    def build_id(self, name: str, number: int) -> str:
        """Make a call's id that the template accepts. Mistral's insist on nine letters or digits."""
        return f"functions.{name}:{number}" if self._needs_name_in_id else f"c{number % 16**8:08x}"

    def build_turn(self, calls: Sequence[ToolCall]) -> Message:
        """Build the assistant's message that makes these calls."""
        entries = [
            {
                "id": call.id or self.build_id(call.name, number),
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for number, call in enumerate(calls)
        ]
        return {"role": "assistant", "content": "", "tool_calls": entries}

    @cached_property
    def generation_prompt(self) -> str:
        """What the template writes after a user's message, up to where the model begins."""
        return try_render(self.render, [QUESTION], self.tools).rpartition(_QUESTION_MARK)[2]

    def render(self, messages: Messages, tools: ToolSchemas = (), add_generation_prompt: bool = True) -> str:
        """Render messages, with the last one closed whatever the run's options say. Raises ValueError."""
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": False}
        return self.template.render(messages, tools, **options)[0]

    def render_response(self, calls: Sequence[ToolCall]) -> str:
        """Render calls as the model would generate them: after the generation prompt, and without the stop token."""
        return self.split_response(calls)[0]

    def split_response(self, calls: Sequence[ToolCall]) -> tuple[str, str]:
        """Return what the model would generate for calls, and what closes that turn. The last holds TURN_MARK.

        Unlike `render_turn`, this accepts a turn that does not follow from the generation prompt: it is only read.
        """
        text = self.render([QUESTION, self.build_turn(calls)], self.tools, add_generation_prompt=False)
        text = text.rpartition(_QUESTION_MARK)[2]
        shared = text[: common_prefix_length(self.generation_prompt, text)]
        if shared != self.generation_prompt:  # The prompt opens reasoning that the turn lacks. No tag may be cut.
            shared = re.sub(r"[<\[][^<>\[\]]*\Z", "", shared)
        before, mark, ending = text[len(shared) :].rpartition(TURN_MARK)
        size = self.measure_own_text(ending)
        return before + mark + ending[:size], ending[size:]

    def measure_own_text(self, ending: str) -> int:
        """Count how many characters at the start of a turn's rendered ending the model writes before it stops."""
        if stop := self.find_stop(ending):
            return stop.start()
        return len(ending.removesuffix(self._text_turn_ending))

    def find_stop(self, text: str) -> re.Match[str] | None:
        """Find the first stop token in rendered text."""
        return self.template.stop_tokens.pattern.search(text)

    @cached_property
    def _text_turn_ending(self) -> str:
        return self.render([QUESTION, TEXT_TURN], self.tools, add_generation_prompt=False).rpartition(TURN_MARK)[2]
