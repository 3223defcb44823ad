"""The common prefix of two sequences. This module imports no torch."""

from collections.abc import Sequence
from itertools import compress, count
from operator import ne
from typing import Any


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Count the leading items (token ids, characters or messages) that two sequences have in common."""
    mismatches = compress(count(), map(ne, first, second))
    return next(mismatches, min(len(first), len(second)))
