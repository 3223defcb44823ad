"""`Recurrence`: the part of a layer that carries a state, as attention is the part that reads a KV cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from verl_like.models.recurrent.metadata import ScanMetadata


class Recurrence(ABC):
    """A map from per-token inputs and a state of fixed size to per-token outputs and the next state.

    Each input and the output is `[num_tokens, num_heads, ...]`. Heads are independent, and a channel counts as one.
    The first input has every head, and another may have one entry for each group of consecutive heads. A sequence
    starts from a state of zeros. An object holds its layer's weights, so it is made anew in every forward pass.
    """

    @abstractmethod
    def new_states(self, inputs: Sequence[Tensor], batch_size: int) -> Tensor:
        """Return zeros of `[batch_size, *state_shape]`, in the state's dtype and on the inputs' device."""

    @abstractmethod
    def scan(
        self, inputs: Sequence[Tensor], metadata: ScanMetadata, initial_states: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Run over a packed row. Return its outputs and, if `initial_states` are given, the final states.

        Both are `[num_sequences, *state_shape]`, and need sequences that share no prefix.
        """

    @abstractmethod
    def step(self, inputs: Sequence[Tensor], states: Tensor) -> Tensor:
        """Decode one token of each sequence, and update `states`, `[batch_size, *state_shape]`, in place.

        It has static shapes and never waits for the device, so a CUDA graph can capture it. It has no gradient.
        """

    def map_weights(self, function: Callable[[Tensor], Tensor]) -> "Recurrence":
        """Return this recurrence with `function` applied to each of its weights, which are `[num_heads, ...]`."""
        return self


class RecurrentMetadata(Protocol):
    """What recurrent layers need of a forward pass's `AttentionMetadata`."""

    def recur(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        """Run a recurrence over the pass's tokens. Every pass makes the same calls, in the same order."""
