"""The metadata of a hybrid model's forward passes: a pass's attention metadata, with `recur` added."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from verl_like.models.recurrent.metadata import ScanMetadata
from verl_like.models.recurrent.recurrence import Recurrence
from verl_like.rollout.hf.attention_metadata import DecodeMetadata, ProbeMetadata
from verl_like.rollout.hf.recurrent.state_cache import StateCache


class _WithAttention:
    """Passes whatever concerns attention on to the metadata that it wraps."""

    def __init__(self, attention: DecodeMetadata | ProbeMetadata) -> None:
        self._attention = attention

    def __getattr__(self, name: str) -> Any:
        return getattr(self._attention, name)


class HybridMetadata(_WithAttention):
    """A pass whose chunks each go on from the state in their slot. `slots` is `[num_chunks]`.

    The first chunks have one token each and take a recurrent step. The last, of `scan_lengths`, are scanned. With
    none of those, a CUDA graph can capture the pass.
    """

    def __init__(
        self, attention: DecodeMetadata, cache: StateCache, slots: Tensor, scan_lengths: Sequence[int] = ()
    ) -> None:
        super().__init__(attention)
        self._states = iter(cache.states)  # The recurrences run in order.
        self._sources, self._targets = slots, cache.select_targets(slots)
        self._num_steps = len(slots) - len(scan_lengths)
        self._scan = ScanMetadata.from_lengths(scan_lengths, slots.device) if scan_lengths else None

    def recur(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        """Run the next recurrence over the pass's tokens, and store each chunk's final state."""
        cached = next(self._states)
        states = cached.index_select(0, self._sources)
        output = self._step_and_scan(recurrence, inputs, states) if self._scan else recurrence.step(inputs, states)
        cached.index_copy_(0, self._targets, states)
        return output

    def _step_and_scan(self, recurrence: Recurrence, inputs: Sequence[Tensor], states: Tensor) -> Tensor:
        """Return the output of a pass that has chunks to scan, and update `states` in place."""
        assert self._scan
        count = self._num_steps
        output, final_states = recurrence.scan([each[count:] for each in inputs], self._scan, states[count:])
        assert final_states is not None
        states[count:] = final_states
        if count:
            output = torch.cat([recurrence.step([each[:count] for each in inputs], states[:count]), output])
        return output


class StateProbeMetadata(_WithAttention):
    """A pass over one token that records a state of each recurrence, whose shapes the state cache needs."""

    def __init__(self, attention: ProbeMetadata) -> None:
        super().__init__(attention)
        self.states: list[Tensor] = []

    def recur(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        """Record a state, and take a step from it."""
        self.states.append(recurrence.new_states(inputs, 1))
        return recurrence.step(inputs, self.states[-1])
