"""Compact in-memory storage for the rows of a dataset."""

import io
import json
import pickle
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from verl_like.chat.images import ImageRef
from verl_like.data.image_spool import ImageSpool, SpooledImage

T = TypeVar("T")

MAX_ROW_BYTES = 2**23
MAX_NESTING = 64
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_to_canonical_json = json.JSONEncoder(sort_keys=True).encode


class RowTable(Generic[T]):
    """An append-only list of rows, with running checksums that tell a resumed run whether its data has changed.

    Each row is kept pickled: a fifth of the size of its objects, and nothing for the garbage collector to walk. `build`
    makes a row from its index and its stored values when it is read. The bytes of embedded images go to a temporary
    file.
    """

    def __init__(self, build: Callable[..., T]) -> None:
        self._build = build
        self._rows: list[bytes] = []
        self._spool: ImageSpool | None = None
        self.image_sizes: set[tuple[int, int]] = set()
        self.questions_checksum = 0  # The only checksum that a checkpoint of format version 1 stores.
        self.rows_checksum = 0

    def append(self, values: tuple[Any, ...], question: str, content: Any, has_images: bool = False) -> None:
        """Store a row's values. Raises ValueError if the row is too large or too deeply nested.

        `question` goes into `questions_checksum`, and `content`, which must be JSON, into `rows_checksum`.
        """
        try:
            pickled = self._pickle_with_images(values) if has_images else pickle.dumps(values)
            # Counting the opcodes that open a list or a dict spares nearly every row the walk.
            max_containers = pickled.count(b"]") + pickled.count(b"}")
            is_deep = max_containers > MAX_NESTING and _measure_depth(list(values)) > MAX_NESTING
        except RecursionError:
            is_deep = True
        if is_deep:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep. Flatten it.")
        if len(pickled) > MAX_ROW_BYTES:
            raise ValueError(
                f"it has {len(pickled) / 2**20:.1f} MiB, and a row may have {MAX_ROW_BYTES >> 20}. Cut it."
            )
        self._rows.append(pickled)
        self.questions_checksum = zlib.crc32(question.encode(errors="replace"), self.questions_checksum)
        self.rows_checksum = zlib.crc32(_to_canonical_json(content).encode(), self.rows_checksum)

    def _pickle_with_images(self, values: tuple[Any, ...]) -> bytes:
        _RowPickler(buffer := io.BytesIO(), self._store_image).dump(values)
        return buffer.getvalue()

    def _store_image(self, image: ImageRef) -> tuple[Any, ...] | None:
        """Return what stands for an embedded image in a pickle, or None for one that is a file."""
        self.image_sizes.add(image.size)
        if isinstance(image.source, Path):
            return None
        self._spool = self._spool or ImageSpool()
        return image.key, image.size, *self._spool.add(image)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> T:
        pickled = self._rows[index]
        values = _RowUnpickler(pickled, self._spool).load() if self._spool else pickle.loads(pickled)
        return self._build(range(len(self))[index], *values)

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self)))


class _RowPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, store_image: Callable[[ImageRef], Any]) -> None:
        super().__init__(file)
        self._store_image = store_image

    def persistent_id(self, value: Any) -> Any:
        return self._store_image(value) if isinstance(value, ImageRef) else None


class _RowUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, spool: ImageSpool) -> None:
        super().__init__(io.BytesIO(pickled))
        self._spool = spool

    def persistent_load(self, stored: Any) -> ImageRef:
        key, size, offset, length = stored
        return ImageRef(key, size, SpooledImage(self._spool, offset, length))


def canonicalize(value: Any) -> Any:
    """Convert a value to JSON types for the checksum, so that it is the same from any file format.

    Arrow fills objects with nulls, and may turn integers into floats.
    """
    if type(value) is str or value is None:
        return value
    if isinstance(value, dict):
        return {str(key): canonicalize(entry) for key, entry in value.items() if entry is not None}
    if isinstance(value, list | tuple):
        return [canonicalize(entry) for entry in value]
    if isinstance(value, ImageRef):
        return value.key
    if hasattr(value, "tolist"):
        return canonicalize(value.tolist())
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    # The repr of an environment's own object may hold its memory address.
    return value if isinstance(value, str | int | float) else _ADDRESS.sub("", repr(value))


def check_nesting(value: Any) -> None:
    """Raise ValueError if lists and dicts are nested more than MAX_NESTING deep."""
    with suppress(RecursionError):
        if _measure_depth(value) <= MAX_NESTING:
            return
    raise ValueError(f"it is nested more than {MAX_NESTING} deep. Flatten it")


def _measure_depth(value: Any) -> int:
    if not isinstance(value, dict | list | tuple):
        return 0
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_measure_depth, children), default=0)
