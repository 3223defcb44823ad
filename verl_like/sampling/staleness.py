"""The groups that are under way, and how far ahead of training they may begin."""

from dataclasses import dataclass, field

from verl_like.sampling.sampler import Group


@dataclass
class Lookahead:
    groups: dict[int, Group] = field(default_factory=dict)  # By their place in the order of the prompts.
    steps: int = 0  # After this one, whose prompts may begin now.
    _version: int | None = None
    _updates_in_a_step: int = 1

    def begin_step(self, version: int, max_staleness: int, steps_left: int) -> None:
        """A dataflow may update more often than it did. What that has made too old is begun again."""
        if self._version is not None:
            self._updates_in_a_step = max(self._updates_in_a_step, version - self._version)
        self._version, self.steps = version, min(max_staleness // self._updates_in_a_step, steps_left)
        for position, group in list(self.groups.items()):
            if version - group.version > max_staleness or not max_staleness:
                self.groups.pop(position).cancel()

    def forget_before(self, position: int) -> None:
        self.groups = {at: group for at, group in self.groups.items() if at >= position}
