"""The trajectory of an episode: its token ids, response mask and rollout log-probs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from verl_like.rollout.requests import Generation

if TYPE_CHECKING:
    import numpy as np


@dataclass
class Trajectory:
    """Everything after the prompt, as the token ids that were really sampled. They are never tokenized again.

    Each list has shape `[response_length]`.
    """

    token_ids: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)  # The response mask: 1 where the policy sampled the token.
    log_probs: list[float] = field(default_factory=list)  # The rollout engine's, and 0 where the mask is 0.
    versions: list[int] = field(default_factory=list)  # Of the weights that sampled each token.
    truncated: bool = False  # A limit ended it, and not a stop token.
    turn_rewards: dict[int, float] = field(default_factory=dict)  # By the position of a turn's last token.
    earlier_reward: float = 0.0  # What turns of other branches had earned before this one's first.
    given: set[int] = field(default_factory=set)  # The positions of a prefix or prefill, which reads as the policy's.
    # For routing replay, from the start of the prompt. Each token has those of the first turn that ran it.
    routed_experts: tuple["np.ndarray", ...] = field(default=(), compare=False, repr=False)

    @property
    def num_routed_tokens(self) -> int:
        """The tokens whose experts are recorded, those of the prompt included."""
        return sum(map(len, self.routed_experts))

    def append_generation(self, turn: Generation) -> None:
        """Append a turn that the policy sampled."""
        self.token_ids += turn.token_ids
        self.mask += [1] * len(turn.token_ids)
        self.log_probs += turn.log_probs
        self.versions += turn.versions
        self.routed_experts += turn.routed_experts
        self.truncated = turn.finish_reason != "stop"

    def append_observation(self, token_ids: Sequence[int], version: int) -> None:
        """Append tokens that the policy only reads, such as a tool's reply. They are masked out of the loss."""
        self.token_ids += token_ids
        self.mask += [0] * len(token_ids)
        self.log_probs += [0.0] * len(token_ids)
        self.versions += [version] * len(token_ids)

    def mark_truncated(self) -> None:
        """Record that the length limit leaves no room for the next turn."""
        self.truncated = True
