"""The common prefix of two sequences. This module imports no torch."""

from collections.abc import Sequence
from itertools import compress, count
from operator import ne
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Count the leading items (token ids, characters or messages) that two sequences have in common."""
    mismatches = compress(count(), map(ne, first, second))
    return next(mismatches, min(len(first), len(second)))


def common_array_prefix_length(first: "np.ndarray", second: "np.ndarray") -> int:
    """Count the leading entries that two flat arrays have in common, in one vectorized comparison."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def sort_key(token_ids: "np.ndarray") -> bytes:
    """Bytes that sort as int64 ids do: big-endian, with the sign bit flipped for an image's negative ids."""
    return (token_ids ^ -(2**63)).astype(">i8").tobytes()
