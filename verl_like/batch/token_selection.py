"""Reading and writing the tokens of some sequences in a per-token column."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

# A slice costs about as much as indexing this many tokens one by one.
_MIN_MEAN_RUN_LENGTH = 256


class TokenSelection:
    """The tokens of chosen sequences, which begin at `starts` and have `lengths`, both `[num_chosen]`.

    On the host, long runs of adjacent tokens are copied as slices. Anything else goes through a per-token index.
    """

    def __init__(self, starts: Tensor, lengths: Tensor) -> None:
        self._starts, self._lengths = starts, lengths
        self._runs = _find_long_runs(starts.numpy(), lengths.numpy()) if starts.is_cpu else None

    @cached_property
    def indices(self) -> Tensor:
        """The position of each chosen token in a per-token column."""
        offsets = (self._starts + self._lengths - self._lengths.cumsum(0)).repeat_interleave(self._lengths)
        return offsets + torch.arange(len(offsets), device=offsets.device)

    def gather(self, column: Tensor) -> Tensor:
        """Return a copy of the chosen tokens' entries of a per-token column."""
        if self._runs is None or column.requires_grad:  # Each slice's gradient would be as large as the column.
            return column[self.indices]
        return torch.cat([column[run] for run in self._runs])

    def scatter(self, values: Tensor, column: Tensor) -> Tensor:
        """Write one value for each chosen token into a per-token column, in place, and return the column."""
        if self._runs is None or values.requires_grad:
            return column.index_copy_(0, self.indices, values)
        for run, part in zip(self._runs, values.split([run.stop - run.start for run in self._runs]), strict=True):
            column[run] = part
        return column


def _find_long_runs(starts: np.ndarray, lengths: np.ndarray) -> list[slice] | None:
    """Merge the sequences that lie end to end into slices. Returns None if those are too short to be worth it."""
    if not len(starts):
        return None
    stops = starts + lengths
    is_gap = starts[1:] != stops[:-1]
    if lengths.sum() < _MIN_MEAN_RUN_LENGTH * (is_gap.sum() + 1):
        return None
    run_starts = [int(starts[0]), *starts[1:][is_gap].tolist()]
    run_stops = [*stops[:-1][is_gap].tolist(), int(stops[-1])]
    return list(map(slice, run_starts, run_stops))
