"""Values that travel by reference: large arrays that one worker makes and another reads.

The controller holds only `Rows`, in a list column. Under Ray the arrays lie in the object store until the last handle
is dropped. In a single process, the handles hold the arrays themselves.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

TEACHER_HIDDEN = "teacher_hidden"
"""The name of a list column, which has the `Rows` of a teacher's last hidden states for each response."""
REFERENCE_COLUMNS = ("routed_experts", TEACHER_HIDDEN)
"""The list columns that go to the workers."""

_attachments: ContextVar[list["Bulk"]] = ContextVar("attachments")


class Bulk:
    """An array that is never written to. This class holds it in memory, and Ray's in the object store."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    @property
    def key(self) -> object:
        """Identifies the array in every process that can lose it."""
        return id(self)

    def prefetch(self) -> None:
        """Start bringing the array to this node."""

    def load(self) -> np.ndarray:
        """Return the array. Raises WorkerLost if it went down with its node."""
        return self._array

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if (attached := _attachments.get(None)) is None:  # The pickle may outlive the run, so it gets the values.
            return Bulk, (self.load(),)
        attached.append(self)
        return _get_attachment, (len(attached) - 1,)


@contextmanager
def attachments(given: Iterable[Bulk] = ()) -> Iterator[list[Bulk]]:
    """Keep every `Bulk` out of the pickles that are made or read in this block, in a list that travels beside them."""
    token = _attachments.set(attached := list(given))
    try:
        yield attached
    finally:
        _attachments.reset(token)


def _get_attachment(index: int) -> Bulk:
    return _attachments.get()[index]


@dataclass(frozen=True, slots=True, eq=False)
class Rows:
    """A handle to a range of a `Bulk`'s rows. `len` and slicing load nothing, and `np.asarray` loads the rows."""

    bulk: Bulk
    start: int
    stop: int
    digests: np.ndarray | None = None  # A hash of each row, if the controller must know which rows are equal.

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, index: slice) -> "Rows":
        span = range(self.start, self.stop)[index]
        if not isinstance(span, range) or span.step != 1:
            raise TypeError("Rows can only be sliced, with no step. np.asarray loads them.")
        return Rows(
            self.bulk, span.start, span.start + len(span), None if self.digests is None else self.digests[index]
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.bulk.load()[self.start : self.stop], dtype, copy=copy)


def split_tensor(tensor: Tensor, lengths: Iterable[int]) -> list[Rows]:
    """Make a CPU tensor one `Bulk`, and return handles to consecutive ranges of its rows."""
    # NumPy has no bfloat16, so its bits travel as a type that no column has.
    bulk = Bulk((tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy())
    return [Rows(bulk, start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


def join_tensor(parts: Sequence[Rows]) -> Tensor:
    """Load handles that `split_tensor` made, and join their rows."""
    for part in parts:
        part.bulk.prefetch()
    joined = torch.from_numpy(np.concatenate(parts))
    return joined.view(torch.bfloat16) if joined.dtype == torch.uint16 else joined
