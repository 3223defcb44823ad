"""Choosing the rows to hold out of training, so that rows that belong together stay on one side."""

import logging
import random
from array import array
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from verl_like.errors import DataError

logger = logging.getLogger(__name__)

_EXACT_ROWS = 2**14  # The last rows of a split, for which groups are searched that add up exactly.


class RowGroups:
    """A union-find over rows. Two rows are in one group if a chain of shared keys links them."""

    def __init__(self) -> None:
        self._parents = array("q")
        self.first_rows: dict[Hashable, int] = {}  # By key.

    def add(self, keys: Iterable[Hashable]) -> None:
        """Add the next row."""
        self._parents.append(row := len(self._parents))
        for key in keys:
            first, last = sorted((self._find(self.first_rows.setdefault(key, row)), self._find(row)))
            self._parents[last] = first

    def list_groups(self) -> Sequence[int]:
        """Return each row's group, as the number of the group's first row."""
        return array("q", map(self._find, range(len(self._parents))))

    def _find(self, row: int) -> int:
        parents = self._parents
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row


class HeldOut(NamedTuple):
    """The size that an option asks of a split: a number of rows, or below 1 their share."""

    option: str
    size: float


def assign_splits(groups: Sequence[int], sizes: Mapping[str, HeldOut], grouping: str) -> list[str]:
    """Give each row, of which `groups` has the group, one of the splits in `sizes`, or else `train`.

    The choice is random, and the same each time. A split does not depend on those after it. `grouping` names the rows
    that stay together, for messages.
    """
    free = Counter(groups)
    splits: dict[int, str] = {}
    for split, (option, size) in sizes.items():
        wanted = max(round(size * len(groups)), 1) if 0 < size < 1 else int(size)
        if not 0 < wanted < free.total():
            raise DataError(f"{option} is {size}, and must be above 0 and below the {free.total()} training rows.")
        chosen = _choose_groups(free, wanted)
        count = sum(free[group] for group in chosen)
        if count != wanted:
            problem = (
                f"{option} asks for {wanted} rows, but {grouping} stay together, in {len(free)} group(s) of "
                f"{min(free.values())} to {max(free.values())} rows."
            )
            if 2 * count < wanted:
                raise DataError(f"{problem} None come near that and leave some to train on. Change it or the grouping.")
            logger.warning("%s The split %s gets %d.", problem, split, count)
        for group in chosen:
            splits[group] = split
            del free[group]
    return [splits.get(group, "train") for group in groups]


def _choose_groups(sizes: Counter[int], wanted: int) -> list[int]:
    """Choose random groups, but never all, whose sizes add up to `wanted`, or as nearly as they can."""
    rng, groups = random.Random(0), list(sizes)
    order = rng.sample(groups, min(wanted, len(groups)))  # Enough, unless large groups have to be passed over.
    drawn = set(order)
    others = [group for group in groups if group not in drawn]
    rng.shuffle(others)

    chosen, candidates = [], []
    for group in order + others:
        if wanted - sizes[group] >= _EXACT_ROWS:
            chosen.append(group)
            wanted -= sizes[group]
        else:
            candidates.append(group)
    candidate_sizes = [sizes[group] for group in candidates]
    limit = min(2 * wanted, sum(candidate_sizes) - 1)
    return chosen + [candidates[index] for index in _solve_subset_sum(candidate_sizes, wanted, limit)]


def _solve_subset_sum(sizes: Sequence[int], target: int, limit: int) -> list[int]:
    """Return the indices of the earliest sizes whose sum, of at most `limit`, is nearest to `target`."""
    reachable, mask = 1, (1 << limit + 1) - 1  # Bit n is set if some of the sizes so far add up to n.
    reached_by: dict[int, int] = {}
    exhausted = set()  # Once a size adds no sum, it never will again.
    for index, size in enumerate(sizes):
        if target in reached_by:
            break
        if size in exhausted:
            continue
        if not (new := (reachable << size) & mask & ~reachable):
            exhausted.add(size)
        reachable |= new
        while new:
            reached_by[total := new.bit_length() - 1] = index
            new ^= 1 << total
    total = min(reached_by, key=lambda each: (abs(each - target), -each), default=0)
    indices = []
    while total:
        indices.append(reached_by[total])
        total -= sizes[indices[-1]]
    return indices
