"""Each prompt's responses from the last epoch, from which speculative decoding drafts tokens."""

import base64
import json
import zlib
from collections.abc import Sequence

Responses = tuple[tuple[int, ...], ...]

_MAX_TOKENS = 2**21


class DraftHints:
    """A bounded cache of token ids by training row. When it is full, it takes no further rows.

    It is checkpointed because drafts change what is batched together, and so the rounding.
    """

    def __init__(self) -> None:
        self._responses: dict[int, Responses] = {}
        self._num_tokens = 0

    def get(self, row: int) -> Responses:
        """The distinct responses that a row last had, if any."""
        return self._responses.get(row, ())

    def put(self, row: int, responses: Sequence[Sequence[int]]) -> None:
        """Replace a row's responses, if the new ones fit."""
        distinct = tuple(dict.fromkeys(map(tuple, responses)))
        num_tokens = self._num_tokens + sum(map(len, distinct)) - sum(map(len, self.get(row)))
        if num_tokens <= _MAX_TOKENS:
            self._responses[row], self._num_tokens = distinct, num_tokens

    def state_dict(self) -> str:
        """The cache as compressed JSON in base64."""
        return base64.b64encode(zlib.compress(json.dumps(self._responses).encode(), 1)).decode()

    def load_state_dict(self, state: str) -> None:
        """Restore a `state_dict`."""
        for row, responses in json.loads(zlib.decompress(base64.b64decode(state))).items():
            self.put(int(row), responses)
