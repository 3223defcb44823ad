"""Each prompt's answers in the last epoch, for an engine to draft from."""

import base64
import json
import zlib
from collections.abc import Sequence

Answers = tuple[tuple[int, ...], ...]

_MOST_TOKENS = 2**21


class Hints:
    """It is saved, since drafts change what is batched together. When full it takes no further prompts."""

    def __init__(self) -> None:
        self._answers: dict[int, Answers] = {}
        self._tokens = 0

    def of(self, row: int) -> Answers:
        return self._answers.get(row, ())

    def remember(self, row: int, answers: Sequence[Sequence[int]]) -> None:
        distinct = tuple(dict.fromkeys(map(tuple, answers)))
        if (tokens := self._tokens + sum(map(len, distinct)) - sum(map(len, self.of(row)))) <= _MOST_TOKENS:
            self._answers[row], self._tokens = distinct, tokens

    def state_dict(self) -> str:
        return base64.b64encode(zlib.compress(json.dumps(self._answers).encode(), 1)).decode()

    def load_state_dict(self, state: str) -> None:
        for row, answers in json.loads(zlib.decompress(base64.b64decode(state))).items():
            self.remember(int(row), answers)
