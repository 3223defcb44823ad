"""Decoding a dataset's images in other processes, a few records ahead of the one that is being parsed."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from verl_like.chat.images import ImageRef
from verl_like.config.sections.data import DataConfig, get_answer_columns
from verl_like.data.formats.values import Record, is_empty
from verl_like.data.images import picture
from verl_like.data.location import RowLocation
from verl_like.data.process_pool import count_pool_processes, fork_pool

_ROWS_BEFORE_FORKING = 32  # A smaller dataset is decoded sooner than a pool starts.
_ROWS_AHEAD_PER_PROCESS = 2


class LoadedRecord(NamedTuple):
    """A record, with the value of its column of images and what a pool's process is making of that."""

    location: RowLocation
    record: Record
    value: Any = None
    images: Future[list[ImageRef]] | None = None

    def insert_images(self, standard: Record, config: DataConfig) -> Record:
        """Put the loaded images into the standardized record. After a failure, parsing loads them and says why."""
        if self.images is None or self.images.exception() or standard.get(config.image_key) is not self.value:
            return standard
        return standard | {config.image_key: self.images.result()}


def load_images_ahead(
    records: Iterable[tuple[RowLocation, Record]], config: DataConfig
) -> Generator[LoadedRecord, None, None]:
    """Yield the records in order. Close the iterator to end its pool."""
    others = [*config.ignore_columns, *(get_answer_columns(config) or [config.answer_key])]
    columns = [name for name in (config.image_key, "image") if name not in others]
    ahead, num_with_images = deque[LoadedRecord](), 0
    max_ahead = _ROWS_AHEAD_PER_PROCESS * count_pool_processes()
    pool: Executor | None = None
    with ExitStack() as stack:
        try:
            for location, record in records:
                value = next((record[name] for name in columns if not is_empty(record.get(name))), None)
                num_with_images += value is not None
                if num_with_images <= _ROWS_BEFORE_FORKING or not _is_plain(value):
                    while ahead:
                        yield ahead.popleft()
                    yield LoadedRecord(location, record)
                    continue
                pool = pool or stack.enter_context(fork_pool())
                images = None if value is None else pool.submit(_load, value, Path(location.file).expanduser().parent)
                ahead.append(LoadedRecord(location, dict(record), value, images))
                if len(ahead) > max_ahead:
                    yield ahead.popleft()
        except Exception:  # One of the earlier records may have the first error.
            yield from ahead
            raise
        yield from ahead


def _is_plain(value: Any) -> bool:
    """Tell whether a value holds no object, such as a PIL image, that its source may close before it is sent."""
    if isinstance(value, list | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, bytes | str | Path)


def _load(value: Any, directory: Path) -> list[ImageRef]:
    return [picture(image, directory) for image in (value if isinstance(value, list) else [value])]
