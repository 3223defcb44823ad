"""What an episode asks of an engine, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from verl_like.rollout.requests import Generation


@dataclass
class Episode:
    """Everything after the prompt, as the ids that were really sampled. The mask is 0 where the policy did not act."""

    token_ids: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    truncated: bool = False

    def add(self, turn: Generation) -> None:
        self.token_ids += turn.token_ids
        self.mask += [1] * len(turn.token_ids)
        self.log_probs += turn.log_probs
        self.versions += turn.versions
        self.truncated = turn.finish_reason != "stop"

    def observe(self, token_ids: Sequence[int], version: int) -> None:
        self.token_ids += token_ids
        self.mask += [0] * len(token_ids)
        self.log_probs += [0.0] * len(token_ids)
        self.versions += [version] * len(token_ids)
