"""FileWorkers: whoever does the work on a model's files that grows with its size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class FileWorkers:
    """`count` processes that see the same files. `map` deals items out to them, and returns the results in order.

    The function and the items must pickle.
    """

    count: int
    map: Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]


THIS_PROCESS = FileWorkers(1, lambda function, items: list(map(function, items)))
