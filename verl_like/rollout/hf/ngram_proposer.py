"""N-gram speculative decoding (prompt lookup): draft the tokens that followed a sequence's last n-gram before.

The n-gram is looked up in the prompt, in the request's hints, and in the responses of the prompt's whole group.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from verl_like.rollout.hf.prefix_tree import TokenIds
from verl_like.rollout.hf.request import Request

_MIN_NGRAM = 3
_MAX_NGRAM = 12
_MAX_OCCURRENCES = 8  # The index keeps this many of each n-gram, the latest.
_PRIOR_MISSES = 2  # Each acceptance rate starts as if this many guesses had been wrong.
_DECAY_AT_GUESSES = 256  # An acceptance rate's counts are halved when they reach this, so that old guesses fade.


@dataclass
class _Match:
    """Where the end of one request's sequence has occurred before."""

    context: list[int]  # The end of the prompt, and the response so far.
    source: Sequence[int] = ()  # The sequence in which it occurred, or nothing if there is no match.
    position: int = 0  # The index in `source` of the token that is expected next.
    length: int = 0


@dataclass
class _AcceptanceRate:
    """How often the matches of one length have predicted the next token."""

    hits: float = 0.0
    guesses: float = _PRIOR_MISSES

    def update(self, is_hit: bool) -> None:
        if self.guesses >= _DECAY_AT_GUESSES:
            self.hits *= 0.5
            self.guesses *= 0.5
        self.guesses += 1
        if is_hit:
            self.hits += 1


class _NgramIndex:
    """The latest occurrences of each n-gram in a prompt, and in the sequences that follow it."""

    def __init__(self, prompt: TokenIds) -> None:
        # The prompt's n-grams are sorted by NumPy: an episode's every turn has the whole conversation as its prompt.
        self._prompt = prompt
        ids, num_ngrams = np.array(prompt), max(len(prompt) - _MIN_NGRAM, 0)
        hashes = _hash_ngram([ids[offset : offset + num_ngrams] for offset in range(_MIN_NGRAM)])
        order = hashes.argsort(kind="stable")
        self._prompt_hashes: list[int] = hashes[order].tolist()
        self._prompt_positions: list[int] = (order + _MIN_NGRAM).tolist()
        self._occurrences: defaultdict[tuple[int, ...], deque[tuple[Sequence[int], int]]]
        self._occurrences = defaultdict(lambda: deque(maxlen=_MAX_OCCURRENCES))
        self.ref_count = 0

    def add(self, source: Sequence[int], positions: Iterable[int]) -> None:
        """Index each of these positions of `source` by the n-gram before it."""
        for position in positions:
            if position >= _MIN_NGRAM:
                self._occurrences[tuple(source[position - _MIN_NGRAM : position])].append((source, position))

    def find_match(self, context: list[int]) -> _Match:
        """Find the longest earlier occurrence of the end of `context`, and of those the latest."""
        best = _Match(context)
        for source, position in self._find_occurrences(tuple(context[-_MIN_NGRAM:])):
            length = _MIN_NGRAM
            max_length = min(_MAX_NGRAM, position, len(context))
            while length < max_length and source[position - length - 1] == context[-length - 1]:
                length += 1
            if length >= best.length:
                best.source, best.position, best.length = source, position, length
        return best

    def _find_occurrences(self, ngram: TokenIds) -> list[tuple[Sequence[int], int]]:
        """List the latest sequences and positions that follow an n-gram, in the order in which they came."""
        ngram_hash = _hash_ngram(ngram)
        stop = bisect_right(self._prompt_hashes, ngram_hash)
        start = bisect_left(self._prompt_hashes, ngram_hash, max(stop - _MAX_OCCURRENCES, 0), stop)
        in_prompt: list[tuple[Sequence[int], int]] = [
            (self._prompt, position)
            for position in self._prompt_positions[start:stop]
            if self._prompt[position - _MIN_NGRAM : position] == ngram
        ]
        return [*in_prompt, *self._occurrences.get(ngram, ())][-_MAX_OCCURRENCES:]


def _hash_ngram(ngram: Iterable[Any]) -> Any:
    """Hash an n-gram of token ids, or of arrays of them, to below 2**60. It takes the low 20 bits of each id."""
    result = 0
    for token in ngram:
        result = (result << 20) | (token & (2**20 - 1))
    return result


class NgramProposer:
    """Proposes draft tokens by n-gram lookup, for as long as they are likely to be accepted.

    Every match's guess is checked against the token that is sampled, whether or not it was drafted. So the proposer
    learns the acceptance rate of each match length by counting alone, with no extra forward pass.
    """

    def __init__(self, max_draft_tokens: int) -> None:
        self._max_draft_tokens = max_draft_tokens
        self._index_by_prompt: dict[TokenIds, _NgramIndex] = {}
        self._lookups: dict[Request, tuple[_NgramIndex, _Match]] = {}
        self._rate_by_match_length = [_AcceptanceRate() for _ in range(_MAX_NGRAM + 1)]

    def add_request(self, request: Request) -> None:
        """Start to track a request. The first request of a prompt indexes the prompt and its hints."""
        prompt_tail = list(request.prompt[-_MAX_NGRAM:])
        index = self._index_by_prompt.get(request.prompt)
        if index is None:
            index = self._index_by_prompt[request.prompt] = _NgramIndex(request.prompt)
            for hint in request.params.hints:
                index.add([*prompt_tail, *hint], range(len(prompt_tail), len(prompt_tail) + len(hint)))
        index.ref_count += 1
        self._lookups[request] = index, index.find_match(prompt_tail + request.token_ids)

    def remove_request(self, request: Request) -> None:
        """Stop tracking a request. A prompt's index goes with its last request."""
        index, _ = self._lookups.pop(request)
        index.ref_count -= 1
        if index.ref_count == 0:
            del self._index_by_prompt[request.prompt]

    def observe(self, request: Request, token: int) -> None:
        """Record a request's next token: update the acceptance rate, index the token, and move or renew the match."""
        index, match = self._lookups[request]
        is_hit = False
        if match.position < len(match.source):
            is_hit = match.source[match.position] == token
            self._rate_by_match_length[match.length].update(is_hit)
        match.context.append(token)
        index.add(match.context, [len(match.context) - 1])
        if is_hit and match.position + 1 < len(match.source):
            match.position += 1
            match.length = min(match.length + 1, _MAX_NGRAM)
        else:
            self._lookups[request] = index, index.find_match(match.context)

    def propose(self, request: Request, min_acceptance: float) -> list[int]:
        """Return the draft tokens that have at least this probability of being reached and accepted."""
        _, match = self._lookups[request]
        max_tokens = min(self._max_draft_tokens, request.params.max_tokens - len(request.token_ids) - 1)
        candidates = match.source[match.position : match.position + max_tokens]
        draft: list[int] = []
        probability = 1.0
        for match_length, token in enumerate(candidates, match.length):
            rate = self._rate_by_match_length[min(match_length, _MAX_NGRAM)]
            probability *= rate.hits / rate.guesses
            is_image_token = token < 0
            if probability < min_acceptance or is_image_token or token in request.params.stop_ids:
                break
            draft.append(token)
        return draft


def verify_draft(draft: Sequence[int], sampled: Sequence[int]) -> list[int]:
    """Return the sampled tokens up to and including the first that differs from the draft.

    `sampled` has one token from the model's own distribution after each prefix of the draft, the empty one first. So a
    draft decides how many tokens a step yields, and never which: they are the tokens that plain decoding would sample
    from the same random numbers.
    """
    num_accepted = next((index for index, token in enumerate(draft) if token != sampled[index]), len(draft))
    return list(sampled[: num_accepted + 1])
