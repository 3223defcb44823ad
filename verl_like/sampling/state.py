"""StreamState: all that a stream saves in a checkpoint, and the draws that it hands out."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from verl_like.data.prompts import Prompt
from verl_like.sampling.draft_hints import DraftHints
from verl_like.sampling.prompt_order import OrderEntry, PromptOrder
from verl_like.tracking.data_metrics import worst_score


@dataclass(frozen=True, kw_only=True)
class Draw:
    """One use of one prompt. Its responses form a group."""

    prompt: Prompt
    number: int  # How many draws its stream made before it. It is the group's id.
    seed_key: tuple[int | str, ...]  # With the run's seed, the sample and the turn, it makes each request's seed.
    train_index: int | None = None  # Of the prompt in the training set, if it is from there.
    prefix: tuple[int, ...] = ()  # Token ids with which every response begins.
    is_scored: bool = True  # Whether the run's own rewards apply to it.
    is_validation: bool = False


class WorstScores:
    """The lowest validation scores so far, by data source and column. A sample whose scoring fails counts as those.

    Earlier validations are remembered for a data source whose samples all fail.
    """

    def __init__(self, lowest: dict[str, dict[str, float]] | None = None) -> None:
        self.lowest = lowest or {}

    def update(self, data_source: str, column: str, scores: list[float]) -> float:
        """Take in one validation's scores, and return the worst so far."""
        known = self.lowest.setdefault(data_source, {})
        known[column] = worst_score([known.get(column, 0.0), *scores])
        return known[column]


class StreamState:
    """A stream's position in the prompt order, its count of draws, and its caches.

    The position goes back when the data starts afresh. The count never does, so no group id or seed is used twice.
    A step `peek`s at draws and `consume`s some. Only `commit` moves on, so a resume skips no untrained prompt.

    With staleness, an epoch's draws are used out of order. The position is that of the first unused one, and those
    that were used ahead of it are saved too.
    """

    def __init__(self, name: str, order: PromptOrder) -> None:
        self.name, self.order = name, order
        self._position = self._next_number = 0  # Of the first unused draw.
        self._used_ahead: set[int] = set()  # The numbers of later draws that finished steps have used,
        self._consumed: list[int] = []  # and of those that the step in progress uses.
        self._seeds_by_row = False
        self.draft_hints, self.worst_scores = DraftHints(), WorstScores()

    @property
    def num_draws(self) -> int:
        """How many prompts the finished steps have used, those that a filter rejected included."""
        return self._next_number + len(self._used_ahead)

    @property
    def num_consumed(self) -> int:
        """How many prompts the step in progress uses."""
        return len(self._consumed)

    @property
    def _num_used(self) -> int:
        """How many entries of the order the finished steps have used."""
        return self._position + len(self._used_ahead)

    @property
    def num_left(self) -> int | None:
        """How many draws the data has after the step in progress, or None if it never ends."""
        return None if self.order.size is None else max(self.order.size - self._num_used - self.num_consumed, 0)

    @property
    def epoch(self) -> int:
        """The epoch, from 0, of the last prompt that a finished step used."""
        return (self._num_used - 1) // self.order.epoch_size

    @property
    def epochs_done(self) -> float:
        """How many epochs the finished steps have used, as a fraction."""
        return self._num_used / max(self.order.epoch_size, 1)

    @property
    def left_in_epoch(self) -> int:
        """How many more draws the next prompt's epoch has."""
        return self.order.epoch_size - self._num_used % self.order.epoch_size

    @property
    def is_exhausted(self) -> bool:
        """Whether the last epoch has ended."""
        return self.order.size is not None and self._position >= self.order.size

    def peek(self, count: int, skip: int = 0) -> list[Draw]:
        """The next `count` unused draws after the first `skip`, without using them. Fewer if the data ends."""
        return [
            Draw(prompt=entry.prompt, number=number, seed_key=self._seed_key(entry, number), train_index=entry.index)
            for number in self._list_unused(count, skip)
            for entry in self.order.entries(self._position + number - self._next_number, 1)
        ]

    def _list_unused(self, count: int, skip: int = 0) -> list[int]:
        """The numbers of the next `count` unused draws after the first `skip`."""
        first = self._next_number + skip
        for used in sorted(self._used_ahead):
            first += used <= first
        numbers = range(first, first + count + len(self._used_ahead))
        return [number for number in numbers if number not in self._used_ahead][:count]

    def _seed_key(self, entry: OrderEntry, number: int) -> tuple[int | str, ...]:
        """A run from before checkpoint format 4 keeps its own seeds, so that it goes on as it would have."""
        return (entry.epoch, entry.index) if self._seeds_by_row else (self.name, number)

    def consume(self, count: int) -> None:
        """Note that the step in progress uses the next `count` draws."""
        self._consumed = self._list_unused(count)

    def consume_draws(self, draws: Iterable[Draw]) -> None:
        """Note that the step in progress uses these draws, which need not be the next ones."""
        self._consumed = [draw.number for draw in draws]

    def commit(self) -> None:
        """Move past the draws of a step that has finished."""
        self._used_ahead.update(self._consumed)
        self._consumed = []
        while self._next_number in self._used_ahead:
            self._used_ahead.remove(self._next_number)
            self._position += 1
            self._next_number += 1

    def state_dict(self) -> dict[str, Any]:
        """The position after the last finished step, and the caches as they are now."""
        return {
            "position": self._position,
            "num_draws": self._next_number,
            "used_ahead": sorted(number - self._next_number for number in self._used_ahead),  # From the position.
            "seeds_by_row": self._seeds_by_row,
            "draft_hints": self.draft_hints.state_dict(),
            "worst_scores": self.worst_scores.lowest,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state_dict`. One that was migrated may lack the caches."""
        self._position, self._next_number = state["position"], state["num_draws"]
        self._used_ahead = {self._next_number + offset for offset in state["used_ahead"]}
        self._seeds_by_row = state["seeds_by_row"]
        self.worst_scores = WorstScores(state.get("worst_scores"))
        if "draft_hints" in state:
            self.draft_hints.load_state_dict(state["draft_hints"])
