"""Follows a response through its grammar, and masks the tokens that cannot come next."""

import copy
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits
from torch import Tensor

from verl_like.chat.constraints import Constraint
from verl_like.rollout.grammar.vocabulary import Vocabulary
from verl_like.rollout.requests import SamplingParams

_MAX_CACHED_GRAMMARS = 16
_DEAD_END = "none of the model's tokens continues the response. Check that its tokenizer can write that text."


class GrammarMatcher:
    """One response's place in its grammar. A stop token may come where the text is complete, and nowhere else.

    Only `check` raises. A matcher that has failed allows just the stop tokens, so that its request ends by itself.
    It cannot go back: after a rollback, llguidance 1.7 may return a mask that it cached for the tokens taken back.
    """

    def __init__(
        self, constraint: Constraint, matcher: LLMatcher, vocabulary: Vocabulary, stop_ids: Iterable[int]
    ) -> None:
        self._constraint, self._matcher, self._vocabulary = constraint, matcher, vocabulary
        self._stop_ids = frozenset(token for token in stop_ids if 0 <= token < vocabulary.size)
        self._ending: Literal["stopped", "refused"] | None = None

    def copy(self) -> "GrammarMatcher":
        """Return a matcher at the same place, which goes on by itself."""
        twin = copy.copy(self)
        vars(twin).update(_matcher=self._matcher.deep_copy())
        return twin

    def advance(self, token_ids: Iterable[int]) -> None:
        """Add tokens to the response. Those after its end are ignored."""
        for token in token_ids:
            if self._ending:
                return
            if token in self._stop_ids:
                self._ending = "stopped" if self._matcher.is_accepting() else "refused"
            elif not (0 <= token < self._vocabulary.size and self._matcher.try_consume_tokens([token])):
                self._ending = "refused"

    def compute_mask(self) -> np.ndarray:
        """Return the tokens that may come next, as a bit for each in `[ceil(vocab_size / 32)]` int32."""
        size = self._vocabulary.size
        bits, may_stop = bytearray(4 * count_mask_words(size + 1)), True
        if not self._ending:
            bits[:] = self._matcher.compute_bitmask()[: len(bits)]
            may_stop = bool(bits[size // 8] >> size % 8 & 1)  # llguidance's EOS, which also follows an error.
        for token in (size, *self._stop_ids):
            bits[token // 8] &= ~(1 << token % 8)
        mask = np.frombuffer(bits, np.int32)[: count_mask_words(size)]
        if may_stop or not mask.any():  # With no token left, the softmax would be NaN.
            for token in self._stop_ids:
                bits[token // 8] |= 1 << token % 8
        return mask

    def compute_masks(self, draft: Sequence[int]) -> list[np.ndarray]:
        """Return the mask of the next token, and those after each token of a draft. The matcher stays where it is."""
        masks = [self.compute_mask()]
        ahead = self.copy() if draft else self
        for token in draft:
            ahead.advance([token])
            masks.append(ahead.compute_mask())
        return masks

    def check(self) -> None:
        """Raise ConstraintError unless the response so far fits the constraint, or begins a text that does."""
        if not self._stop_ids:
            raise self._constraint.build_error("the request has no stop token to end its response with.")
        if self._ending == "stopped":
            return
        if self._ending:
            self._matcher.compute_bitmask()  # If another matcher has sampled the response, this meets its error.
        if self._ending or self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n<state>")[0]
            raise self._constraint.build_error(reason if reason and "NoExtension" not in reason else _DEAD_END)


class GrammarCompiler:
    """Starts the matchers of one model's requests. The first loads the tokenizer, and recent grammars stay compiled."""

    def __init__(self, load_tokenizer: Callable[[], Any], vocab_size: int) -> None:
        self._load_tokenizer, self._vocab_size = load_tokenizer, vocab_size
        self._compile = lru_cache(_MAX_CACHED_GRAMMARS)(self._compile_anew)
        self._lock = threading.Lock()  # SGLang starts each request's matcher on a thread.

    def start(self, constraint: Constraint, stop_ids: Iterable[int], resumed_ids: Iterable[int]) -> GrammarMatcher:
        """Return the matcher of a response. `resumed_ids` are the tokens that a partial rollout has sampled already."""
        with self._lock:
            matcher = GrammarMatcher(constraint, self._compile(constraint).deep_copy(), self._vocabulary, stop_ids)
        matcher.advance(resumed_ids)
        return matcher

    def start_request(self, prompt_ids: Sequence[int], params: SamplingParams) -> GrammarMatcher | None:
        """Return a request's matcher, or None if it has no constraint. Raises ConstraintError if it cannot start."""
        if not params.constraint:
            return None
        matcher = self.start(params.constraint, params.stop_ids, params.get_resumed_ids(prompt_ids))
        matcher.check()
        return matcher

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._load_tokenizer(), self._vocab_size)

    def _compile_anew(self, constraint: Constraint) -> LLMatcher:
        vocabulary = self._vocabulary
        grammar = constraint.build_grammar(vocabulary.drops_first_space)
        return LLMatcher(vocabulary.ll_tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def count_mask_words(vocab_size: int) -> int:
    """Count the int32 of one mask."""
    return -(-vocab_size // 32)


def apply_masks(logits: Tensor, masks: Tensor) -> None:
    """Set to -inf, in place, the `[num_rows, vocab_size]` logits whose bits in `[num_rows, num_words]` masks are 0."""
    bit_values = (1 << torch.arange(8, device=logits.device)).to(torch.uint8)
    is_refused = (masks.view(torch.uint8)[:, :, None] & bit_values).flatten(1) == 0
    logits.masked_fill_(is_refused[:, : logits.shape[1]], -torch.inf)


def mask_rows(logits: Tensor, masks_by_row: dict[int, np.ndarray]) -> None:
    """Apply masks to some rows of `[num_rows, vocab_size]` logits, in place."""
    masks = np.full((len(logits), count_mask_words(logits.shape[1])), -1, np.int32)
    for row, mask in masks_by_row.items():
        masks[row] = mask
    apply_masks(logits, torch.from_numpy(masks).to(logits.device, non_blocking=True))
