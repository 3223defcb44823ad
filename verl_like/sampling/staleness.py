"""Asynchronous, off-policy RL: later steps' groups are generated while this one trains, within a staleness bound."""

from collections.abc import Iterable

from verl_like.sampling.episode_runner import Group
from verl_like.sampling.state import Draw


class InFlightGroups:
    """The groups that have been started and not yet trained on, by their draw's number.

    With `max_staleness=0` none outlives its step, which is synchronous on-policy training.
    """

    def __init__(self) -> None:
        self.steps_ahead = 0  # How many steps after this one may have their groups started now.
        self._groups: dict[int, Group] = {}
        self._last_version: int | None = None
        self._updates_per_step = 1

    def begin_step(self, version: int, max_staleness: int, steps_left: int) -> None:
        """Set how far ahead to sample, and cancel the groups that are too stale, so that they are started again.

        That happens when a dataflow updates the policy more often in a step than it did before.
        """
        if self._last_version is not None:
            self._updates_per_step = max(self._updates_per_step, version - self._last_version)
        self._last_version = version
        self.steps_ahead = min(max_staleness // self._updates_per_step, steps_left)
        for number, group in list(self._groups.items()):
            if version - group.version > max_staleness or not max_staleness:
                self._groups.pop(number).cancel()

    def not_started(self, draws: Iterable[Draw]) -> list[Draw]:
        """Those of the draws that have no group in flight."""
        return [draw for draw in draws if draw.number not in self._groups]

    def add(self, groups: Iterable[Group]) -> None:
        """Track groups that have just been started."""
        self._groups |= {group.draw.number: group for group in groups}

    def get(self, draws: Iterable[Draw]) -> list[Group]:
        """The groups of these draws."""
        return [self._groups[draw.number] for draw in draws]

    def forget_before(self, number: int) -> None:
        """Stop tracking the groups that a step has used."""
        self._groups = {key: group for key, group in self._groups.items() if key >= number}
