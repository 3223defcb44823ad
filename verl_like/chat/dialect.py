"""The form of messages that a chat template reads. Given another, most templates drop a part without an error."""

import json
import re
from functools import cached_property
from typing import Any

from verl_like.chat import probes
from verl_like.chat.messages import Message, Messages, to_content_parts
from verl_like.chat.probes import USER, Render, try_render

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
"""The names under which datasets and servers keep an assistant's reasoning apart from its content."""


def get_reasoning(message: Message) -> str:
    """Return the reasoning that a message holds apart from its content, or no text."""
    values = (message.get(name) for name in REASONING_FIELDS)
    return next((value for value in values if isinstance(value, str) and value.strip()), "")


class MessageDialect:
    """Rewrites messages in OpenAI's format into the form that one template reads."""

    def __init__(self, render: Render, source: str) -> None:
        self._render = render
        self._source = source

    def adapt(self, messages: Messages) -> Messages:
        """Return the messages as the template wants them. They are not changed in place. Raises ValueError."""
        return list(map(self._adapt, messages))

    def _adapt(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._knows_developer_role:  # OpenAI's newer name for it.
            message = message | {"role": "system"}
        reasoning = get_reasoning(message) if message["role"] == "assistant" else ""
        if reasoning and self.reasoning_field and not message.get(self.reasoning_field):
            message = message | {self.reasoning_field: reasoning}
        if message.get("tool_calls"):
            return self._adapt_calls(message)
        if "tool_calls" in message:  # Templates test for the key, and then index an empty list.
            message = {name: value for name, value in message.items() if name != "tool_calls"}
        return self._adapt_content(message)

    def _adapt_content(self, message: Message) -> Message:
        needs_parts = "images" in message or self._needs_content_parts
        return to_content_parts(message) if needs_parts and isinstance(message.get("content"), str) else message

    def _adapt_calls(self, message: Message) -> Message:
        """Give the arguments as an object or as JSON, and no content as "" or no key, as the template reads them."""
        as_json, no_content = self._call_form or (False, "")
        if not isinstance(message["tool_calls"], list):
            raise ValueError(f"tool_calls must be a list, not {message['tool_calls']!r:.60}.")
        calls = [_adapt_call(call, as_json) for call in message["tool_calls"]]
        return self._adapt_content(message | {"content": message.get("content") or no_content, "tool_calls": calls})

    @property
    def renders_calls(self) -> bool:
        """Whether the template writes an assistant's tool calls."""
        return self._call_form is not None

    @cached_property
    def _call_form(self) -> tuple[bool, str | None] | None:
        """Whether a call's arguments are JSON text, and what stands for no content. None if calls are left out."""
        python_repr = repr(probes.ARGUMENTS)  # What a template that expects text makes of an object.
        for as_json in (False, True):
            for no_content in ("", None):
                call = probes.call_message(json.dumps(probes.ARGUMENTS) if as_json else probes.ARGUMENTS, no_content)
                text = self._render_probe([USER, call], tools=probes.TOOLS)
                if probes.ARGUMENT_TEXT in text and python_repr not in text:
                    return as_json, no_content
        return None

    @cached_property
    def reasoning_field(self) -> str | None:
        """The key from which the template reads an assistant's reasoning, if it does."""
        for turn in (probes.ASSISTANT, probes.call_message()):  # Some write only the reasoning that leads to a call.
            for name in REASONING_FIELDS:
                if probes.REASONING_TEXT in self._render_probe([USER, turn | {name: probes.REASONING_TEXT}]):
                    return name
        return None

    @cached_property
    def _knows_developer_role(self) -> bool:
        """Whether the template has a branch for the role. One that writes any role's name does not know it."""
        message = {"role": "developer", "content": probes.REPLY_TEXT}
        is_named = re.search(r"""["']developer["']""", self._source)
        return bool(is_named) and probes.REPLY_TEXT in self._render_probe([message, USER])

    @cached_property
    def _needs_content_parts(self) -> bool:
        """Whether content must be a list of parts. Some vision models' templates drop a plain string."""
        as_text, as_parts = (try_render(self._render, [message]) for message in (USER, to_content_parts(USER)))
        return probes.USER_TEXT not in as_text and probes.USER_TEXT in as_parts

    def _render_probe(self, messages: Messages, **options: Any) -> str:
        adapted = list(map(self._adapt_content, messages))
        return try_render(self._render, adapted, add_generation_prompt=messages[-1] is USER, **options)


def _adapt_call(call: Any, as_json: bool) -> dict[str, Any]:
    """Bring a call to OpenAI's nested form. Its logs hold the arguments as JSON text, and datasets as an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call must be an object with a name and arguments, not {call!r:.60}.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments, strict=False) if arguments.strip() else {}
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the arguments of the call to {function['name']} are not valid JSON ({error}).") from None
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of the call to {function['name']} must be an object, not {arguments!r:.60}.")
    function = function | {"arguments": json.dumps(arguments, ensure_ascii=False) if as_json else arguments}
    return {"type": "function", **call, **({} if "function" in call else function), "function": function}
