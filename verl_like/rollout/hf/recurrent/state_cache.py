"""The tensors that hold the sequences' recurrent states."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from verl_like.platforms.transfer import upload
from verl_like.rollout.hf.recurrent.state_manager import NUM_RESERVED_SLOTS, SCRATCH_SLOT, ZERO_SLOT

# Of the cache's budget, if the model also has attention. Real sequences may be far shorter than the longest allowed.
_MIN_BUDGET_SHARE, _MAX_BUDGET_SHARE = 0.25, 0.75
_MAX_SNAPSHOTS = 2048  # Each also keeps its token ids on the host.


class StateCache:
    """`states` holds the states of each recurrence of a forward pass, in order, as `[num_slots, *state_shape]`.

    A slot that was never written may hold anything.
    """

    def __init__(self, templates: list[Tensor]) -> None:
        """Start empty. `templates` has one state of each recurrence, `[1, *state_shape]`."""
        self.slot_bytes = sum(template.nbytes for template in templates)
        self.states = list(templates)
        self.num_slots = 0
        self._device = templates[0].device
        self._is_writable = torch.ones((), dtype=torch.long, device=self._device)  # A graph reads it as it replays.
        self.resize(0)

    def plan_slots(self, max_cache_bytes: float, sequence_kv_bytes: int, max_num_seqs: int) -> int:
        """Return how many slots to allow, of a budget that is shared with the KV cache. One sequence always runs.

        The split follows the needs of the longest sequence: its keys and values, its state and one snapshot.
        """
        share = 2 * self.slot_bytes / (2 * self.slot_bytes + sequence_kv_bytes)
        if sequence_kv_bytes:
            share = min(max(share, _MIN_BUDGET_SHARE), _MAX_BUDGET_SHARE)
        num_slots = min(int(share * max_cache_bytes // self.slot_bytes), max_num_seqs + _MAX_SNAPSHOTS)
        return max(num_slots, NUM_RESERVED_SLOTS + 1)

    def resize(self, num_slots: int) -> None:
        """Reallocate the cache and keep its first slots, one tensor at a time, so that it is never held twice."""
        num_kept = min(num_slots, self.num_slots)
        for index, old in enumerate(self.states):
            self.states[index] = new = old.new_empty(num_slots, *old.shape[1:])
            new[:num_kept] = old[:num_kept]
            new[: ZERO_SLOT + 1].zero_()
        self.num_slots = num_slots

    def copy_slots(self, copies: dict[int, int]) -> None:
        """Fill each target slot from its source slot. All sources are read before any target is written."""
        if copies:
            targets, sources = upload([np.array(list(copies)), np.array(list(copies.values()))], self._device)
            for states in self.states:
                states.index_copy_(0, targets, states.index_select(0, sources))

    def select_targets(self, slots: Tensor) -> Tensor:
        """Return where to write the states that were read from these slots: there, but for padding and in a dry run."""
        return (slots * self._is_writable).clamp(min=SCRATCH_SLOT)

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """Let no pass change a sequence's state until the block ends, so that a pass can be repeated."""
        self._is_writable.fill_(0)
        try:
            yield
        finally:
            self._is_writable.fill_(1)
