"""The converted rows of a preparation, which wait in a temporary file until all have been read."""

import pickle
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import IO

from verl_like.data.formats.values import Record
from verl_like.data.holdout import RowGroups


@dataclass(frozen=True)
class SpooledRows:
    """A selection of the rows that are pickled in a file."""

    file: IO[bytes]
    is_selected: Sequence[bool]  # By position in the file.
    groups: RowGroups  # Of all the rows in the file.
    has_object_truths: bool

    @property
    def count(self) -> int:
        """The number of selected rows."""
        return sum(self.is_selected)

    def select(self, is_selected: Sequence[bool]) -> "SpooledRows":
        """Return another selection from the same file."""
        return replace(self, is_selected=is_selected)

    def read_numbered(self, split: str) -> Iterator[Record]:
        """Read the selected rows, adding the split and each row's index to its `extra_info`.

        If a row has its own `split` or `index`, that stays, and the added one is `prepared_split` or `prepared_index`.
        """
        self.file.seek(0)
        stored_rows = (pickle.load(self.file) for _ in self.is_selected)
        for index, row in enumerate(compress(stored_rows, self.is_selected)):
            extra_info = dict(row["extra_info"])
            for name, value in (("split", split), ("index", index)):
                extra_info.setdefault(f"prepared_{name}" if name in extra_info else name, value)
            yield row | {"extra_info": extra_info}


def spool_rows(rows: Iterable[tuple[Record, Iterable[Hashable]]], file: IO[bytes]) -> SpooledRows:
    """Write rows to a file, and group them by the keys that come with each."""
    groups, count, has_object_truths = RowGroups(), 0, False
    for row, keys in rows:
        pickle.dump(row, file)
        groups.add(keys)
        count += 1
        reward = row.get("reward_model")
        has_object_truths |= isinstance(reward, dict) and isinstance(reward.get("ground_truth"), dict | list)
    return SpooledRows(file, [True] * count, groups, has_object_truths)
