"""A request to a rollout engine, and its result. This module imports no torch."""

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from verl_like.chat.constraints import Constraint

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class SamplingParams:
    """How to sample one response."""

    max_tokens: int
    temperature: float = 1.0  # 0 is greedy.
    top_p: float = 1.0
    top_k: int = -1
    stop_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()  # Stop strings. The response ends with the token that completes the first of them.
    # How many of the prompt's last tokens are a partial rollout's response. A stop string may begin in those, and a
    # constraint covers them.
    resumed_tokens: int = 0
    seed: int = 0
    # Likely responses, for speculative decoding to draft from. They may speed a request up, and never change a sample.
    hints: tuple[tuple[int, ...], ...] = ()
    # For routing replay: the position in the prompt from which to return each token's experts. None asks for none.
    routed_experts_start: int | None = None
    # No later turn waits for the response, so a worker may hold it back a little, to return many in one call.
    is_only_turn: bool = False
    # After top-k and top-p, it leaves out the tokens that are less than this fraction as likely as the likeliest.
    min_p: float = 0.0
    constraint: Constraint | None = None  # It needs `stop_ids`. The log-probs are then among the tokens that it allows.

    def with_derived_seed(self, *parts: int | str, **changes: Any) -> "SamplingParams":
        """Return a copy whose seed is a hash of this seed and `parts`, with `changes` to its other fields."""
        digest = hashlib.blake2b(repr((self.seed, *parts)).encode(), digest_size=8).digest()
        copy = object.__new__(SamplingParams)  # Several times as fast as `replace`, and every sample needs two.
        vars(copy).update(vars(self), seed=int.from_bytes(digest) >> 1, **changes)
        return copy

    def get_resumed_ids(self, prompt_ids: Sequence[int]) -> Sequence[int]:
        """Return the end of the prompt that `resumed_tokens` counts."""
        return prompt_ids[len(prompt_ids) - self.resumed_tokens :]


@dataclass(frozen=True)
class Generation:
    """A sampled response, with its log-probs and the versions of the weights that sampled it."""

    token_ids: Sequence[int]  # With the stop id, or the whole stop string, if one ended the response.
    log_probs: Sequence[float]  # At the temperature (1 if greedy), before top-k, top-p and min-p.
    finish_reason: FinishReason
    version: int  # The weight version of the last token.
    earlier_versions: tuple[int, ...] = ()  # In a partial rollout, that of each token before the last update.
    drafted: int = 0  # The draft tokens that speculative decoding proposed,
    accepted: int = 0  # and those of them that were accepted.
    prefilled: int = 0  # The tokens that the built-in engine prefilled for this request: not those found in its cache.
    # From `routed_experts_start` up to the last token, which no forward pass ran. Empty if no token was sampled.
    # They come in consecutive parts, as `verl_like.batch.routed_experts` describes.
    routed_experts: tuple[Any, ...] = field(default=(), compare=False, repr=False)

    @property
    def versions(self) -> list[int]:
        """The weight version of each token."""
        num_latest_tokens = len(self.token_ids) - len(self.earlier_versions)
        return [*self.earlier_versions, *[self.version] * num_latest_tokens]

    def concatenate(self, continuation: "Generation") -> "Generation":
        """Join this partial rollout and its continuation into one response."""
        return replace(
            continuation,
            token_ids=[*self.token_ids, *continuation.token_ids],
            log_probs=[*self.log_probs, *continuation.log_probs],
            earlier_versions=(*self.versions, *continuation.earlier_versions),
            drafted=self.drafted + continuation.drafted,
            accepted=self.accepted + continuation.accepted,
            prefilled=self.prefilled + continuation.prefilled,
            routed_experts=self.routed_experts + continuation.routed_experts,
        )


Generate = Callable[[Sequence[int], SamplingParams], Awaitable[Generation]]
"""A function that samples one response to a prompt's token ids."""
