"""The trajectory of an episode: its token ids, response mask and rollout log-probs."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from verl_like.rollout.requests import Generation


@dataclass
class Trajectory:
    """Everything after the prompt, as the token ids that were really sampled. They are never tokenized again.

    Each sequence has shape `[response_length]`. They are buffers, which join into a Batch with no work for each token.
    """

    token_ids: "array[int]" = field(default_factory=lambda: array("q"))
    mask: bytearray = field(default_factory=bytearray)  # The response mask: 1 where the policy sampled the token.
    log_probs: "array[float]" = field(default_factory=lambda: array("d"))  # The engine's, and 0 where the mask is 0.
    versions: "array[int]" = field(default_factory=lambda: array("q"))  # Of the weights that sampled each token.
    truncated: bool = False  # A limit ended it, and not a stop token.
    turn_rewards: dict[int, float] = field(default_factory=dict)  # By the position of a turn's last token.
    earlier_reward: float = 0.0  # What turns of other branches had earned before this one's first.
    given: set[int] = field(default_factory=set)  # The positions of a prefix or prefill, which reads as the policy's.
    # For routing replay, from the start of the prompt. Each token has those of the first turn that ran it.
    routed_experts: tuple[Any, ...] = field(default=(), compare=False, repr=False)

    @property
    def num_routed_tokens(self) -> int:
        """The tokens whose experts are recorded, those of the prompt included."""
        return sum(map(len, self.routed_experts))

    @property
    def has_sampled_token(self) -> bool:
        """Whether there is anything to train on."""
        return 1 in self.mask

    @property
    def is_all_sampled(self) -> bool:
        """Whether it has no reply, prefix or other token that the policy did not sample."""
        return 0 not in self.mask

    def append_generation(self, turn: Generation) -> None:
        """Append a turn that the policy sampled."""
        self.token_ids.extend(turn.token_ids)
        self.mask += b"\1" * len(turn.token_ids)
        self.log_probs.extend(turn.log_probs)
        self.versions.extend(turn.earlier_versions)
        self.versions += array("q", [turn.version]) * (len(self.token_ids) - len(self.versions))
        self.routed_experts += turn.routed_experts
        self.truncated = turn.finish_reason != "stop"

    def append_observation(self, token_ids: Sequence[int], version: int) -> None:
        """Append tokens that the policy only reads, such as a tool's reply. They are masked out of the loss."""
        if not token_ids:
            return
        self.token_ids.extend(array("q", token_ids))
        self.mask += bytes(len(token_ids))
        self.log_probs += array("d", [0.0]) * len(token_ids)
        self.versions += array("q", [version]) * len(token_ids)

    def mark_truncated(self) -> None:
        """Record that the length limit leaves no room for the next turn."""
        self.truncated = True
