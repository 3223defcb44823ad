"""Values by reference in Ray's object store.

An object dies with its owner, and what a worker puts there is that worker's. What a call returns is the caller's. So a
rank keeps a result's arrays in an outbox, and the controller makes a second call that returns them, whose results it
never fetches. They then outlive the rank, though not its node.
"""

from collections.abc import Iterable
from concurrent.futures import Future
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import ray

from verl_like.batch.references import Bulk
from verl_like.errors import WorkerLost


class StoredBulk(Bulk):
    """An array in the object store. Ranks on one node share its memory."""

    def __init__(self, ref: ray.ObjectRef) -> None:
        self.ref = ref
        self._fetched: Future[np.ndarray] | None = None

    @property
    def key(self) -> object:
        return self.ref.binary()

    def prefetch(self) -> None:
        self._fetched = self._fetched or self.ref.future()

    def load(self) -> np.ndarray:
        self.prefetch()
        assert self._fetched
        if isinstance(error := self._fetched.exception(), ray.exceptions.RayError):
            raise WorkerLost(f"Data that another worker made is gone: {error}")
        return self._fetched.result()


def to_wire(attached: Iterable[Bulk]) -> list[Any]:
    """List a pickle's attachments for Ray to serialize. It would never free an object whose reference we pickled."""
    return [bulk.ref if isinstance(bulk, StoredBulk) else bulk.load() for bulk in attached]


def from_wire(values: Iterable[Any]) -> list[Bulk]:
    """Turn what `to_wire` listed back into attachments."""
    return [StoredBulk(value) if isinstance(value, ray.ObjectRef) else Bulk(value) for value in values]


class Receipt(NamedTuple):
    """Names the arrays of one result, which wait in a rank's outbox."""

    number: int
    num_arrays: int


class Outbox:
    """The arrays of a rank's results, until the controller claims them."""

    def __init__(self) -> None:
        self._arrays: dict[int, list[np.ndarray]] = {}
        self._numbers = count()

    def put(self, attached: list[Bulk]) -> Receipt:
        """Keep a result's attachments."""
        self._arrays[number := next(self._numbers)] = [bulk.load() for bulk in attached]
        return Receipt(number, len(attached))

    def take(self, number: int) -> Any:
        """Give up a result's arrays, as Ray expects the values of a call with that many returns."""
        arrays = self._arrays.pop(number)
        return arrays if len(arrays) > 1 else arrays[0]


def claim(take: Any, receipt: Receipt) -> list[Bulk]:
    """Take ownership of a result's arrays. `take` is the actor's method that calls `Outbox.take`."""
    refs = take.options(num_returns=receipt.num_arrays).remote(receipt.number)
    return from_wire(refs if receipt.num_arrays > 1 else [refs])
