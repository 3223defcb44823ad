"""Many rows in little memory."""

import json
import pickle
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")

MOST_ROW_BYTES, MOST_NESTING = 2**23, 64
_canonical = json.JSONEncoder(sort_keys=True).encode


class Table(Generic[T]):
    """Each row is kept pickled: a fifth of the size of its objects, and nothing for the garbage collector to walk."""

    def __init__(self, build: Any) -> None:
        self._build = build
        self._rows: list[bytes] = []
        self.questions_checksum = self.rows_checksum = 0  # The first is all that format version 1 stores.

    def append(self, values: tuple[Any, ...], question: str, content: Any) -> None:
        """Raises ValueError past a limit. The last two are what the checksums cover."""
        try:
            packed = pickle.dumps(values)
            # Counting the opcodes that open a list or a dict spares nearly every row the walk.
            is_deep = packed.count(b"]") + packed.count(b"}") > MOST_NESTING and _depth(list(values)) > MOST_NESTING
        except RecursionError:
            is_deep = True
        if is_deep:
            raise ValueError(f"it is nested more than {MOST_NESTING} deep. Flatten it.")
        if len(packed) > MOST_ROW_BYTES:
            raise ValueError(
                f"it has {len(packed) / 2**20:.1f} MiB, and a row may have {MOST_ROW_BYTES >> 20}. Cut it."
            )
        self._rows.append(packed)
        self.questions_checksum = zlib.crc32(question.encode(errors="replace"), self.questions_checksum)
        self.rows_checksum = zlib.crc32(_canonical(content).encode(), self.rows_checksum)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> T:
        return self._build(*pickle.loads(self._rows[index]))

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self)))


def check_nesting(value: Any) -> None:
    """Raises ValueError past the limit."""
    with suppress(RecursionError):
        if _depth(value) <= MOST_NESTING:
            return
    raise ValueError(f"it is nested more than {MOST_NESTING} deep. Flatten it")


def _depth(value: Any) -> int:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else None
    return 0 if children is None else 1 + max(map(_depth, children), default=0)
