"""The grammar backend that masks constrained requests in SGLang's schedulers. Only SGLang's environment imports it.

SGLang's own backends cannot resume a partial rollout, end only at the model's EOS tokens, and need the tokenizer from
the start, which every unconstrained run would then load.
"""

import json
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.constrained.base_grammar_backend import BaseGrammarBackend, BaseGrammarObject
from torch import Tensor

from verl_like.chat.constraints import Constraint
from verl_like.rollout.grammar.matcher import GrammarCompiler, GrammarMatcher, apply_masks, count_mask_words


def encode_grammar(constraint: Constraint, stop_ids: frozenset[int], resumed_ids: Sequence[int]) -> str:
    """Return the text that carries a request's constraint to the backend, as the request's `regex`."""
    return json.dumps([constraint.kind, constraint.text, sorted(stop_ids), list(resumed_ids)])


class GrammarBackend(BaseGrammarBackend):
    """Starts a grammar for each text from `encode_grammar`."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        super().__init__(cache_limit_bytes=16 * self.NOMINAL_GRAMMAR_BYTES)
        self._compiler = compiler

    def dispatch_regex(self, key_string: str) -> BaseGrammarObject:
        kind, text, stop_ids, resumed_ids = json.loads(key_string)
        return _Grammar(self._compiler.start(Constraint(kind, text), stop_ids, resumed_ids))


class _Grammar(BaseGrammarObject):
    """A matcher behind SGLang's interface. It never terminates: the request ends at its stop token."""

    def __init__(self, start: GrammarMatcher) -> None:
        super().__init__()
        self._start = start
        self._token_ids: list[int] = []
        self._matcher: GrammarMatcher | None = None  # After a rollback, the next mask reads the response anew.

    def copy(self) -> "_Grammar":
        return _Grammar(self._start)

    def accept_token(self, token: int) -> None:
        self._token_ids.append(int(token))
        if self._matcher:
            self._matcher.advance(self._token_ids[-1:])

    def rollback(self, k: int) -> None:
        del self._token_ids[len(self._token_ids) - k :]
        self._matcher = None

    def allocate_vocab_mask(self, vocab_size: int, batch_size: int, device: Any) -> Tensor:
        return torch.full((batch_size, count_mask_words(vocab_size)), -1, dtype=torch.int32, device="cpu")

    def fill_vocab_mask(self, vocab_mask: Tensor, idx: int) -> None:
        if not self._matcher:
            self._matcher = self._start.copy()
            self._matcher.advance(self._token_ids)
        vocab_mask[idx] = torch.from_numpy(self._matcher.compute_mask())

    @staticmethod
    def move_vocab_mask(vocab_mask: Tensor, device: Any) -> Tensor:
        return vocab_mask.to(device, non_blocking=True)

    @staticmethod
    def apply_vocab_mask(logits: Tensor, vocab_mask: Tensor) -> None:
        apply_masks(logits, vocab_mask)
