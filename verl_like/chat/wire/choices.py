"""Between the wire and the model: a request's chat template and prompt, and the message of a sampled turn."""

import inspect
import json
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Literal

from verl_like.chat.dialect import REASONING_FIELDS, get_reasoning
from verl_like.chat.images import ImageRef
from verl_like.chat.messages import Message, Messages, ToolSchemas
from verl_like.chat.stop_strings import find_stop_string
from verl_like.chat.template import ChatTemplate
from verl_like.chat.token_bytes import get_token_bytes
from verl_like.chat.tool_calls import ParsedTurn, TurnParser
from verl_like.chat.wire.history import build_assistant_message, build_call
from verl_like.chat.wire.types import ChatRequest, Choice
from verl_like.errors import RequestError

_LOWEST_LOG_PROB = -9999.0  # What OpenAI reports in place of minus infinity, which JSON cannot hold.


def configure_template(template: ChatTemplate, request: ChatRequest) -> ChatTemplate:
    """Return the chat template with the request's variables. A request cannot replace the template or its inputs."""
    if not request.template_options:
        return template
    parameters = inspect.signature(template.tokenizer.apply_chat_template).parameters
    reserved = {*parameters, "messages", "conversations"} - {"add_generation_prompt", "continue_final_message"}
    if forbidden := reserved & request.template_options.keys():
        raise RequestError(f"chat_template_kwargs cannot set {min(forbidden)}.")
    return template.with_options(request.template_options)


def render_chat_prompt(template: ChatTemplate, messages: Messages, tools: ToolSchemas) -> tuple[str, list[ImageRef]]:
    """Render a conversation that holds the model's own replies, as `ChatTemplate.render` does. Raises ValueError."""
    try:
        return template.render(messages, tools)
    except ValueError:  # gpt-oss writes reasoning, text and a call in one turn, which its template then refuses.
        return template.render(list(map(_merge_reasoning, messages)), tools)


def _merge_reasoning(message: Message) -> Message:
    """Move the reasoning of a message that has both calls and text into its text."""
    if not (message.get("tool_calls") and message["content"] and (reasoning := get_reasoning(message))):
        return message
    others = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
    return others | {"content": f"{reasoning}\n{message['content']}"}


def build_choice(
    template: ChatTemplate,
    parser: TurnParser,
    request: ChatRequest,
    generation_token_ids: Sequence[int],
    log_probs: Sequence[float],
    finish_reason: str,
    stop_ids: Collection[int],
    assign_number: Callable[[], int],
) -> Choice:
    """Read a sampled turn into a choice. `assign_number` gives a number for the id of each call.

    The message has `tool_calls` only if every call in the turn is valid and names one of the request's tools.
    Otherwise the calls stay in its text.
    """
    token_ids = list(generation_token_ids)
    text_ids = token_ids[:-1] if token_ids and token_ids[-1] in stop_ids else token_ids
    match = find_stop_string(template.decode(text_ids, special=True), request.stop) if request.stop else None
    is_cut_short = finish_reason == "length" and not match
    if request.constraint:  # All of it is the answer, even what looks like a call or like reasoning.
        text = template.decode(text_ids)
        turn = ParsedTurn(text=text, content=text, calls=[])
    else:
        turn = parser.parse(text_ids, is_cut_short=is_cut_short)
    if match:
        turn = _cut_before(turn, match.stop)

    all_arguments = _type_arguments(turn, request.tools)
    if not request.parallel_tool_calls:
        all_arguments = all_arguments[:1]
    calls = [
        build_call(parser.assign_id(call, assign_number()), call.name, arguments)
        for call, arguments in zip(turn.calls, all_arguments, strict=False)
    ]
    ending: Literal["stop", "tool_calls"] = "tool_calls" if calls else "stop"
    return Choice(
        message=build_assistant_message(turn.content if calls else turn.text, turn.reasoning, calls),
        finish_reason="length" if is_cut_short else ending,
        stop_string=match.stop if match else None,
        num_bad_calls=0 if calls else len(turn.calls),
        token_ids=token_ids,
        logprobs=_build_logprobs(template, token_ids, log_probs) if request.logprobs else None,
    )


def _cut_before(turn: ParsedTurn, stop: str) -> ParsedTurn:
    """Remove a stop string from the end of a turn, with whatever follows it in the last token."""
    content = turn.content
    # The text beside calls has been stripped, and with it perhaps the whitespace at the ends of the stop string.
    if (visible := stop.strip()) and visible in content:
        content = content.rpartition(visible)[0].rstrip()
    return replace(
        turn, text=turn.text.partition(stop)[0], content=content, reasoning=turn.reasoning.partition(stop)[0]
    )


def _type_arguments(turn: ParsedTurn, tools: ToolSchemas) -> list[dict[str, Any]]:
    """Return each call's arguments as a client will read them, or none at all if any call is not valid."""
    schemas = {tool["function"]["name"]: tool for tool in tools}
    if any(call.error or call.name not in schemas for call in turn.calls):
        return []
    all_arguments = [call.coerce_arguments(schemas[call.name]) for call in turn.calls]
    try:  # A client could not send NaN or half of a surrogate pair back.
        return json.loads(json.dumps(all_arguments, ensure_ascii=False, allow_nan=False).encode())
    except (ValueError, TypeError):
        return []


def _build_logprobs(template: ChatTemplate, token_ids: list[int], log_probs: Sequence[float]) -> list[dict[str, Any]]:
    entries = []
    for token_id, log_prob in zip(token_ids, log_probs, strict=True):
        token = template.decode([token_id], special=True)
        token_bytes = list(get_token_bytes(template.tokenizer, token_id, token))
        finite = log_prob if math.isfinite(log_prob) else _LOWEST_LOG_PROB
        entries.append({"token": token, "logprob": finite, "bytes": token_bytes, "top_logprobs": []})
    return entries
