"""Server-sent events. A reply is complete before its stream begins, so the stream is sent in one piece."""

import json
from collections.abc import Iterable

from verl_like.chat.wire.fields import Json


def format_chunks(chunks: Iterable[Json]) -> str:
    """Format the stream of a completion or a chat completion."""
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


def format_named_events(events: Iterable[Json]) -> str:
    """Format the stream of OpenAI's responses or Anthropic's messages, where each event is named by its `type`."""
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
