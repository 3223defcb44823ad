"""A request to a rollout engine, and its result. This module imports no torch."""

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy.
    top_p: float = 1.0
    top_k: int = -1
    stop_ids: frozenset[int] = frozenset()
    seed: int = 0
    hints: tuple[tuple[int, ...], ...] = ()  # Likely answers. They may speed it up, and never change a sample.

    def seeded(self, *parts: int | str, **changes: Any) -> "SamplingParams":
        """With a seed of its own, from this one and `parts`."""
        digest = hashlib.blake2b(repr((self.seed, *parts)).encode(), digest_size=8).digest()
        return replace(self, seed=int.from_bytes(digest) >> 1, **changes)


@dataclass(frozen=True)
class Generation:
    token_ids: list[int]  # With the stop id, if one ended it.
    log_probs: list[float]  # At the temperature (1 if greedy), before top-k and top-p.
    finish_reason: FinishReason
    version: int  # Of the weights that drew its last token.
    earlier_versions: tuple[int, ...] = ()  # Of its first tokens, if it went on across an update.
    drafted: int = 0
    accepted: int = 0

    @property
    def versions(self) -> list[int]:
        return [*self.earlier_versions, *[self.version] * (len(self.token_ids) - len(self.earlier_versions))]

    def followed_by(self, rest: "Generation") -> "Generation":
        names = ("token_ids", "log_probs", "drafted", "accepted")
        joined = {name: getattr(self, name) + getattr(rest, name) for name in names}
        return replace(rest, earlier_versions=(*self.versions, *rest.earlier_versions), **joined)


Generate = Callable[[Sequence[int], SamplingParams], Awaitable[Generation]]
