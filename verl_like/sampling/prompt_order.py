"""The order in which prompts are trained on. A single number says where a run is in it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from verl_like.data.prompt_set import Prompts
from verl_like.data.prompts import Prompt


@dataclass(frozen=True)
class Draw:
    """A prompt, and what its samples' seeds are made from."""

    prompt: Prompt
    position: int
    epoch: int
    index: int


class PromptOrder:
    """An epoch leaves out the rows that would not fill a batch of `batch_size`; with shuffling, others each time.

    With `shares`, which are weights and the rows that have them, each set of rows takes its share of every stretch of
    the order, and goes through epochs of its own.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt] | Prompts,
        batch_size: int,
        epochs: int | None,
        seed: int | None,
        shares: Sequence[tuple[float, Sequence[int]]] = (),
    ) -> None:
        self.prompts, self._seed = prompts, seed
        self.epoch_size = len(prompts) // batch_size * batch_size
        self._end = None if epochs is None else epochs * self.epoch_size
        self._shares = [(weight, rows) for weight, rows in shares if weight and rows]
        self._orders: dict[int, tuple[int, np.ndarray]] = {}

    def in_full_batches(self, batch_size: int) -> "PromptOrder":
        epochs = self._end and self._end // self.epoch_size
        return PromptOrder(self.prompts, batch_size, epochs, self._seed, self._shares)

    @property
    def size(self) -> int | None:
        """Of all its epochs, if they are counted."""
        return self._end

    def draws(self, start: int, count: int) -> list[Draw]:
        """The next `count` from `start` on. Fewer if the data ends."""
        end = start + count if self._end is None else min(start + count, self._end)
        return list(map(self._draw, range(start, end))) if self.epoch_size else []

    def _draw(self, position: int) -> Draw:
        if self._shares:
            share, count = _turn([weight for weight, _ in self._shares], position)
            rows = self._shares[share][1]
            epoch, place = divmod(count, len(rows))
            index = rows[self._shuffled(share, epoch, len(rows), place)]
        else:
            epoch, place = divmod(position, self.epoch_size)
            index = self._shuffled(0, epoch, len(self.prompts), place)
        return Draw(self.prompts[index], position, epoch, index)

    def _shuffled(self, share: int, epoch: int, size: int, place: int) -> int:
        if self._seed is None:
            return place
        if self._orders.get(share, (-1,))[0] != epoch:
            self._orders[share] = epoch, np.random.default_rng([self._seed, epoch, share]).permutation(size)
        return int(self._orders[share][1][place])


def _turn(weights: Sequence[float], position: int) -> tuple[int, int]:
    """Whose turn a position is, and how many it has had. Each takes its part of what those before it leave."""
    for share, weight in enumerate(weights[:-1]):
        part = weight / sum(weights[share:])
        if int((position + 1) * part + 0.5) > (taken := int(position * part + 0.5)):
            return share, taken
        position -= taken
    return len(weights) - 1, position
