"""An assistant's message as the model would have to generate it: its context, and its text through a stop token.

Templates are written to render history. They cut reasoning from it, move the system prompt, close a turn with the next
role's marker, or open it in another way than their generation prompt does. All that is undone here.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from verl_like.chat import probes
from verl_like.chat.dialect import REASONING_FIELDS, get_reasoning
from verl_like.chat.images import ImageRef
from verl_like.chat.messages import Message, Messages, ToolSchemas
from verl_like.chat.probes import TAG, measure_shared_start, split_pieces, try_render
from verl_like.chat.template import ChatTemplate

_OPENING_TAG = re.compile(r"\s*([<\[])([\w:]+[>\]])\s*")
_END_OF_REASONING = r"</[\w:]*(?:think|thought|reason)\w*>"
_ENDS_REASONING = re.compile(rf"{_END_OF_REASONING}\s*\Z")
_EMPTY_REASONING = re.compile(rf"(<[\w:]+>\s*)?{_END_OF_REASONING}\s*\Z")
_OPENS_EMPTY_REASONING = re.compile(rf"{_END_OF_REASONING.replace('/', '')}(\s*)(?={_END_OF_REASONING})")
_REASONING_TAGS = re.compile(r"(\s*<[^<>]*(think|thought|reason)[^<>]*>\s*){2}", re.IGNORECASE)
_MAX_TAIL = 64  # Characters, more than any tag has.
_THINKING_SWITCHES = ("enable_thinking", "thinking")


class Turn(NamedTuple):
    """One turn as generation would produce it."""

    context: str  # The generation prompt, with its image placeholders expanded.
    images: list[ImageRef]  # Of the context.
    text: str  # What the model generates, without the stop token.
    stop: str


class _Parting(NamedTuple):
    """A generation prompt and the rendering of the turn after it, from where the two differ."""

    prefill: str  # The end of the generation prompt, such as `<think>`.
    turn: str


def render_turn(template: ChatTemplate, history: Messages, message: Message, tools: ToolSchemas) -> Turn:
    """Render the assistant's `message` after `history`. Raises ValueError if the model could not generate it there."""
    if template.options.get("continue_final_message") and history[-1]["role"] == "assistant":
        return _render_continuation(template, history, message, tools)
    template = template.with_whole_turns()
    context, images = template.render(history, tools)
    if message.get("images"):
        raise ValueError("an assistant's message holds an image, which the model cannot generate.")
    renderer = _TurnRenderer(template, history, tools, context)
    text = renderer.render(message)
    text.encode()  # Raises on half of a surrogate pair, in a part that the template has left out and is put back.

    stops = template.stop_tokens
    if not stops.pattern.search(text):
        text = stops.close_turn(text, has_calls=bool(message.get("tool_calls")))
    if not (stop := stops.pattern.search(text)):
        raise ValueError(f"{template.name} ends a turn with no token, and the model has no EOS. It could never stop.")
    after_stop = stops.pattern.sub("", text[stop.end() :])
    if after_stop.strip() and (_holds_stop(template, message) or _is_cut_short(message, text, stop.end())):
        raise ValueError(
            f"under {template.name}, generation would stop at {stop[0]} before the end of an assistant's message. "
            "Remove that token from the message, or from the model's eos_token_id."
        )
    return Turn(context, images, text[: stop.start()], stop[0])


def _render_continuation(template: ChatTemplate, history: Messages, message: Message, tools: ToolSchemas) -> Turn:
    """Render `message` as the rest of the assistant's message with which `history` ends."""
    context, _ = template.render(history, tools)
    joined = history[-1] | message | {"content": history[-1]["content"] + message["content"]}
    turn = render_turn(template.with_whole_turns(), history[:-1], joined, tools)
    if not (whole := turn.context + turn.text).startswith(context):
        raise ValueError(
            f"{template.name} writes the start of an assistant's message in another way once the rest follows. "
            "Join the two messages, and remove continue_final_message from data.apply_chat_template_kwargs."
        )
    return turn._replace(context=context, text=whole[len(context) :])


class _TurnRenderer:
    """Renders what follows one generation prompt."""

    def __init__(self, template: ChatTemplate, history: Messages, tools: ToolSchemas, context: str) -> None:
        self._template = template
        self._history = history
        self._tools = tools
        self._context = context

    def render(self, message: Message) -> str:
        """Return the text after the generation prompt. It may go on past the stop token, or lack one."""
        prefill, text = self._render_with_content(message)
        self._check_calls(message, text)
        reasoning = get_reasoning(message)
        if not prefill.strip():
            text = text.lstrip() if prefill else text
        elif (delimiter := self._find_reasoning_end(prefill)) is None:
            self._check_prefill_is_no_reasoning(message, prefill, text)
        elif delimiter.strip() not in text:  # The answer would otherwise stand inside the reasoning.
            text = reasoning.strip() + (delimiter if reasoning else delimiter.lstrip()) + text.lstrip()
        if reasoning and not _has_words(text, reasoning):
            text = self._fill_empty_reasoning(text, reasoning)
        self._warn_of_misplaced_reasoning(message, text)
        return text

    def _fill_empty_reasoning(self, text: str, reasoning: str) -> str:
        """Put the reasoning back where the template has cut it out and left its tags, if the model closes those."""
        prompt_end = self._context[-_MAX_TAIL:]
        for empty in _OPENS_EMPTY_REASONING.finditer(prompt_end + text[:_MAX_TAIL]):
            start, end = (position - len(prompt_end) for position in empty.span())
            if end >= 0 and not text[: max(start, 0)].strip():
                middle = max(end - len(empty[1]) // 2, 0)  # Between the line breaks, if it has two.
                return text[:middle] + reasoning.strip() + text[middle:]
        return text

    def _warn_of_misplaced_reasoning(self, message: Message, text: str) -> None:
        """Warn where the template renders a turn that can be generated, but not with the reasoning in its place."""
        if (reasoning := get_reasoning(message)) and not _has_words(text, reasoning):
            self._template.warn_once(
                "does not write the reasoning that some messages hold beside their content, so it is not trained. "
                "Turn thinking on in data.apply_chat_template_kwargs, or put the reasoning in the content."
            )
        if not reasoning and any(isinstance(message.get(name), list | dict) for name in REASONING_FIELDS):
            self._template.warn_once("gets reasoning that is not a string, and may leave it out. Write it as text.")
        tags = re.findall(_END_OF_REASONING, message["content"])
        if tags and (text.count(tags[0]) > len(tags) or _ENDS_REASONING.search(self._context[-_MAX_TAIL:])):
            self._template.warn_once(
                f"writes a {tags[0]} of its own before content that has one. "
                "Move the reasoning to reasoning_content, and turn thinking on in data.apply_chat_template_kwargs."
            )

    def _render_with_content(self, message: Message) -> _Parting:
        """Render the turn. Content that the template cuts, as it does past turns' reasoning, is put back whole."""
        content, parting = message["content"], self._part(message)
        if _has_words(parting.turn, content):
            return parting
        prefill, text = self._part(message | {"content": probes.ASSISTANT_TEXT})
        before, found, after = text.partition(probes.ASSISTANT_TEXT)
        if not found and message.get("tool_calls"):
            self._template.warn_once("has no place for text beside a tool call, so that text is not trained.")
            return parting
        if not found:
            raise ValueError(f"{self._template.name} leaves the assistant's message out.")
        if not _has_words(content, parting.turn.removeprefix(before).removesuffix(after)):
            return parting  # The template has quoted or escaped the content, and has cut nothing.
        prompt_end = self._context[-_MAX_TAIL:].rstrip()
        if _ENDS_REASONING.search(prompt_end):
            raise self._thinking_is_off_error()
        before = _EMPTY_REASONING.sub("", before)  # The template's stand-in for what it has cut.
        before = before.lstrip() if self._context[-1:].isspace() else before
        if (opening := _OPENING_TAG.match(content)) and prompt_end.endswith(opening[0].strip()):
            content = content[opening.end() :]
        return _Parting(prefill, before + content + after)

    def _part(self, message: Message) -> _Parting:
        """Find where the rendered turn and the generation prompt part."""
        template, history = self._template, self._history
        whole, _ = template.render([*history, message], self._tools, add_generation_prompt=False)
        if whole.startswith(self._context):
            return _Parting("", whole[len(self._context) :])
        # The two may differ anywhere in the history, so they are compared only from the end of its last message.
        marked = [*history[:-1], history[-1] | {"content": history[-1]["content"] + probes.REPLY_TEXT}]
        _, found, prompt = try_render(template.apply, marked, self._tools).rpartition(probes.REPLY_TEXT)
        rendered = try_render(template.apply, [*marked, message], self._tools, add_generation_prompt=False)
        _, also_found, turn = rendered.rpartition(probes.REPLY_TEXT)
        if not (found and also_found):
            raise ValueError(f"{template.name} leaves out the message that an assistant's turn answers.")
        return _align(prompt, turn)

    @cached_property
    def _plain_turn(self) -> _Parting:
        """How the template writes an answer with no reasoning or calls after this generation prompt."""
        return self._part(probes.ASSISTANT)

    def _find_reasoning_end(self, prefill: str) -> str | None:
        """If the prefill opens the reasoning, return the text that closes it."""
        plain = self._plain_turn.turn.lstrip()
        if field := self._template.dialect.reasoning_field:
            left_over, text = self._part(probes.ASSISTANT | {field: probes.REASONING_TEXT})
            _, found, rest = text.partition(probes.REASONING_TEXT)
            if found and not left_over.strip():
                between, opening = (each.partition(probes.ASSISTANT_TEXT)[0] for each in (rest, plain))
                return between.removesuffix(opening) or between
        if not (tag := _OPENING_TAG.fullmatch(prefill)):
            return None
        closing = f"{tag[1]}/{tag[2]}"
        return f"\n{closing}\n\n" if plain.startswith((probes.ASSISTANT_TEXT, closing)) else None

    def _check_prefill_is_no_reasoning(self, message: Message, prefill: str, text: str) -> None:
        """Accept a prefill that the template leaves out of every past turn, such as an empty `<think></think>`."""
        plain = self._plain_turn
        starts_with_content = plain.turn.lstrip().startswith(probes.ASSISTANT_TEXT)
        is_left_out = starts_with_content or _REASONING_TAGS.fullmatch(plain.prefill)
        reasoning = get_reasoning(message)
        has_reasoning = reasoning or probes.REASONING_WORD.search(message["content"])
        is_as_usual = prefill == plain.prefill and not (reasoning and _has_words(text, reasoning))
        if is_left_out and (is_as_usual or (not has_reasoning and _REASONING_TAGS.fullmatch(prefill))):
            return
        if is_left_out and has_reasoning:
            raise self._thinking_is_off_error()
        opening = text if is_left_out else plain.turn.partition(probes.ASSISTANT_TEXT)[0]
        raise ValueError(
            f"{self._template.name} opens an assistant's turn with {opening!r:.60}, where its generation "
            f"prompt has {prefill!r}. Change the messages before it, or set model.custom_chat_template to one "
            "in which they agree."
        )

    def _thinking_is_off_error(self) -> ValueError:
        template, history = self._template, self._history
        prompt = try_render(template.apply, history, self._tools)
        switches = (
            f"+data.apply_chat_template_kwargs.{name}=true"
            for name in _THINKING_SWITCHES
            if try_render(template.apply, history, self._tools, **{name: True}) not in (prompt, "")
        )
        return ValueError(
            f"an assistant's message has reasoning, but the generation prompt of {template.name} leaves it no room: it "
            f"ends with {self._context[-30:]!r}. Set {next(switches, 'model.custom_chat_template')}, or remove the "
            "reasoning."
        )

    def _check_calls(self, message: Message, text: str) -> None:
        if not message.get("tool_calls"):
            return
        names = _call_names(message)
        arguments = [call.get("function", call).get("arguments") for call in message["tool_calls"]]
        own_text = f"{message['content']} {get_reasoning(message)} {arguments}"
        if any(name in own_text for name in names):  # A mention of a tool would pass for its call.
            text = self._part(_with_probe_texts(message)).turn
        if (any(arguments) and not self._template.dialect.renders_calls) or not _has_in_order(text, names):
            raise ValueError(
                f"{self._template.name} leaves out a tool call of an assistant's message. It may write only one call, "
                "none beside text, or none at all. Change the message, or set model.custom_chat_template."
            )


def _align(prompt: str, turn: str) -> _Parting:
    """Remove what a generation prompt and a rendered turn share, from a point where both are at the same place."""
    shared = measure_shared_start(prompt, turn[: len(prompt) + _MAX_TAIL])
    prefill, turn = prompt[shared:], turn[shared:]
    pieces = split_pieces(prefill)
    for start in range(len(pieces)):  # They may meet again, as `<think></think>` and `</think>` do.
        rest = "".join(pieces[start:])
        if TAG.match(rest) and turn.lstrip().startswith(rest):
            return _Parting("", turn.lstrip().removeprefix(rest))
    return _Parting(prefill, turn)


def _with_probe_texts(message: Message) -> Message:
    """Replace the content, the reasoning and the calls' arguments of a message by a probe's."""
    texts = {name: probes.ASSISTANT_TEXT for name in ("content", *REASONING_FIELDS) if message.get(name)}
    calls = [
        call | {"function": call.get("function", call) | {"arguments": probes.ARGUMENTS}}
        for call in message["tool_calls"]
    ]
    return message | texts | {"tool_calls": calls}


def _call_names(message: Message) -> list[str]:
    return [call.get("function", call)["name"] for call in message.get("tool_calls") or ()]


def _holds_stop(template: ChatTemplate, message: Message) -> bool:
    """Tell whether a message has a stop token of its own, anywhere but at the end of its content."""
    pattern = template.stop_tokens.pattern
    _, *after_stops = pattern.split(message["content"])
    others = get_reasoning(message) + str(message.get("tool_calls"))
    return bool("".join(after_stops).strip() or pattern.search(others))


def _is_cut_short(message: Message, text: str, end: int) -> bool:
    """Tell whether `text` has a part of the message only after `end`."""
    parts = (_words(message["content"]), _words(get_reasoning(message)), _call_names(message))
    return any(_has_in_order(text, words) and not _has_in_order(text[:end], words) for words in parts)


def _has_words(text: str, part: str) -> bool:
    """Tell whether `text` holds `part`, though a template may have changed its tags and its white space."""
    return part.strip() in text or _has_in_order(TAG.sub(" ", text), _words(part))


def _words(text: str) -> list[str]:
    return TAG.sub(" ", text).split()


def _has_in_order(text: str, words: Iterable[str]) -> bool:
    position = 0
    for word in words:
        if (found := text.find(word, position)) < 0:
            return False
        position = found + len(word)
    return True
