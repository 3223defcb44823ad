"""The state of one request inside the built-in engine."""

import asyncio
import random
from dataclasses import dataclass, field

from verl_like.batch.routed_experts import RoutedExperts
from verl_like.chat.stop_strings import StopStringMatcher
from verl_like.rollout.grammar.matcher import GrammarMatcher
from verl_like.rollout.hf.prefix_tree import TokenIds
from verl_like.rollout.requests import FinishReason, Generation, SamplingParams


@dataclass(eq=False, kw_only=True)
class Request:
    """A prompt, the response sampled so far, and the future that the caller awaits. It is hashed by identity."""

    prompt: TokenIds
    params: SamplingParams
    result: asyncio.Future[Generation]
    weight_version: int  # It never changes, since new weights abort every request.
    stop_matcher: StopStringMatcher | None = None
    grammar_matcher: GrammarMatcher | None = None
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    num_prefilled_tokens: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    routed_experts: RoutedExperts = ()  # Those that `RoutingLog` has collected so far.

    def __post_init__(self) -> None:
        self._rng = random.Random(self.params.seed)
        self._uniforms: list[float] = []

    @property
    def length(self) -> int:
        """The tokens of the prompt and of the response so far."""
        return len(self.prompt) + len(self.token_ids)

    @property
    def all_token_ids(self) -> TokenIds:
        """The prompt and the response so far."""
        return self.prompt + tuple(self.token_ids)

    @property
    def max_length(self) -> int:
        """The length that the request has when it reaches `max_tokens`."""
        return len(self.prompt) + self.params.max_tokens

    @property
    def is_finished(self) -> bool:
        """Whether the request has its result, or its caller has cancelled it."""
        return self.result.done()

    def draw_uniforms(self, count: int) -> list[float]:
        """Return the uniform random numbers for the next `count` tokens.

        Each position of the response has its own number, whether or not a draft reaches that position early.
        """
        start = len(self.token_ids)
        while len(self._uniforms) < start + count:
            self._uniforms.append(self._rng.random())
        return self._uniforms[start : start + count]

    def append_tokens(self, token_ids: list[int], log_probs: list[float], num_draft_tokens: int) -> None:
        """Append one step's tokens, which are the accepted draft tokens and one more, and finish if that is due.

        Only a stop string can end the response before the last of them: a draft holds no stop id, and leaves room for
        one more token.
        """
        num_earlier_tokens = len(self.token_ids)
        self.token_ids += token_ids
        self.log_probs += log_probs
        if stop_length := self.stop_matcher and self.stop_matcher.update(self.token_ids):
            del self.token_ids[stop_length:], self.log_probs[stop_length:]
        if self.grammar_matcher:
            self.grammar_matcher.advance(self.token_ids[num_earlier_tokens:])
        self.num_draft_tokens += num_draft_tokens
        self.num_accepted_tokens += len(self.token_ids) - num_earlier_tokens - 1
        if stop_length or token_ids[-1] in self.params.stop_ids:
            self.finish("stop")
        elif len(self.token_ids) >= self.params.max_tokens:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        """Give the caller the response so far, unless the caller has cancelled the request."""
        if not self.is_finished:
            generation = Generation(
                token_ids=self.token_ids,
                log_probs=self.log_probs,
                finish_reason=reason,
                version=self.weight_version,
                drafted=self.num_draft_tokens,
                accepted=self.num_accepted_tokens,
                prefilled=self.num_prefilled_tokens,
            )
            self.result.set_result(generation)
