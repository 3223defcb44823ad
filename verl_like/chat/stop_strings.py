"""Stop strings: finding one in a text, and finding the token that completes one while a response is sampled."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

_PARTIAL_CHARACTER = "\ufffd"  # What a tokenizer decodes the first bytes of a character to.
_MAX_BYTES_PER_CHARACTER = 4


class StopMatch(NamedTuple):
    """A stop string in a text."""

    start: int
    stop: str


def find_stop_string(text: str, stops: Iterable[str]) -> StopMatch | None:
    """Return the stop string that starts first in a text, or None if it has none. An empty one never matches."""
    return min((StopMatch(text.index(stop), stop) for stop in stops if stop and stop in text), default=None)


class Detokenizer:
    """Decodes the pieces of a response, special tokens included. A token's own text is decoded only once."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # SentencePiece drops the space that starts a text, so later pieces are decoded behind these tokens.
        self._lead_ids = list(tokenizer.encode("a", add_special_tokens=False))
        self._lead_length = len(self.decode_start(self._lead_ids))
        self._text_by_token: dict[int, str] = {}

    def decode_start(self, token_ids: list[int]) -> str:
        """Return the text of the tokens that start a response."""
        return self._tokenizer.decode(token_ids, skip_special_tokens=False)

    def decode_continuation(self, token_ids: list[int]) -> str:
        """Return the text that these tokens add to a response that ends with a whole character."""
        if len(token_ids) == 1 and token_ids[0] in self._text_by_token:
            return self._text_by_token[token_ids[0]]
        text = self.decode_start(self._lead_ids + token_ids)[self._lead_length :]
        if len(token_ids) == 1:
            self._text_by_token[token_ids[0]] = text
        return text


class StopStringMatcher:
    """Reads one response as it grows, until its text has a stop string. Each token is read once.

    `resumed_ids` are the tokens that a partial rollout has sampled already. A stop string may begin in them.
    """

    def __init__(self, detokenizer: Detokenizer, stops: Iterable[str], resumed_ids: Sequence[int] = ()) -> None:
        self.stop_length: int | None = None  # The number of tokens up to the one that completes a stop string.
        self._detokenizer = detokenizer
        self._stops = [stop for stop in stops if stop]
        self._longest = max(map(len, self._stops), default=0)
        self._decode = detokenizer.decode_start
        self._tail = ""  # As much of the text before `_pending_ids` as a stop string can reach back into.
        self._pending_ids: list[int] = []  # The last tokens, while they end inside a character.
        self._num_read = 0
        for token_id in resumed_ids:
            self._read(token_id)

    def update(self, token_ids: Sequence[int]) -> int | None:
        """Read what is new in the response so far, which leaves out `resumed_ids`, and return `stop_length`."""
        while self.stop_length is None and self._num_read < len(token_ids):
            self._num_read += 1
            if self._read(token_ids[self._num_read - 1]):
                self.stop_length = self._num_read
        return self.stop_length

    def _read(self, token_id: int) -> bool:
        """Add a token to the text, and return whether that then has a stop string."""
        self._pending_ids.append(token_id)
        if len(self._pending_ids) > _MAX_BYTES_PER_CHARACTER * (self._longest + 1):
            # No stop string reaches this far back. Without the limit, a run of broken characters takes quadratic time.
            self._tail, self._pending_ids = "", self._pending_ids[1:]
        text = self._tail + self._decode(self._pending_ids)
        if not text.endswith(_PARTIAL_CHARACTER):
            self._tail, self._pending_ids = text[max(len(text) - self._longest, 0) :], []
            self._decode = self._detokenizer.decode_continuation
        return any(stop in text for stop in self._stops)
