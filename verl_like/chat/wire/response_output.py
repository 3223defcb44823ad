"""Replies of OpenAI's responses API: the `response` object, and its stream of events."""

import time
from collections.abc import Iterator

from verl_like.chat.wire.events import format_named_events
from verl_like.chat.wire.fields import Json
from verl_like.chat.wire.history import format_arguments
from verl_like.chat.wire.responses import ResponseBody, build_item_id
from verl_like.chat.wire.types import ChatReply, Choice


def encode_reply(reply: ChatReply, body: ResponseBody) -> Json:
    """Build the `response` object, which repeats the request's settings."""
    [choice] = reply.choices
    is_cut_short = choice.finish_reason == "length"
    status = "incomplete" if is_cut_short else "completed"
    return {
        "id": reply.id,
        "object": "response",
        "created_at": int(time.time()),
        "model": reply.model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
        "output": _build_output(choice, reply.id, status),
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": len(choice.token_ids),
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + len(choice.token_ids),
        },
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "max_output_tokens": body.max_output_tokens,
        "parallel_tool_calls": body.parallel_tool_calls,
        "tool_choice": body.tool_choice,
        "tools": body.tools,
        "text": {"format": body.text.get("format") or {"type": "text"}},
    }


def _build_output(choice: Choice, response_id: str, status: str) -> list[Json]:
    """Build a turn's items: any reasoning, a message unless the turn has only calls, and the calls."""
    items: list[Json] = []

    def add(id_prefix: str, kind: str, **fields: object) -> None:
        items.append({"id": build_item_id(id_prefix, response_id, len(items)), "type": kind, **fields})

    text, calls = choice.message["content"], choice.message.get("tool_calls", ())
    if reasoning := choice.message.get("reasoning_content"):
        add("rs", "reasoning", summary=[], content=[{"type": "reasoning_text", "text": reasoning}], status="completed")
    if text or not calls:
        part = {"type": "output_text", "text": text, "annotations": [], "logprobs": choice.logprobs or []}
        add("msg", "message", role="assistant", content=[part], status=status)
    for call in calls:
        name, arguments = call["function"]["name"], format_arguments(call)
        add("fc", "function_call", call_id=call["id"], name=name, arguments=arguments, status="completed")
    return items


def format_stream(response: Json) -> str:
    """Format a response as a stream, with one delta for each item."""
    events = _iter_events(response)
    return format_named_events(event | {"sequence_number": number} for number, event in enumerate(events))


def _iter_events(response: Json) -> Iterator[Json]:
    begun: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield {"type": "response.created", "response": begun}
    yield {"type": "response.in_progress", "response": begun}
    for index, item in enumerate(response["output"]):
        place = {"item_id": item["id"], "output_index": index}
        is_call = item["type"] == "function_call"
        unfilled: Json = {"arguments": ""} if is_call else {"content": []}
        empty = item | unfilled | {"status": "in_progress"}
        yield {"type": "response.output_item.added", "output_index": index, "item": empty}
        if is_call:
            yield {"type": "response.function_call_arguments.delta", **place, "delta": item["arguments"]}
            done = {"name": item["name"], "arguments": item["arguments"]}
            yield {"type": "response.function_call_arguments.done", **place, **done}
        else:
            yield from _iter_part_events(item["content"][0], place | {"content_index": 0})
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{response['status']}", "response": response}


def _iter_part_events(part: Json, place: Json) -> Iterator[Json]:
    """Yield the events of an `output_text` or a `reasoning_text`."""
    logprobs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
    empty: Json = part | {"text": ""} | ({"logprobs": []} if logprobs else {})
    yield {"type": "response.content_part.added", **place, "part": empty}
    yield {"type": f"response.{part['type']}.delta", **place, "delta": part["text"], **logprobs}
    yield {"type": f"response.{part['type']}.done", **place, "text": part["text"], **logprobs}
    yield {"type": "response.content_part.done", **place, "part": part}
