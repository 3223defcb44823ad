"""The conversations that OpenAI's responses API keeps on the server, for `previous_response_id`."""

import json
from typing import NamedTuple

from verl_like.chat.wire.fields import Json
from verl_like.errors import RequestError
from verl_like.prefix import common_prefix_length


class _Entry(NamedTuple):
    items: list[Json]
    num_bytes: int


class ResponseStore:
    """By a response's id, the items of its whole conversation: those of its input, and then those of its output.

    With `max_bytes`, the oldest conversations are dropped once all of them together are longer than that as JSON.
    """

    def __init__(self, max_bytes: int | None = None) -> None:
        self._max_bytes = max_bytes
        self._entries: dict[str, _Entry] = {}
        self._num_bytes = 0

    def add(self, response_id: str, items: list[Json]) -> None:
        """Keep a conversation, whose items must not change afterwards."""
        # An agent sends its history with each request. Sharing it keeps an episode's memory linear in its length.
        latest = next(reversed(self._entries.values())).items if self._entries else []
        num_shared = common_prefix_length(latest, items)
        num_bytes = 0 if self._max_bytes is None else len(json.dumps(items))
        self._entries[response_id] = _Entry(latest[:num_shared] + items[num_shared:], num_bytes)
        self._num_bytes += num_bytes
        while self._max_bytes is not None and self._num_bytes > self._max_bytes and len(self._entries) > 1:
            self._num_bytes -= self._entries.pop(next(iter(self._entries))).num_bytes

    def get(self, response_id: str) -> list[Json]:
        """Return a response's conversation."""
        if response_id not in self._entries:
            raise RequestError(
                f"Previous response with id {response_id!r:.100} not found. It was not stored here, or has been "
                "dropped. Send the whole conversation as input.",
                code="previous_response_not_found",
            )
        return self._entries[response_id].items
