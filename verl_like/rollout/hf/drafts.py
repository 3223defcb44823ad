"""Guessing a sequence's next tokens from where its last few occurred before: in its prompt, its hints or its group."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from verl_like.rollout.hf.decoders import Request

_GRAM, _LONGEST_MATCH, _PLACES_KEPT = 3, 12, 8
_DOUBT, _MEMORY = 2, 256  # Wrong guesses that a count starts with, and the count at which it is halved.


@dataclass
class _Cursor:
    text: list[int]  # The end of the prompt, and the answer so far.
    source: Sequence[int] = ()
    place: int = 0  # Of the source's token that is expected next.
    matched: int = 0


class _Index:
    def __init__(self) -> None:
        self.places = defaultdict[tuple[int, ...], deque[tuple[Sequence[int], int]]](lambda: deque(maxlen=_PLACES_KEPT))
        self.users = 0

    def add(self, source: Sequence[int], places: Iterable[int]) -> None:
        for place in places:
            if place >= _GRAM:
                self.places[tuple(source[place - _GRAM : place])].append((source, place))

    def point(self, cursor: _Cursor) -> None:
        """At the longest match, and of those the latest."""
        text, cursor.source, cursor.matched = cursor.text, (), 0
        for source, place in self.places.get(tuple(text[-_GRAM:]), ()):
            matched, most = _GRAM, min(_LONGEST_MATCH, place, len(text))
            while matched < most and source[place - matched - 1] == text[-matched - 1]:
                matched += 1
            if matched >= cursor.matched:
                cursor.source, cursor.place, cursor.matched = source, place, matched


class Drafter:
    """Every guess is checked against the token that is drawn, drafted or not. So it knows, at no cost and by count
    alone, how often a match of each length goes on, and drafts only while that pays.
    """

    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self._indexes: dict[tuple[int, ...], _Index] = {}
        self._cursors: dict[Request, tuple[_Index, _Cursor]] = {}
        self._tally = [[0.0, _DOUBT] for _ in range(_LONGEST_MATCH + 1)]  # Right guesses, and all.

    def join(self, request: Request) -> None:
        tail = list(request.prompt[-_LONGEST_MATCH:])
        if (index := self._indexes.get(request.prompt)) is None:
            index = self._indexes[request.prompt] = _Index()
            index.add(request.prompt, range(len(request.prompt)))
            for hint in request.params.hints:
                index.add([*tail, *hint], range(len(tail), len(tail) + len(hint)))
        index.users += 1
        index.point(cursor := _Cursor(tail + request.token_ids))
        self._cursors[request] = index, cursor

    def leave(self, requests: Iterable[Request]) -> None:
        for request in requests:
            index, _ = self._cursors.pop(request)
            index.users -= 1
            if not index.users:
                del self._indexes[request.prompt]

    def saw(self, request: Request, token: int) -> None:
        index, cursor = self._cursors[request]
        is_right = False
        if cursor.place < len(cursor.source):
            is_right, tally = cursor.source[cursor.place] == token, self._tally[cursor.matched]
            fading = 0.5 if tally[1] >= _MEMORY else 1
            tally[:] = tally[0] * fading + is_right, tally[1] * fading + 1
        cursor.text.append(token)
        index.add(cursor.text, [len(cursor.text) - 1])
        if is_right and cursor.place + 1 < len(cursor.source):
            cursor.place, cursor.matched = cursor.place + 1, min(cursor.matched + 1, _LONGEST_MATCH)
        else:
            index.point(cursor)

    def draft(self, request: Request, least_chance: float) -> list[int]:
        """The tokens that have at least this chance of being reached and accepted."""
        cursor, chance, drafted = self._cursors[request][1], 1.0, list[int]()
        room = min(self._most_tokens, request.params.max_tokens - len(request.token_ids) - 1)
        for matched, token in enumerate(cursor.source[cursor.place : cursor.place + room], cursor.matched):
            right, all_ = self._tally[min(matched, _LONGEST_MATCH)]
            chance *= right / all_
            if chance < least_chance or token < 0 or token in request.params.stop_ids:  # An image's, or the last.
                break
            drafted.append(token)
        return drafted


def verified(draft: Sequence[int], drawn: Sequence[int]) -> list[int]:
    """`drawn` holds a token from the model's own distribution after each beginning of the draft, the empty one first.

    They count up to the first that departs from the draft. So a draft decides how many tokens a pass gives, and never
    which: they are those that decoding one at a time would draw from the same random numbers.
    """
    agreed = next((at for at, token in enumerate(draft) if token != drawn[at]), len(draft))
    return list(drawn[: agreed + 1])
