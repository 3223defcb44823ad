"""Asynchronous, off-policy RL: later steps' groups are generated while this one trains, within a staleness bound."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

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
        self._oldest_version = 0  # Of the groups that this step may train on.
        self._updates_per_step = 1

    def begin_step(self, version: int, max_staleness: int, steps_left: int) -> None:
        """Set how far ahead to sample, and cancel the groups that are too stale, so that they are started again.

        That happens when a dataflow updates the policy more often in a step than it did before.
        """
        if self._last_version is not None:
            self._updates_per_step = max(self._updates_per_step, version - self._last_version)
        self._last_version, self._oldest_version = version, version - max_staleness
        self.steps_ahead = min(max_staleness // self._updates_per_step, steps_left)
        for number, group in list(self._groups.items()):
            if group.version < self._oldest_version or not max_staleness:
                self._groups.pop(number).cancel()

    def not_started(self, draws: Iterable[Draw]) -> list[Draw]:
        """Those of the draws that have no group in flight."""
        return [draw for draw in draws if draw.number not in self._groups]

    def add(self, groups: Iterable[Group]) -> None:
        """Track groups that have just been started."""
        self._groups |= {group.draw.number: group for group in groups}

    def get(self, draws: Iterable[Draw]) -> list[Group]:
        """The groups of those of the draws that are in flight."""
        return [self._groups[draw.number] for draw in draws if draw.number in self._groups]

    def forget(self, draws: Iterable[Draw]) -> None:
        """Stop tracking the groups that a step has used."""
        for draw in draws:
            del self._groups[draw.number]

    async def wait_for_first(self, groups: Sequence[Group], count: int, batch_size: int) -> list[Group]:
        """Wait until `count` of the groups have finished and may be taken together, and return them in order.

        Of those that have finished the earliest draws go first. None is left to become too stale: if the later steps,
        at `batch_size` each, could not train on a group in time, this one waits for it. Raises an episode's error.
        """
        slack = [(group.version - self._oldest_version) // self._updates_per_step for group in groups]
        selection = Selection(slack, count, batch_size)
        unfinished = [[episode for episode in group.episodes if not episode.done()] for group in groups]
        num_unfinished = list(map(len, unfinished))
        is_over = asyncio.get_running_loop().create_future()

        def on_episode_end(index: int, episode: asyncio.Task[Any]) -> None:
            if is_over.done():
                return
            if not episode.cancelled() and (error := episode.exception()):
                return is_over.set_exception(error)
            num_unfinished[index] -= 1
            if not num_unfinished[index] and selection.offer(index):
                is_over.set_result(None)

        if not any(selection.offer(index) for index, episodes in enumerate(unfinished) if not episodes):
            for index, episodes in enumerate(unfinished):
                for episode in episodes:
                    episode.add_done_callback(partial(on_episode_end, index))
            await is_over
        return [groups[index] for index in sorted(selection.taken)]


class Selection:
    """Takes `count` groups as they are offered, and passes over any whose place an older one needs.

    `slack` is, for each group, how many more steps it can wait. Each of those steps takes `batch_size`.
    """

    def __init__(self, slack: Sequence[int], count: int, batch_size: int) -> None:
        self.taken: list[int] = []
        self._count, horizons = count, sorted(set(slack))
        level_of = {horizon: level for level, horizon in enumerate(horizons)}
        self._levels = [level_of[each] for each in slack]
        by_slack = Counter(slack)
        num_within = accumulate(by_slack[horizon] for horizon in horizons)
        # For each horizon, the places for groups that can wait longer: all but those needed by the groups that cannot.
        self._places = [
            count - max(within - horizon * batch_size, 0) for horizon, within in zip(horizons, num_within, strict=True)
        ]

    def offer(self, index: int) -> bool:
        """Take a group that has finished, if it has a place. Returns whether the selection is now complete."""
        level = self._levels[index]
        if all(places > 0 for places in self._places[:level]):
            self._places[:level] = [places - 1 for places in self._places[:level]]
            self.taken.append(index)
        return len(self.taken) == self._count
