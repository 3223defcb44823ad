"""The order in which a run trains on its prompts: shuffled epochs, perhaps as a weighted mixture."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from verl_like.data.dataset import PromptDataset
from verl_like.data.prompts import Prompt


@dataclass(frozen=True)
class OrderEntry:
    """One place in the order."""

    prompt: Prompt
    epoch: int
    index: int  # Of the prompt in its dataset.


class PromptOrder:
    """A stateless map from a position to a prompt. Each stream keeps its own position in it.

    An epoch leaves out the rows that would not fill a batch of `batch_size`; with a seed, others each time.
    `mixture` is a list of (weight, row indices). Each such subset gets its share of every stretch of the order, and
    goes through epochs of its own.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt] | PromptDataset,
        batch_size: int,
        epochs: int | None,
        seed: int | None,
        mixture: Sequence[tuple[float, Sequence[int]]] = (),
    ) -> None:
        self.prompts, self._seed = prompts, seed
        self.epoch_size = len(prompts) // batch_size * batch_size
        self.size = None if epochs is None else epochs * self.epoch_size  # None if it never ends.
        self._mixture = [(weight, rows) for weight, rows in mixture if weight and rows]
        self._permutations: dict[int, tuple[int, np.ndarray]] = {}  # By subset: its current epoch, and that order.

    def with_full_batches(self, batch_size: int) -> "PromptOrder":
        """The same order, with each epoch cut to a multiple of `batch_size` (a DataLoader's `drop_last`)."""
        epochs = self.size // self.epoch_size if self.size else self.size
        return PromptOrder(self.prompts, batch_size, epochs=epochs, seed=self._seed, mixture=self._mixture)

    def entries(self, start: int, count: int) -> list[OrderEntry]:
        """The `count` entries from position `start` on. Fewer if the data ends."""
        end = start + count if self.size is None else min(start + count, self.size)
        return list(map(self._entry, range(start, end))) if self.epoch_size else []

    def _entry(self, position: int) -> OrderEntry:
        if self._mixture:
            subset, times_chosen = _weighted_round_robin([weight for weight, _ in self._mixture], position)
            rows = self._mixture[subset][1]
            epoch, offset = divmod(times_chosen, len(rows))
            index = rows[self._permute(subset, epoch, len(rows), offset)]
        else:
            epoch, offset = divmod(position, self.epoch_size)
            index = self._permute(0, epoch, len(self.prompts), offset)
        return OrderEntry(self.prompts[index], epoch, index)

    def _permute(self, subset: int, epoch: int, size: int, offset: int) -> int:
        if self._seed is None:
            return offset
        if subset not in self._permutations or self._permutations[subset][0] != epoch:
            self._permutations[subset] = epoch, np.random.default_rng([self._seed, epoch, subset]).permutation(size)
        return int(self._permutations[subset][1][offset])


def _weighted_round_robin(weights: Sequence[float], position: int) -> tuple[int, int]:
    """The subset that a position goes to, and how many earlier positions went to it.

    Each subset takes its fraction of the positions that those before it leave.
    """
    for subset, weight in enumerate(weights[:-1]):
        fraction = weight / sum(weights[subset:])
        if int((position + 1) * fraction + 0.5) > (taken := int(position * fraction + 0.5)):
            return subset, taken
        position -= taken
    return len(weights) - 1, position
