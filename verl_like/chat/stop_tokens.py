"""The tokens that end an assistant's turn: the model's EOS tokens, and those that its chat template closes a turn with.

A base model's EOS is seldom its template's, and generation that stopped only there would run on into the next turn.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from verl_like.chat import probes
from verl_like.chat.dialect import REASONING_FIELDS
from verl_like.chat.messages import Message, ToolSchemas
from verl_like.chat.probes import ASSISTANT, USER, Render, measure_shared_start, try_render


class _TurnEnd(NamedTuple):
    """What a template writes around a probe turn."""

    opening: str  # From the user's text to the turn's own.
    when_last: str  # After the turn's own text, at the end of the conversation.
    when_answered: str  # After the turn's own text, up to that of the next message.

    @property
    def num_shared(self) -> int:
        """The number of characters that follow the turn's text whether it is answered or not."""
        return measure_shared_start(self.when_last, self.when_answered)


class _Ending(NamedTuple):
    """How to end a turn that a template writes with no stop token."""

    excess: str  # What it writes only at the end of a conversation.
    closing: str  # The text to put in its place, through a stop token. Empty if the model has none.


class StopTokens:
    """A model's stop tokens under a chat template. `render` is None if it has no template."""

    def __init__(self, tokenizer: Any, eos_ids: Collection[int], render: Render | None) -> None:
        added = {str(token): token_id for token_id, token in tokenizer.added_tokens_decoder.items()}
        self.control_ids = {text: token_id for text, token_id in added.items() if text.strip()}  # By their text.
        self._control_pattern = any_of(self.control_ids)
        eos_ids = {*eos_ids, tokenizer.eos_token_id} - {None}
        self._texts = [text for text, token_id in self.control_ids.items() if token_id in eos_ids]
        self.eos_text: str = tokenizer.eos_token or next(iter(self._texts), "")

        answer = _probe(render, ASSISTANT, probes.ASSISTANT_TEXT, USER | {"content": probes.REPLY_TEXT})
        call = _probe(render, probes.call_message(), probes.ARGUMENT_TEXT, probes.TOOL_REPLY, probes.TOOLS)
        if answer and render:
            self._find_end_of_turn(answer, render)
            if call:
                self._find_end_of_call(call, answer, render)
        self.ids: frozenset[int] = frozenset({*eos_ids, *(self.control_ids[text] for text in self._texts)})
        self.pattern = any_of(self._texts)
        self._answer_ending = self._build_ending(answer)
        self._call_ending = self._build_ending(call) if call else self._answer_ending
        self.turn_markers = self._find_turn_markers(render)

    def close_turn(self, text: str, has_calls: bool) -> str:
        """Add a stop token to a turn that the template wrote without one, as GLM's does."""
        excess, closing = self._call_ending if has_calls else self._answer_ending
        text = text.removesuffix(excess)
        return text + closing if closing else text.rstrip() + self.eos_text

    def _find_end_of_turn(self, answer: _TurnEnd, render: Render) -> None:
        if self._has_stop(answer.when_last):
            return
        closers = self._control_pattern.findall(answer.when_last)
        if not closers:
            self._add_next_role_marker(answer)
            return
        # Earlier ones close only a part of the turn, unless the template goes on to open the next turn unasked.
        closer = closers[-1]
        after_user = self._control_pattern.findall(answer.opening)
        prompt = self._control_pattern.findall(try_render(render, [USER]).rpartition(probes.USER_TEXT)[2])
        if prompt[-1:] == [closer] or (closer in after_user and closer not in answer.when_answered):
            closer = after_user[0] if after_user and after_user[0] in closers else closers[0]
        with_reasoning = ASSISTANT | dict.fromkeys(REASONING_FIELDS, probes.REASONING_TEXT)
        text = try_render(render, [USER, with_reasoning], add_generation_prompt=False)
        if closer not in text.partition(probes.REASONING_TEXT)[2].partition(probes.ASSISTANT_TEXT)[0]:
            self._texts.append(closer)

    def _find_end_of_call(self, call: _TurnEnd, answer: _TurnEnd, render: Render) -> None:
        if self._has_stop(call.when_last):
            return
        if not self._control_pattern.search(answer.when_last):
            self._add_next_role_marker(call)
        elif (closers := self._control_pattern.findall(call.when_last)) and call.when_last.endswith(closers[-1]):
            message = probes.call_message()
            two_calls = message | {"tool_calls": message["tool_calls"] * 2}
            text = try_render(render, [USER, two_calls], probes.TOOLS, add_generation_prompt=False)
            if text.partition(probes.ARGUMENT_TEXT)[2].count(closers[-1]) <= 1:  # Otherwise it closes each call.
                self._texts.append(closers[-1])

    def _add_next_role_marker(self, turn: _TurnEnd) -> None:
        """Where nothing closes a turn, the model ends it by writing the token that opens the next one."""
        after_turn = turn.when_answered[turn.num_shared :]
        marker = self._control_pattern.match(after_turn.lstrip())
        if marker and marker[0] not in turn.opening and not self._has_stop(after_turn):
            self._texts.append(marker[0])

    def _find_turn_markers(self, render: Render | None) -> frozenset[str]:
        """Find the tokens that open or close a turn. A tokenizer need not call them special, and DeepSeek's do not."""
        text = try_render(render, [USER, ASSISTANT, USER]) if render else ""
        written = (token for token in self._control_pattern.findall(text) if len(token) > 1 and not token[0].isalnum())
        return frozenset({*self._texts, *(token for token in written if not probes.REASONING_WORD.search(token))})

    def _build_ending(self, turn: _TurnEnd | None) -> _Ending:
        if not turn or not turn.when_answered:
            return _Ending("", "")
        shared = turn.num_shared
        stop = self.pattern.search(turn.when_answered, shared)
        return _Ending(turn.when_last[shared:], turn.when_answered[shared : stop.end()] if stop else "")

    def _has_stop(self, text: str) -> bool:
        return any(stop in text for stop in self._texts)


def _probe(
    render: Render | None, turn: Message, turn_text: str, reply: Message, tools: ToolSchemas = ()
) -> _TurnEnd | None:
    """Render a turn as the last one, and with a reply. Returns None if the template leaves the turn out."""
    if not render:
        return None
    before, found, when_last = try_render(render, [USER, turn], tools, add_generation_prompt=False).partition(turn_text)
    between, is_answered, _ = (
        try_render(render, [USER, turn, reply], tools).partition(turn_text)[2].partition(probes.REPLY_TEXT)
    )
    opening = before.rpartition(probes.USER_TEXT)[2]
    return _TurnEnd(opening, when_last, between if is_answered else "") if found else None


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern for the longest of these texts. With none, it matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)")
